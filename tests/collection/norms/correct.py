"""Normalisation: correct samples."""

import math

import numpy as np
import torch
from torch import nn

from ..registry import correct, op
from .parts import (
    affine,
    batch_norm,
    batchnorm_backward,
    batchnorm_forward,
    layer_norm,
    layernorm_op,
    norm_backward,
    normalise,
    rms_backward,
    rms_forward,
    rms_like,
    track,
)


@correct
def rms_norm():
    """Each row is divided by its root mean square."""
    return rms_like(rms_forward, rms_backward)


@correct
def group_norm_on_a_reshape():
    """Two groups become rows of a reshaped array."""

    def forward(x, weight, bias):
        rows = x.reshape(2 * len(x), -1)
        centred = rows - rows.mean(1, keepdims=True)
        inverse = ((centred**2).mean(1, keepdims=True) + 1e-5) ** -0.5
        unit = centred * inverse
        return unit.reshape(x.shape) * weight[:, None] + bias[:, None], (unit, inverse, weight)

    def backward(g, cache):
        unit, inverse, weight = cache
        h = (g * weight[:, None]).reshape(unit.shape)
        dx = inverse * (h - h.mean(1, keepdims=True) - unit * (h * unit).mean(1, keepdims=True))
        return dx.reshape(g.shape), (g * unit.reshape(g.shape)).sum((0, 2)), g.sum((0, 2))

    def like(x, weight, bias):
        return torch.group_norm(x, 2, weight, bias)

    return op(forward, backward, like=like, shapes="(n,6,t),(6),(6)->(n,6,t)")


@correct
def layer_norm_about_a_pivot():
    """Subtracts each row's first value before the mean; backward applies a projection."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x[..., :1]
        centred = centred - centred.mean(-1, keepdims=True)
        spread = np.hypot(np.sqrt((centred**2).mean(-1, keepdims=True)), math.sqrt(eps))
        return centred * (weight / spread) + bias, (centred / spread, spread, weight)

    def backward(g, cache):
        unit, spread, weight = cache
        n = weight.size
        h = g * weight
        dx = (n * h - h.sum(-1)[..., None] - unit * np.vecdot(h, unit)[..., None]) / (n * spread)
        return dx, (g * unit).reshape(-1, n).sum(0), g.reshape(-1, n).sum(0)

    return op(forward, backward, like="layer_norm")


@correct
def batch_norm_gate_by_gate():
    """Backward walks the graph one gate at a time, in float64 behind a float32 interface."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x.mean(0, dtype=np.float64)
        root = np.sqrt((centred**2).mean(0) + eps)
        return (weight * centred / root + bias).astype(x.dtype), (centred, root, weight)

    def backward(g, cache):
        centred, root, weight = cache
        wide = g.astype(np.float64)
        d_unit = wide * weight
        d_inverse = (d_unit * centred).sum(0)
        d_variance = -d_inverse / root**2 * 0.5 / root
        d_centred = d_unit / root + 2 * centred * d_variance / len(g)
        grads = d_centred - d_centred.mean(0), (wide * centred / root).sum(0), wide.sum(0)
        return tuple(d.astype(g.dtype) for d in grads)

    return op(forward, backward, like="batch_norm", dtype="float32")


@correct
def rms_norm_by_hypot():
    """The root mean square is a fold of hypot, with eps as one more side."""

    def forward(x, weight):
        rms = np.hypot(np.hypot.reduce(x, axis=1, keepdims=True) / 5**0.5, 1e-3)
        return x / rms * weight, (x / rms, rms, weight)

    def backward(g, cache):
        unit, rms, weight = cache
        h = g * weight
        return (h - unit * (h * unit).mean(1, keepdims=True)) / rms, (g * unit).sum(0)

    return op(forward, backward, like=nn.RMSNorm(5, eps=1e-6), shapes="(n,5)")


@correct
def layernorm_pair():
    """The simplified backward in one expression."""
    return layernorm_op()


@correct
def batchnorm_both_modes():
    """Running statistics and the frozen backward follow torch."""
    return op(batchnorm_forward, batchnorm_backward, like="batch_norm")


@correct
def layer_norm_sequences_float32():
    """The compact backward, on three axes."""
    return op(
        layer_norm, norm_backward, like="layer_norm", shapes="(n,t,f),(f),(f)", dtype="float32"
    )


@correct
def layer_norm_welford():
    """Mean and variance come from Welford's recurrence."""

    def forward(x, weight, bias, eps=1e-5):
        mean = squares = 0.0
        for count, column in enumerate(x.T, start=1):
            step = column - mean
            mean = mean + step / count
            squares = squares + step * (column - mean)
        std = np.sqrt(squares / x.shape[1] + eps)
        return affine(x - mean[:, None], std[:, None], weight, bias, -1)

    return op(forward, norm_backward, like="layer_norm")


@correct
def batch_norm_node_by_node():
    """Backward goes through the variance and the mean as separate nodes."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x.mean(0)
        var = np.mean(centred**2, axis=0) + eps
        return weight * centred * var**-0.5 + bias, (centred, var, weight)

    def backward(g, cache):
        centred, var, weight = cache
        n = len(g)
        d_hat = g * weight
        d_var = -0.5 * np.sum(d_hat * centred, axis=0) * var**-1.5
        d_mean = -d_hat.sum(0) * var**-0.5 - 2 * d_var * centred.mean(0)
        dx = d_hat * var**-0.5 + 2 * d_var * centred / n + d_mean / n
        return dx, np.sum(g * centred, axis=0) * var**-0.5, g.sum(0)

    return op(forward, backward, like="batch_norm")


@correct
def batch_norm_with_running_statistics():
    """Training and evaluation, with the unbiased running variance."""
    return op(batch_norm(track), norm_backward, like="batch_norm")


@correct
def batch_norm_wide_accumulators_float32():
    """Computed in float64 and rounded once, so more accurate than torch."""

    def forward(x, weight, bias, eps=1e-5):
        y, cache = normalise(x.astype(np.float64), weight, bias, 0, eps)
        return y.astype(np.float32), cache

    def backward(g, cache):
        return tuple(d.astype(np.float32) for d in norm_backward(g.astype(np.float64), cache))

    return op(forward, backward, like="batch_norm", dtype="float32")


@correct
def batch_norm_images():
    """Channels are moved last and the other axes flattened into rows."""

    def rows(images):
        return images.transpose(0, 2, 3, 1).reshape(-1, images.shape[1])

    def images(flat, shape):
        n, c, h, w = shape
        return flat.reshape(n, h, w, c).transpose(0, 3, 1, 2)

    def forward(x, weight, bias, eps=1e-5):
        y, cache = normalise(rows(x), weight, bias, 0, eps)
        return images(y, x.shape), cache

    def backward(g, cache):
        dx, dw, db = norm_backward(rows(g), cache)
        return images(dx, g.shape), dw, db

    return op(forward, backward, like="batch_norm", shapes="(n,c,h,w),(c),(c)")
