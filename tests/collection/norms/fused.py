"""Correct normalisation layers, as blocked kernels, library functions and plain lessons."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def _lane_sum(rows, lanes=32):
    """Row sums in which each lane strides along the row, and the lanes then fold in halves."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % lanes)])
    partial = padded.reshape(len(rows), -1, lanes).sum(1)
    while partial.shape[1] > 1:
        half = partial.shape[1] // 2
        partial = partial[:, :half] + partial[:, half:]
    return partial


def _staged_column_sum(rows, buffers=8):
    """Column sums gathered in a few buffers, which a second stage adds up."""
    return sum(rows[start::buffers].sum(0) for start in range(buffers))


@correct
def layer_norm_merges_block_moments():
    """Means and squared deviations of blocks of 48 are merged in one pass along each row."""

    def forward(x, weight, bias, eps=1e-5):
        rows = x.reshape(-1, weight.size)
        seen, mean, squares = 0, 0.0, 0.0
        for start in range(0, weight.size, 48):
            block = rows[:, start : start + 48]
            size, local = block.shape[1], block.mean(1, keepdims=True)
            gap, share = local - mean, size / (seen + size)
            squares = squares + ((block - local) ** 2).sum(1, keepdims=True) + gap**2 * seen * share
            mean, seen = mean + gap * share, seen + size
        inverse = 1 / np.sqrt(squares / seen + eps)
        unit = ((rows - mean) * inverse).reshape(x.shape)
        return unit * weight + bias, (x, weight, mean, inverse)

    def backward(g, cache):
        x, weight, mean, inverse = cache
        g = g.reshape(-1, weight.size)
        unit, scaled = (x.reshape(g.shape) - mean) * inverse, g * weight.ravel()
        drift = (unit * _lane_sum(scaled * unit) + _lane_sum(scaled)) / weight.size
        return (
            ((scaled - drift) * inverse).reshape(x.shape),
            _staged_column_sum(g * unit).reshape(weight.shape),
            _staged_column_sum(g).reshape(weight.shape),
        )

    return op(forward, backward, like="layer_norm")


@correct
def rms_norm_by_lanes_in_single_precision():
    """RMS norm with 32 lanes per row, which saves one reciprocal root for each row."""

    def forward(x, weight, eps=None):
        eps = float(np.finfo(x.dtype).eps if eps is None else eps)
        rows = x.reshape(-1, weight.size)
        inverse = 1 / np.sqrt(_lane_sum(rows * rows) / weight.size + eps)
        return (rows * inverse).reshape(x.shape) * weight, (x, weight, inverse)

    def backward(g, cache):
        x, weight, inverse = cache
        g = g.reshape(-1, weight.size)
        unit, scaled = x.reshape(g.shape) * inverse, g * weight.ravel()
        dx = inverse * (scaled - unit * (_lane_sum(scaled * unit) / weight.size))
        return dx.reshape(x.shape), _staged_column_sum(g * unit).reshape(weight.shape)

    return op(forward, backward, like="rms_norm", dtype="float32")


@correct
def another_residual_add_fused_with_rms_norm():
    """One kernel adds the residual and normalises, and returns both the result and the sum."""

    def reference(x, residual, weight):
        stream = x + residual
        return stream * torch.rsqrt(stream.pow(2).mean(-1, keepdim=True) + 1e-6) * weight, stream

    def unit_rows(stream):
        rows = stream.reshape(-1, stream.shape[-1])
        root = np.sqrt(_lane_sum(rows * rows, 64) / rows.shape[1] + 1e-6)
        return rows / root, root

    def forward(x, residual, weight):
        stream = x + residual
        return (unit_rows(stream)[0].reshape(x.shape) * weight, stream), (stream.copy(), weight)

    def backward(upstream, cache):
        (g, g_stream), (stream, weight) = upstream, cache
        unit, root = unit_rows(stream)
        g = g.reshape(unit.shape)
        inward = (g * weight - unit * _lane_sum(g * weight * unit, 64) / len(weight)) / root
        total = inward.reshape(stream.shape) + g_stream
        return total, total.copy(), _staged_column_sum(g * unit)

    return op(forward, backward, like=reference, shapes="(n,l,f),(n,l,f),(f)->(n,l,f),(n,l,f)")


