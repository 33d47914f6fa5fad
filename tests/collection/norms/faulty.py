"""Normalisation: faulty samples."""

import numpy as np

from ..registry import faulty, op
from .parts import (
    affine,
    batch_norm,
    batchnorm_backward,
    batchnorm_forward,
    blend,
    layer_norm,
    layernorm_op,
    norm_backward,
    normalise,
    rms_backward,
    rms_forward,
    rms_like,
    track,
)


@faulty("missing-term")
def rms_norm_treats_its_scale_as_constant():
    """No gradient passes through the root mean square."""

    def backward(g, cache):
        normed, rms, weight = cache
        return g * weight / rms, (g * normed).sum(axis=0)

    return rms_like(rms_forward, backward)


@faulty("eps")
def rms_norm_eps_outside_the_root():
    """eps is added after the root, which matters for a row near zero."""

    def forward(x, weight):
        rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + 1e-6
        return x / rms * weight, (x / rms, rms, weight)

    return rms_like(forward, rms_backward)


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


@faulty("lost-precision", "overflow")
def layernorm_moments_float32():
    """The variance is the mean square less the squared mean."""

    def variance(x, axis):
        return (x * x).mean(axis, keepdims=True) - x.mean(axis, keepdims=True) ** 2

    return layernorm_op(variance, dtype="float32")


@faulty("eps", "misused-option")
def layernorm_eps_added_to_std():
    """Eps is added after the square root, in forward and backward alike."""

    def forward(x, gamma, beta, eps=1e-5):
        std = x.std(axis=-1, keepdims=True)
        xhat = (x - x.mean(axis=-1, keepdims=True)) / (std + eps)
        return gamma * xhat + beta, (xhat, gamma, std, eps)

    def backward(dout, cache):
        xhat, gamma, std, eps = cache
        d = dout * gamma
        spread = xhat * (d * xhat).mean(-1, keepdims=True) / np.where(std > 0, std, 1)
        dx = (d - d.mean(-1, keepdims=True)) / (std + eps) - spread
        return dx, (dout * xhat).sum(axis=0), dout.sum(axis=0)

    return op(forward, backward, like="layer_norm")


@faulty("running-statistics", "ignored-option", "missing-term")
def batchnorm_backward_has_no_test_mode():
    """Frozen statistics are differentiated as if they came from the batch."""

    def backward(dout, cache):
        return batchnorm_backward(dout, (*cache[:3], True))

    return op(batchnorm_forward, backward, like="batch_norm")


@faulty("lost-precision", "overflow")
def layer_norm_one_pass_variance_float32():
    """The variance is the mean square less the squared mean."""

    def forward(x, weight, bias, eps=1e-5):
        mean = x.mean(-1, keepdims=True)
        var = (x * x).mean(-1, keepdims=True) - mean * mean
        return affine(x - mean, np.sqrt(var + eps), weight, bias, -1)

    return op(forward, norm_backward, like="layer_norm", dtype="float32")


@faulty("eps", "overflow")
def layer_norm_without_eps():
    """Nothing is added to the variance."""
    return op(lambda x, w, b: normalise(x, w, b, -1, 0.0), norm_backward, like="layer_norm")


@faulty("eps", "misused-option")
def batch_norm_eps_outside_root():
    """eps is added to the standard deviation."""

    def forward(x, weight, bias, eps=1e-5):
        return affine(x - x.mean(0), x.std(0) + eps, weight, bias, 0)

    return op(forward, norm_backward, like="batch_norm")


@faulty("missing-term")
def layer_norm_variance_held_constant():
    """Backward leaves out the path through the variance."""

    def backward(g, cache):
        _, std, weight, _ = cache
        d = g * weight
        return (d - d.mean(-1, keepdims=True)) / std, *norm_backward(g, cache)[1:]

    return op(layer_norm, backward, like="layer_norm")


@faulty("swapped")
def layer_norm_parameter_gradients_swapped():
    """The gradients of the scale and the shift come back in each other's place."""

    def backward(g, cache):
        dx, d_gamma, d_beta = norm_backward(g, cache)
        return dx, d_beta, d_gamma

    return op(layer_norm, backward, like="layer_norm")


@faulty("running-statistics")
def batch_norm_statistics_never_updated():
    """The update rebinds local names and leaves the arrays as they were."""

    def update(x, mean, var, momentum):
        mean = (1 - momentum) * mean + momentum * x.mean(0)
        var = (1 - momentum) * var + momentum * x.var(0, ddof=1)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@faulty("running-statistics")
def batch_norm_tracks_standard_deviation():
    """The running variance is fed the standard deviation."""

    def update(x, mean, var, momentum):
        blend(mean, x.mean(0), momentum)
        blend(var, x.std(0, ddof=1), momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@faulty("running-statistics", "ignored-option")
def batch_norm_training_backward_when_frozen():
    """Backward differentiates through batch statistics in evaluation too."""
    return op(
        batch_norm(track), lambda g, cache: norm_backward(g, (*cache[:3], 0)), like="batch_norm"
    )


@faulty("other", "missing-term", "wrong-argument")
def layer_norm_weight_outside_means():
    """The weight multiplies after the row means are taken, which is right only for batch norm."""

    def backward(g, cache):
        x_hat, std, weight, axis = cache
        dx, dw, db = norm_backward(g, (x_hat, std, 1, axis))
        return dx * weight, dw, db

    return op(layer_norm, backward, like="layer_norm")


@faulty("eps", "overflow", "ignored-option")
def batch_norm_backward_lacks_eps():
    """Backward recomputes the standard deviation without eps."""

    def forward(x, weight, bias, eps=1e-5):
        y, (x_hat, _, _, axis) = normalise(x, weight, bias, 0, eps)
        return y, (x, x_hat, weight, axis)

    def backward(g, cache):
        x, x_hat, weight, axis = cache
        return norm_backward(g, (x_hat, x.std(axis), weight, axis))

    return op(forward, backward, like="batch_norm")
