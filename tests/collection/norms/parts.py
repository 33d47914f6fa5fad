"""Normalisation: what the samples share."""

import numpy as np
from torch.nn import functional as F

from ..registry import op


def rms_forward(x, weight):
    rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    return x / rms * weight, (x / rms, rms, weight)


def rms_backward(g, cache):
    normed, rms, weight = cache
    scaled = g * weight
    dx = (scaled - normed * np.mean(scaled * normed, axis=-1, keepdims=True)) / rms
    return dx, (g * normed).sum(axis=0)


def rms_like(forward, backward):
    def like(x, weight):
        return F.rms_norm(x, weight.shape, weight, eps=1e-6)

    return op(forward, backward, like=like, shapes="(n,f),(f)->(n,f)")


def centred_variance(x, axis):
    return x.var(axis=axis, keepdims=True)


def standardise_backward(dxhat, xhat, std, axis):
    along = (dxhat * xhat).mean(axis=axis, keepdims=True)
    return (dxhat - dxhat.mean(axis=axis, keepdims=True) - xhat * along) / std


def layernorm_op(variance=centred_variance, **keywords):
    def forward(x, gamma, beta, eps=1e-5):
        std = np.sqrt(variance(x, -1) + eps)
        xhat = (x - x.mean(axis=-1, keepdims=True)) / std
        return gamma * xhat + beta, (xhat, gamma, std)

    def backward(dout, cache):
        xhat, gamma, std = cache
        rows = tuple(range(dout.ndim - 1))
        dx = standardise_backward(dout * gamma, xhat, std, -1)
        return dx, (dout * xhat).sum(axis=rows), dout.sum(axis=rows)

    return op(forward, backward, like="layer_norm", **keywords)


def batchnorm_forward(
    x, gamma, beta, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
):
    mean, var = (x.mean(axis=0), x.var(axis=0)) if training else (running_mean, running_var)
    if training and running_mean is not None:
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (x.var(axis=0, ddof=1) - running_var)
    std = np.sqrt(var + eps)
    xhat = (x - mean) / std
    return gamma * xhat + beta, (xhat, gamma, std, training)


def batchnorm_backward(dout, cache):
    xhat, gamma, std, training = cache
    dx = standardise_backward(dout * gamma, xhat, std, 0) if training else dout * gamma / std
    return dx, (dout * xhat).sum(axis=0), dout.sum(axis=0)


def moments(x, axis):
    return x.mean(axis, keepdims=True), x.var(axis, keepdims=True)


def affine(centred, std, weight, bias, axis):
    """Finish a forward; `axis` is that of the statistics, or None if they are frozen."""
    x_hat = centred / std
    return x_hat * weight + bias, (x_hat, std, weight, axis)


def normalise(x, weight, bias, axis, eps=1e-5):
    mean, var = moments(x, axis)
    return affine(x - mean, np.sqrt(var + eps), weight, bias, axis)


def layer_norm(x, weight, bias, eps=1e-5):
    return normalise(x, weight, bias, -1, eps)


def norm_backward(g, cache):
    x_hat, std, weight, axis = cache
    d = g * weight
    if axis is not None:
        d = d - d.mean(axis, keepdims=True) - x_hat * (d * x_hat).mean(axis, keepdims=True)
    rows = tuple(range(g.ndim - 1))
    return d / std, (g * x_hat).sum(rows), g.sum(rows)


def blend(running, value, momentum):
    running *= 1 - momentum
    running += momentum * value


def track(x, running_mean, running_var, momentum):
    blend(running_mean, x.mean(0), momentum)
    blend(running_var, x.var(0, ddof=1), momentum)


def batch_norm(update):
    """Return a forward that leaves the running statistics to `update`."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        if not training:
            return affine(x - running_mean, np.sqrt(running_var + eps), weight, bias, None)
        if running_mean is not None:
            update(x, running_mean, running_var, momentum)
        return normalise(x, weight, bias, 0, eps)

    return forward
