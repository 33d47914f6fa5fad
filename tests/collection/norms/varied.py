"""Correct normalisation layers, with statistics gathered in several ways."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def standardise(x, axes, eps):
    mean = x.mean(axes, keepdims=True)
    variance = np.square(x - mean).mean(axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + eps)
    return (x - mean) * inverse, inverse, mean, variance


def standardise_backward(d, normal, inverse, axes):
    along = (d * normal).mean(axes, keepdims=True)
    return inverse * (d - d.mean(axes, keepdims=True) - normal * along)


@correct
def layer_norm_row_by_row():
    """Layer norm as a loop over the examples, with a mean and a spread for each."""

    def forward(x, weight, bias, eps=1e-5):
        rows, features = x.shape
        normal, spreads = np.zeros((rows, features)), np.zeros(rows)
        for i in range(rows):
            centred = x[i] - math.fsum(x[i]) / features
            spreads[i] = math.sqrt(math.fsum(centred**2) / features + eps)
            normal[i] = centred / spreads[i]
        return weight * normal + bias, (normal, spreads, weight)

    def backward(g, cache):
        normal, spreads, weight = cache
        rows, features = g.shape
        dx = np.zeros((rows, features))
        for i in range(rows):
            d = g[i] * weight
            dx[i] = (features * d - d.sum() - normal[i] * (d @ normal[i])) / (features * spreads[i])
        return dx, (g * normal).sum(0), g.sum(0)

    return op(forward, backward, like="layer_norm")


@correct
def layer_norm_merges_the_moments_of_tiles():
    """Each tile gives a mean and a sum of squares, merged after a shift by the first entry."""

    def forward(x, weight, bias, eps=1e-5):
        if weight.shape != x.shape[-1:]:
            raise ValueError("only the last axis is normalised")
        rows = x.reshape(-1, x.shape[-1])
        rows = rows - rows[:, :1]
        count, mean, squares = 0, 0.0, 0.0
        for start in range(0, rows.shape[1], 32):
            tile = rows[:, start : start + 32]
            size, middle = tile.shape[1], tile.mean(1, keepdims=True)
            gap, share = middle - mean, size / (count + size)
            squares = squares + np.square(tile - middle).sum(1, keepdims=True)
            squares = squares + gap * gap * count * share
            mean, count = mean + gap * share, count + size
        inverse = 1 / np.sqrt(squares / count + eps)
        out = (rows - mean) * inverse * weight + bias
        return out.reshape(x.shape), (rows, weight, mean, inverse)

    def backward(g, cache):
        rows, weight, mean, inverse = cache
        flat, normal = g.reshape(rows.shape), (rows - mean) * inverse
        starts = np.arange(0, len(rows), 16)
        dweight = np.add.reduceat(flat * normal, starts).sum(0)
        dbias = np.add.reduceat(flat, starts).sum(0)
        dx = standardise_backward(flat * weight, normal, inverse, 1)
        return dx.reshape(g.shape), dweight, dbias

    return op(forward, backward, like="layer_norm")


@correct
def layer_norm_over_any_trailing_axes():
    """Layer norm for any rank, over as many last axes as the normalised shape has."""

    def forward(x, weight, bias, normalized_shape=None, eps=1e-5):
        depth = weight.ndim if normalized_shape is None else np.size(normalized_shape)
        axes = tuple(range(x.ndim - depth, x.ndim))
        normal, inverse, _, _ = standardise(x, axes, eps)
        return normal * weight + bias, (normal, inverse, weight, axes)

    def backward(g, cache):
        normal, inverse, weight, axes = cache
        leading = tuple(range(axes[0]))
        dx = standardise_backward(g * weight, normal, inverse, axes)
        return dx, (g * normal).sum(leading), g.sum(leading)

    return op(forward, backward, like="layer_norm", shapes="(...,f),(f),(f)")


@correct
def batch_norm_back_through_each_small_step():
    """Batch norm whose backward undoes the scale, root, variance and mean one by one."""

    def forward(x, gamma, beta, eps=1e-5):
        examples, _ = x.shape
        centred = x - x.sum(0) / examples
        spread = np.sqrt((centred**2).sum(0) / examples + eps)
        return gamma * (centred / spread) + beta, (centred, spread, gamma)

    def backward(g, cache):
        centred, spread, gamma = cache
        examples = len(g)
        dnormal = g * gamma
        dspread = -(dnormal * centred).sum(0) / spread**2
        dvariance = dspread / (2 * spread)
        dcentred = dnormal / spread + 2 * centred * dvariance / examples
        dmean = -dcentred.sum(0)
        return dcentred + dmean / examples, (g * centred / spread).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")


@correct
def batch_norm_of_any_rank_with_running_statistics():
    """Batch norm over channels in both modes, tracking the unbiased variance."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        last = np.moveaxis(x, 1, -1)
        axes = tuple(range(x.ndim - 1))
        if training:
            normal, inverse, mean, variance = standardise(last, axes, eps)
            count = x.size // x.shape[1]
            if running_mean is not None:
                running_mean *= 1 - momentum
                running_mean += momentum * mean.ravel()
            if running_var is not None:
                running_var *= 1 - momentum
                running_var += momentum * variance.ravel() * count / (count - 1)
        else:
            inverse = 1 / np.sqrt(running_var + eps)
            normal = (last - running_mean) * inverse
        return np.moveaxis(normal * weight + bias, -1, 1), (normal, inverse, weight, axes, training)

    def backward(g, cache):
        normal, inverse, weight, axes, training = cache
        g = np.moveaxis(g, 1, -1)
        d = g * weight
        dx = standardise_backward(d, normal, inverse, axes) if training else d * inverse
        return np.moveaxis(dx, -1, 1), (g * normal).sum(axes), g.sum(axes)

    return op(forward, backward, like="batch_norm")


