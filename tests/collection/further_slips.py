"""Slips that learners make in standard ops."""

import numpy as np

from .further_forms import logistic
from .registry import faulty, op


def linear_forward(x, weight, bias):
    return x @ weight.T + bias, (x, weight)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_softmax(x):
    z = x - x.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def cross_entropy_forward(x, target):
    return -log_softmax(x)[np.arange(len(x)), target].mean(), (softmax(x), target)


@faulty("memory-order", "transpose")
def linear_reshapes_instead_of_transposing():
    """The weight gradient is computed as (in, out) and reshaped to fit."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight, (x.T @ g).reshape(weight.shape), g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("missing-term", "dropped-batch", "other")
def linear_keeps_the_last_example():
    """The loop over examples assigns the weight gradient where it should add."""

    def backward(g, cache):
        x, weight = cache
        for row, example in zip(g, x):
            dw = np.outer(row, example)
        return g @ weight, dw, g.sum(0)

    return op(linear_forward, backward, like="linear")


@faulty("shape")
def linear_squeezes_its_gradients():
    """A squeeze meant for the bias also drops any other axis of size 1."""

    def backward(g, cache):
        x, weight = cache
        return tuple(d.squeeze() for d in (g @ weight, g.T @ x, g.sum(0, keepdims=True)))

    return op(linear_forward, backward, like="linear")


@faulty("overflow")
def sigmoid_slope_from_raw_exponentials():
    """Forward is stable, but the textbook slope is inf over inf far to the left."""

    def backward(g, x):
        return g * np.exp(-x) / (1 + np.exp(-x)) ** 2

    return op(lambda x: (logistic(x), x), backward, like="sigmoid")


@faulty("wrong-function", "other")
def tanh_slope_with_a_misplaced_bracket():
    """(1 - y) squared in place of 1 - y squared."""
    return op(lambda x: (np.tanh(x),) * 2, lambda g, y: g * (1 - y) ** 2, like="tanh")


@faulty("wrong-argument")
def softplus_slope_of_the_output():
    """The sigmoid is taken of the output, not the input."""
    return op(lambda x: (np.logaddexp(0, x),) * 2, lambda g, y: g * logistic(y), like="softplus")


@faulty("mask", "wrong-argument", "clipping")
def relu_masks_by_the_upstream_sign():
    """ReLU is applied to the gradient itself."""
    return op(lambda x: (np.maximum(x, 0), x), lambda g, x: np.maximum(g, 0), like="relu")


@faulty("kink", "overflow")
def l1_sign_by_division():
    """The sign is error / |error|, which is NaN for a perfect prediction."""

    def forward(x, target):
        return np.abs(x - target).mean(), x - target

    return op(forward, lambda g, e: g * e / np.abs(e) / e.size, like="l1_loss")


@faulty("overflow")
def elu_blends_with_masks():
    """Both branches are multiplied by masks, so a large input gives zero times inf."""

    def forward(x):
        return (x > 0) * x + (x <= 0) * np.expm1(x), x

    return op(forward, lambda g, x: g * ((x > 0) + (x <= 0) * np.exp(x)), like="elu")


@faulty("wrong-axis")
def log_softmax_backward_sums_the_batch():
    """The upstream gradient is summed down the columns."""

    def backward(g, y):
        return g - np.exp(y) * g.sum(0, keepdims=True)

    return op(lambda x: (log_softmax(x),) * 2, backward, like="log_softmax")


@faulty("mutation", "leftover-state")
def cross_entropy_subtracts_from_its_cache():
    """One is subtracted from the cached probabilities on every backward call."""

    def backward(g, cache):
        p, target = cache
        p[np.arange(len(p)), target] -= 1
        return g * p / len(p)

    return op(cross_entropy_forward, backward, like="cross_entropy")


@faulty("wrong-axis", "shape", "labels", "repeated-indices", "other")
def cross_entropy_indexes_whole_columns():
    """p[:, target] subtracts every label of the batch from every row."""

    def backward(g, cache):
        p, target = cache[0].copy(), cache[1]
        p[:, target] -= 1
        return g * p / len(p)

    return op(cross_entropy_forward, backward, like="cross_entropy")


@faulty("ignored-option", "misused-option", "clipping")
def huber_slope_clipped_at_one():
    """Backward clips at 1 whatever delta is."""

    def forward(x, target, delta=1.0):
        e = np.abs(x - target)
        return np.where(e < delta, e * e / 2, delta * (e - delta / 2)).mean(), x - target

    return op(forward, lambda g, e: g * e.clip(-1, 1) / e.size, like="huber_loss")


@faulty("eps", "ignored-option", "overflow")
def layer_norm_backward_drops_eps():
    """Backward divides by a fresh x.std(), which has no eps."""

    def forward(x, weight, bias):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return unit * weight + bias, (x, unit, weight)

    def backward(g, cache):
        x, unit, weight = cache
        h = g * weight
        dx = h - h.mean(-1, keepdims=True) - unit * (h * unit).mean(-1, keepdims=True)
        return dx / x.std(-1, keepdims=True), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="layer_norm")


@faulty("running-statistics", "wrong-argument")
def batch_norm_tracks_the_deviation():
    """The running variance is fed the standard deviation."""

    def forward(x, weight, bias, running_mean=None, running_var=None):
        root = np.sqrt(x.var(0) + 1e-5)
        if running_mean is not None:
            running_mean += 0.1 * (x.mean(0) - running_mean)
            running_var += 0.1 * (x.std(0, ddof=1) - running_var)
        unit = (x - x.mean(0)) / root
        return unit * weight + bias, (unit, weight / root)

    def backward(g, cache):
        unit, gain = cache
        return gain * (g - g.mean(0) - unit * (g * unit).mean(0)), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")


@faulty("mask")
def dropout_draws_again_in_backward():
    """Backward draws a new mask."""
    rng = np.random.default_rng(2)

    def drop(values, p):
        return values * (rng.random(values.shape) >= p) / (1 - p) if p < 1 else values * 0

    def forward(x, p=0.5, training=True):
        p = p if training else 0.0
        return drop(x, p), p

    return op(forward, drop, like="dropout")


@faulty("lost-precision")
def embedding_gradient_in_a_float32_buffer():
    """The float64 gradient is gathered in float32 and cast back."""

    def backward(g, cache):
        indices, shape = cache
        buffer = np.zeros(shape, np.float32)
        np.add.at(buffer, indices, g)
        return buffer.astype(g.dtype)

    return op(lambda i, w: (w[i], (i, w.shape)), backward, like="embedding")
