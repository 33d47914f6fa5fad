"""Correct softmaxes: online, split, masked, general and plain."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def tiles(size, width):
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def finite_or_zero(peak):
    return np.where(np.isneginf(peak), 0, peak)


def tiled_sum(a, width):
    partials = [a[..., tile].sum(-1, keepdims=True) for tile in tiles(a.shape[-1], width)]
    return np.sum(partials, axis=0)


@correct
def online_softmax_survives_empty_tiles():
    """Online softmax with a running maximum, right even where whole tiles hold -inf."""

    def forward(x, dim=-1):
        rows = np.moveaxis(x, dim, -1)
        peak = np.full((*rows.shape[:-1], 1), -np.inf, x.dtype)
        total = np.zeros_like(peak)
        for tile in tiles(rows.shape[-1], 32):
            raised = np.maximum(peak, rows[..., tile].max(-1, keepdims=True))
            shift = finite_or_zero(raised)
            total *= np.exp(peak - shift)
            total += np.exp(rows[..., tile] - shift).sum(-1, keepdims=True)
            peak = raised
        y = np.exp(rows - peak) / total
        return np.moveaxis(y, -1, dim), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.moveaxis(g, dim, -1)
        return np.moveaxis(y * (g - tiled_sum(g * y, 32)), -1, dim)

    return op(forward, backward, like="softmax")


@correct
def log_softmax_merges_split_partials():
    """Float32 log-softmax whose splits each report a maximum and a sum, merged afterwards."""

    def forward(x, dim=-1):
        rows = np.moveaxis(x, dim, -1)
        peaks, sums = [], []
        for tile in tiles(rows.shape[-1], 128):
            peaks.append(rows[..., tile].max(-1, keepdims=True))
            shifted = rows[..., tile] - finite_or_zero(peaks[-1])
            sums.append(np.exp(shifted).sum(-1, keepdims=True))
        peak = np.max(peaks, axis=0)
        total = (np.stack(sums) * np.exp(np.stack(peaks) - peak)).sum(0)
        y = (rows - peak) - np.log(total)
        return np.moveaxis(y, -1, dim), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.moveaxis(g, dim, -1)
        return np.moveaxis(g - np.exp(y) * tiled_sum(g, 128), -1, dim)

    return op(forward, backward, like="log_softmax", dtype="float32")


@correct
def scaled_masked_softmax_in_base_two():
    """A fused scale, mask and softmax that uses exp2 on rows padded to a power of two."""

    def reference(x, keep):
        return torch.softmax((x * 0.125).masked_fill(~keep, -1e9), dim=-1)

    def forward(x, keep):
        width = x.shape[-1]
        lanes = np.full((*x.shape[:-1], 1 << (width - 1).bit_length()), -np.inf, x.dtype)
        lanes[..., :width] = np.where(keep, x * 0.125, -1e9)
        powers = np.exp2((lanes - lanes.max(-1, keepdims=True)) * math.log2(math.e))
        y = (powers / powers.sum(-1, keepdims=True))[..., :width]
        return y, (y, keep)

    def backward(g, cache):
        y, keep = cache
        return np.where(keep, 0.125 * y * (g - tiled_sum(g * y, 64)), 0)

    return op(forward, backward, like=reference, shapes="(n,l,s),mask(l,s)")


@correct
def softmax_along_any_axis_of_any_rank():
    """Library softmax with an `axis` option, for any number of axes."""

    def forward(x, axis=-1):
        y = np.exp(x - x.max(axis, keepdims=True))
        y /= y.sum(axis, keepdims=True)
        return y, (y, axis)

    def backward(g, cache):
        y, axis = cache
        weighted = g * y
        return weighted - y * weighted.sum(axis, keepdims=True)

    return op(forward, backward, like="softmax", shapes="(...,n,f)")


@correct
def softmax_walks_through_its_jacobian():
    """A learner's softmax whose backward builds each row of the Jacobian in turn."""

    def forward(x):
        n, f = x.shape
        y = np.zeros((n, f))
        for i in range(n):
            powers = np.exp(x[i] - max(x[i]))
            y[i] = powers / powers.sum()
        return y, y

    def backward(g, y):
        n, f = y.shape
        dx = np.zeros((n, f))
        for i in range(n):
            for j in range(f):
                jacobian_row = -y[i, j] * y[i]
                jacobian_row[j] = y[i, j] * (1 - y[i, j])
                dx[i, j] = jacobian_row @ g[i]
        return dx

    return op(forward, backward, like="softmax")


@correct
def log_softmax_of_a_table_of_scores():
    """A learner's log-softmax over the rows of a table, with sums reshaped into columns."""

    def forward(x):
        n, _ = x.shape
        shifted = x - np.max(x, axis=1).reshape(n, 1)
        totals = np.sum(np.exp(shifted), axis=1).reshape(n, 1)
        return shifted - np.log(totals), np.exp(shifted) / totals

    def backward(g, probabilities):
        return g - probabilities * np.sum(g, axis=1).reshape(len(g), 1)

    return op(forward, backward, like="log_softmax")