@correct
def rms_norm_with_strided_lanes_and_a_butterfly_sum():
    """Single precision RMS norm where 32 lanes each sum a stride and then halve together."""

    def lane_sum(a):
        lanes = np.zeros((*a.shape[:-1], 32), a.dtype)
        for start in range(0, a.shape[-1], 32):
            part = a[..., start : start + 32]
            lanes[..., : part.shape[-1]] += part
        for half in (16, 8, 4, 2, 1):
            lanes = lanes[..., :half] + lanes[..., half:]
        return lanes

    def forward(x, weight, eps=None):
        if weight.shape != x.shape[-1:]:
            raise ValueError("only the last axis is normalised")
        eps = float(np.finfo(x.dtype).eps if eps is None else eps)
        inverse = 1 / np.sqrt(lane_sum(x * x) / x.shape[-1] + eps)
        return x * inverse * weight, (x, weight, inverse)

    def backward(g, cache):
        x, weight, inverse = cache
        normal, d = x * inverse, g * weight
        dx = inverse * (d - normal * (lane_sum(d * normal) / x.shape[-1]))
        return dx, lane_sum((g * normal).reshape(-1, len(weight)).T)[:, 0]

    return op(forward, backward, like="rms_norm", dtype="float32")


@correct
def group_norm_by_folding_channels_into_groups():
    """Group norm that reshapes each example into two rows and standardises those."""

    def forward(x, weight, bias):
        normal, inverse, _, _ = standardise(x.reshape(len(x), 2, -1), 2, 1e-5)
        column = (-1,) + (1,) * (x.ndim - 2)
        gain = weight.reshape(column)
        return normal.reshape(x.shape) * gain + bias.reshape(column), (normal, inverse, gain)

    def backward(g, cache):
        normal, inverse, gain = cache
        others = (0, *range(2, g.ndim))
        dx = standardise_backward((g * gain).reshape(normal.shape), normal, inverse, 2)
        return dx.reshape(g.shape), (g * normal.reshape(g.shape)).sum(others), g.sum(others)

    return op(forward, backward, like=torch.nn.GroupNorm(2, 6), shapes="(n,6,w)->(n,6,w)")


@correct
def third_residual_add_fused_with_rms_norm():
    """One pass gives the normalised sum and the sum itself, and both carry gradients."""

    def forward(x, residual, weight):
        if x.shape != residual.shape:
            raise ValueError("the residual must have the shape of the input")
        total = x + residual
        squares = np.einsum("...f,...f->...", total, total)[..., None]
        inverse = (squares / total.shape[-1] + 1e-6) ** -0.5
        return (total * (inverse * weight), total), (total * inverse, inverse, weight)

    def backward(upstream, cache):
        (g, gtotal), (normal, inverse, weight) = upstream, cache
        d = g * weight
        dx = gtotal + inverse * (d - normal * (d * normal).mean(-1, keepdims=True))
        return dx, dx.copy(), (g * normal).reshape(-1, len(weight)).sum(0)

    def reference(x, residual, weight):
        total = x + residual
        return torch.nn.functional.rms_norm(total, weight.shape, weight, 1e-6), total

    return op(forward, backward, like=reference, shapes="(n,f),(n,f),(f)->(n,f),(n,f)")
