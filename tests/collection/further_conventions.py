"""Self-consistent code that departs from torch's defaults, in one way or in two."""

import math

import numpy as np
from torch import nn

from .further_optimizers import moments, stepper
from .further_slips import log_softmax
from .further_training import classify, descend, gradients, network, run
from .further_windows import tap_backward, tap_forward
from .registry import convention, op, optimizer


@convention
def linear_in_out_with_a_row_bias():
    """Weights are (in, out) and the bias is (1, out)."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight.T, x.T @ g, g.sum(0, keepdims=True)

    return op(lambda x, w, b: (x @ w + b[0, :][None], (x, w)), backward, like="linear")


@convention
def softmax_down_the_columns():
    """Each example is a column."""

    def backward(g, y):
        return y * (g - np.einsum("cn,cn->n", g, y))

    return op(lambda x: (np.exp(log_softmax(x.T)).T,) * 2, backward, like="softmax")


@convention
def conv_on_channels_last_images():
    """Images are (n, h, w, c); the kernel keeps torch's layout."""

    def forward(x, weight, bias, stride=1, padding=0):
        y, cache = tap_forward(np.moveaxis(x, 3, 1), weight, bias, stride, padding)
        return np.moveaxis(y, 1, 3), cache

    def backward(g, cache):
        dx, dw, db = tap_backward(np.moveaxis(g, 3, 1), cache)
        return np.moveaxis(dx, 1, 3), dw, db

    return op(forward, backward, like="conv2d")


@convention
def cross_entropy_one_hot_and_summed():
    """Targets are one-hot rows, and the loss is a sum."""

    def forward(x, hot):
        log_p = log_softmax(x)
        return -np.einsum("nc,nc->", hot, log_p), np.exp(log_p) - hot

    return op(forward, lambda g, slope: g * slope, like="cross_entropy")


@convention
def binary_loss_guarded_and_summed():
    """1e-8 inside both logarithms, and a sum."""

    def forward(p, y):
        yes, no = p + 1e-8, 1 - p + 1e-8
        return -np.sum(y * np.log(yes) + (1 - y) * np.log(no)), (1 - y) / no - y / yes

    return op(forward, lambda g, slope: g * slope, like="binary_cross_entropy")


@convention
def mse_half_sum_in_float64():
    """Half the sum of squares, with float32 promoted to float64."""

    def forward(x, target):
        error = np.asarray(x, float) - target
        return np.vdot(error, error) / 2, error

    return op(forward, lambda g, error: g * error, like="mse_loss", dtype="float32")


@convention
def leaky_relu_with_slope_three_tenths():
    """The slope is fixed at 0.3."""

    def forward(x):
        return np.maximum(x, 0.3 * x), x > 0

    return op(forward, lambda g, up: np.where(up, g, 0.3 * g), like="leaky_relu")


@convention
def batch_norm_biased_with_a_larger_eps():
    """eps is 1e-3 and the running variance is the biased one."""

    def forward(x, weight, bias, running_mean=None, running_var=None):
        if running_mean is not None:
            running_mean[:] = 0.9 * running_mean + 0.1 * x.mean(0)
            running_var[:] = 0.9 * running_var + 0.1 * x.var(0)
        root = np.sqrt(x.var(0) + 1e-3)
        unit = (x - x.mean(0)) / root
        return unit * weight + bias, (unit, weight / root)

    def backward(g, cache):
        unit, gain = cache
        return gain * (g - g.mean(0) - unit * (g * unit).mean(0)), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")


@convention
def adam_with_an_early_and_larger_eps():
    """eps is 1e-7 and is added before the bias correction."""

    def make(params, lr, betas=(0.9, 0.999)):
        def rule(p, g, state, t):
            m, v = moments(state, g, betas)
            rate = lr * math.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t)
            return p - rate * m / (np.sqrt(v) + 1e-7)

        return stepper(params, rule)

    return optimizer(make, like="Adam", lr=0.01)


@convention
def rmsprop_faster_decay_and_eps_in_the_root():
    """The decay is fixed at 0.9 and eps is inside the root."""

    def make(params, lr, eps=1e-8):
        def rule(p, g, state, t):
            state["v"] = 0.9 * state["v"] + 0.1 * g * g
            return p - lr * g * (state["v"] + eps) ** -0.5

        return stepper(params, rule)

    return optimizer(make, like="RMSprop", lr=0.01)


@convention
def momentum_as_an_interpolation():
    """The velocity moves part of the way to each gradient: a moving average."""

    def make(params, lr, momentum):
        def rule(p, g, state, t):
            state["mean"] = g + momentum * (state["mean"] - g)
            return p - lr * state["mean"]

        return stepper(params, rule)

    return optimizer(make, like="SGD", lr=0.1, momentum=0.8)


@convention
def loop_on_the_summed_loss():
    """The loop reports and descends the sum over the batch."""

    def summed(z, y):
        value, dz = classify(z, y)
        return value * len(z), dz * len(z)

    def train(params, batches):
        for x, y in batches:
            loss, grads = gradients(params, x, y, loss=summed)
            params = descend(params, grads)
            yield loss, params, grads

    return run(train, network(nn.Tanh))
