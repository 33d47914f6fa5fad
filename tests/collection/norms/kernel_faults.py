"""Faulty normalisations: fused kernels, a library op and a lesson."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _standardize(x, axis, eps):
    centred = x - x.mean(axis, keepdims=True)
    rstd = 1 / np.sqrt((centred**2).mean(axis, keepdims=True) + eps)
    return centred * rstd, rstd


def _input_gradient(d, xhat, rstd, axis):
    return rstd * (d - d.mean(axis, keepdims=True) - xhat * (d * xhat).mean(axis, keepdims=True))


def _layer_backward(g, cache):
    xhat, rstd, weight = cache
    return _input_gradient(g * weight, xhat, rstd, 1), (g * xhat).sum(0), g.sum(0)


def _batch_backward(g, cache):
    xhat, rstd, weight = cache
    return _input_gradient(g * weight, xhat, rstd, 0), (g * xhat).sum(0), g.sum(0)


@faulty("lost-precision")
def fused_layer_norm_takes_variance_in_one_pass():
    """The variance is E[x^2] - E[x]^2 in float32, which cancels when the rows have an offset."""

    def forward(x, weight, bias, eps=1e-5):
        mean = x.mean(1, keepdims=True)
        var = np.maximum((x * x).mean(1, keepdims=True) - mean * mean, 0)
        rstd = 1 / np.sqrt(var + eps)
        xhat = (x - mean) * rstd
        return xhat * weight + bias, (xhat, rstd, weight)

    return op(forward, _layer_backward, like="layer_norm", dtype="float32")


@faulty("block", "mask")
def layer_norm_variance_includes_spare_lanes():
    """Lanes that pad a row to a multiple of 32 are centred too, and add mean^2 to the variance."""

    def forward(x, weight, bias, eps=1e-5):
        width = x.shape[1]
        lanes = np.pad(x, ((0, 0), (0, -width % 32)))
        centred = lanes - lanes.sum(1, keepdims=True) / width
        rstd = 1 / np.sqrt((centred**2).sum(1, keepdims=True) / width + eps)
        xhat = centred[:, :width] * rstd
        return xhat * weight + bias, (xhat, rstd, weight)

    return op(forward, _layer_backward, like="layer_norm")


@faulty("block", "missing-term")
def rms_norm_weight_gradient_drops_leftover_rows():
    """Rows are shared among 48 programs by floor division, and dweight misses those left over."""

    def forward(x, weight, eps=1e-6):
        eps = np.finfo(x.dtype).eps if eps is None else eps
        rstd = 1 / np.sqrt((x * x).mean(1, keepdims=True) + eps)
        return x * rstd * weight, (x * rstd, rstd, weight)

    def backward(g, cache):
        xhat, rstd, weight = cache
        d = g * weight
        dx = rstd * (d - xhat * (d * xhat).mean(1, keepdims=True))
        programs = min(len(g), 48)
        each = len(g) // programs
        terms = g * xhat
        partial = [terms[i * each : (i + 1) * each].sum(0) for i in range(programs)]
        return dx, np.sum(partial, axis=0)

    return op(forward, backward, like="rms_norm")


@faulty("missing-term", "ignored-upstream")
def fused_add_norm_loses_the_stream_gradient_for_x():
    """Add and RMS norm returns the sum too, but that output's gradient reaches only one addend."""

    def reference(x, residual, weight):
        stream = x + residual
        return torch.nn.functional.rms_norm(stream, weight.shape, weight, 1e-6), stream

    def forward(x, residual, weight):
        stream = x + residual
        rstd = 1 / np.sqrt((stream**2).mean(1, keepdims=True) + 1e-6)
        return (stream * rstd * weight, stream), (stream * rstd, rstd, weight)

    def backward(upstream, cache):
        (g, g_stream), (xhat, rstd, weight) = upstream, cache
        d = g * weight
        dx = rstd * (d - xhat * (d * xhat).mean(1, keepdims=True))
        return dx, dx + g_stream, (g * xhat).sum(0)

    return op(forward, backward, like=reference, shapes="(n,f),(n,f),(f)->(n,f),(n,f)")


@faulty("block", "missing-term")
def batch_norm_merges_tiles_without_their_mean_gap():
    """Moments of 256-row tiles are merged without the term for the gap between their means."""

    def forward(x, weight, bias, eps=1e-5):
        count, mean, squares = 0, 0.0, 0.0
        for start in range(0, len(x), 256):
            tile = x[start : start + 256]
            gap, share = tile.mean(0) - mean, len(tile) / (count + len(tile))
            squares = squares + len(tile) * tile.var(0)
            mean = mean + gap * share
            count += len(tile)
        rstd = 1 / np.sqrt(squares / count + eps)
        xhat = (x - mean) * rstd
        return xhat * weight + bias, (xhat, rstd, weight)

    return op(forward, _batch_backward, like="batch_norm")


@faulty("wrong-argument", "other")
def group_norm_applies_its_weight_after_the_reduction():
    """The backward multiplies by the weight last, which is right only if a group's are equal."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = torch.nn.GroupNorm(2, 6)

    def forward(x, weight, bias):
        xhat, rstd = _standardize(x.reshape(len(x), 2, -1), 2, 1e-5)
        weight = weight[:, None, None]
        return xhat.reshape(x.shape) * weight + bias[:, None, None], (xhat, rstd, weight)

    def backward(g, cache):
        xhat, rstd, weight = cache
        dx = _input_gradient(g.reshape(xhat.shape), xhat, rstd, 2).reshape(g.shape) * weight
        return dx, (g * xhat.reshape(g.shape)).sum((0, 2, 3)), g.sum((0, 2, 3))

    return op(forward, backward, like=module, shapes="(n,6,h,w)")


@faulty("ignored-option", "running-statistics", "wrong-function")
def batch_norm_eval_backward_uses_the_training_formula():
    """In eval mode the statistics are constants, yet the backward differentiates through them."""

    def forward(x, weight, bias, running_mean, running_var, training=True, momentum=0.1, eps=1e-5):
        if training:
            xhat, rstd = _standardize(x, 0, eps)
            if running_mean is not None:
                running_mean += momentum * (x.mean(0) - running_mean)
                running_var += momentum * (x.var(0, ddof=1) - running_var)
        else:
            rstd = 1 / np.sqrt(running_var + eps)
            xhat = (x - running_mean) * rstd
        return xhat * weight + bias, (xhat, rstd, weight, training)

    def backward(g, cache):
        return _batch_backward(g, cache[:3])

    return op(forward, backward, like="batch_norm")


@faulty("running-statistics", "wrong-argument", "wrong-function")
def batch_norm_tracks_the_deviation_as_its_variance():
    """The running variance is fed the batch's standard deviation."""

    def forward(x, weight, bias, running_mean, running_var, momentum=0.1):
        xhat, rstd = _standardize(x, 0, 1e-5)
        if running_mean is not None:
            running_mean[:] = (1 - momentum) * running_mean + momentum * x.mean(0)
            running_var[:] = (1 - momentum) * running_var + momentum * x.std(0, ddof=1)
        return xhat * weight + bias, (xhat, rstd, weight)

    return op(forward, _batch_backward, like="batch_norm")