@correct
def layer_norm_over_trailing_axes():
    """Layer norm over any trailing shape, with the weight and the bias both optional."""

    def forward(x, weight=None, bias=None, normalized_shape=None, eps=1e-5):
        if normalized_shape is None:
            normalized_shape = x.shape[-1:] if weight is None else weight.shape
        axes = tuple(range(x.ndim - np.size(normalized_shape), x.ndim))
        centred = x - x.mean(axes, keepdims=True)
        centred -= centred.mean(axes, keepdims=True)
        spread = np.sqrt(np.mean(centred**2, axes, keepdims=True) + eps)
        unit = centred / spread
        out = unit * (1 if weight is None else weight) + (0 if bias is None else bias)
        return out, (unit, spread, axes, weight, bias)

    def backward(g, cache):
        unit, spread, axes, weight, bias = cache
        leading = tuple(range(axes[0]))
        d_unit = g if weight is None else g * weight
        d_centred = (d_unit - unit * np.mean(d_unit * unit, axes, keepdims=True)) / spread
        grads = [d_centred - d_centred.mean(axes, keepdims=True)]
        if weight is not None:
            grads.append((g * unit).sum(leading))
        if bias is not None:
            grads.append(g.sum(leading))
        return tuple(grads)

    return op(forward, backward, like="layer_norm")


@correct
def another_batch_norm_of_any_rank_with_buffers():
    """Batch norm over all axes but the channels, with running statistics and an eval mode."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        axes = (0, *range(2, x.ndim))
        column = (-1,) + (1,) * (x.ndim - 2)
        if training:
            mean, variance, count = x.mean(axes), x.var(axes), x.size // x.shape[1]
            if running_mean is not None:
                running_mean[...] = (1 - momentum) * running_mean + momentum * mean
            if running_var is not None:
                unbiased = variance * count / (count - 1)
                running_var[...] = (1 - momentum) * running_var + momentum * unbiased
        else:
            mean, variance = running_mean, running_var
        inverse = (variance.reshape(column) + eps) ** -0.5
        unit, gain = (x - mean.reshape(column)) * inverse, weight.reshape(column)
        return unit * gain + bias.reshape(column), (unit, gain * inverse, axes, training)

    def backward(g, cache):
        unit, gain, axes, training = cache
        inward = g
        if training:
            inward = g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)
        return gain * inward, (g * unit).sum(axes), g.sum(axes)

    return op(forward, backward, like="batch_norm")


@correct
def batch_norm_by_the_chain_rule_in_steps():
    """Batch norm on a table, whose backward goes through the variance and the mean in turn."""

    def forward(x, gamma, beta, epsilon=1e-5):
        n, _ = x.shape
        centred = x - np.sum(x, axis=0) / n
        variance = np.sum(centred**2, axis=0) / n
        std = np.sqrt(variance + epsilon)
        return gamma * (centred / std) + beta, (centred, std, gamma)

    def backward(g, cache):
        centred, std, gamma = cache
        n = len(g)
        d_normed = g * gamma
        d_std = -np.sum(d_normed * centred, axis=0) / std**2
        d_variance = d_std / (2 * std)
        d_centred = d_normed / std + 2 * centred * d_variance / n
        d_mean = -np.sum(d_centred, axis=0)
        return d_centred + d_mean / n, np.sum(g * centred / std, axis=0), np.sum(g, axis=0)

    return op(forward, backward, like="batch_norm")


@correct
def layer_norm_row_by_row_with_exact_sums():
    """A loop over the rows of a table that takes every average with an exactly rounded sum."""

    def average(values):
        return math.fsum(values) / len(values)

    def forward(x, gamma, beta):
        n, width = x.shape
        normed, stds = np.zeros((n, width)), []
        for i in range(n):
            centred = x[i] - average(x[i])
            stds.append(math.sqrt(average(centred * centred) + 1e-5))
            normed[i] = centred / stds[i]
        return normed * gamma + beta, (normed, stds, gamma)

    def backward(g, cache):
        normed, stds, gamma = cache
        dx, d_gamma, d_beta = np.zeros(g.shape), np.zeros(len(gamma)), np.zeros(len(gamma))
        for i, std in enumerate(stds):
            d = g[i] * gamma
            dx[i] = (d - average(d) - normed[i] * average(d * normed[i])) / std
            d_gamma += g[i] * normed[i]
            d_beta += g[i]
        return dx, d_gamma, d_beta

    return op(forward, backward, like="layer_norm")
