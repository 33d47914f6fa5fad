"""Correct softmaxes and their relatives, as kernels, as library ops and as exercises."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def finite(top):
    return np.where(np.isneginf(top), 0, top)


def tiled_sum(x, block):
    return sum(x[..., t].sum(-1, keepdims=True) for t in tiles(x.shape[-1], block))


@correct
def online_softmax_surviving_empty_tiles():
    """An online softmax along any axis, whose running state survives tiles of -inf."""

    def forward(x, dim=-1):
        rows = np.moveaxis(x, dim, -1)
        top = np.full((*rows.shape[:-1], 1), -np.inf, x.dtype)
        total = np.zeros_like(top)
        for t in tiles(rows.shape[-1], 32):
            new = np.maximum(top, rows[..., t].max(-1, keepdims=True))
            total *= np.exp(top - finite(new))
            total += np.exp(rows[..., t] - finite(new)).sum(-1, keepdims=True)
            top = new
        y = np.exp(rows - top) * (1 / total)
        return np.moveaxis(y, -1, dim), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.moveaxis(g, dim, -1)
        return np.moveaxis(y * (g - tiled_sum(g * y, 32)), -1, dim)

    return op(forward, backward, like="softmax")


@correct
def log_softmax_merged_from_splits():
    """A float32 log-softmax that reduces each split alone and then merges their statistics."""

    def forward(x, dim=-1):
        rows = np.swapaxes(x, dim, -1)
        parts = [rows[..., t] for t in tiles(rows.shape[-1], 64)]
        tops = np.stack([part.max(-1, keepdims=True) for part in parts])
        sums = [np.exp(p - finite(m)).sum(-1, keepdims=True) for p, m in zip(parts, tops)]
        top = tops.max(0)
        y = (rows - top) - np.log((np.stack(sums) * np.exp(tops - top)).sum(0))
        return np.swapaxes(y, dim, -1), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.swapaxes(g, dim, -1)
        return np.swapaxes(g - np.exp(y) * tiled_sum(g, 64), dim, -1)

    return op(forward, backward, like="log_softmax", dtype="float32")


@correct
def fused_scaled_triangular_softmax():
    """A fused scale, causal mask and softmax in base two that skips tiles above the diagonal."""

    def reference(x):
        future = torch.arange(x.shape[-1]) > torch.arange(x.shape[-2])[:, None]
        return (x * 0.125).masked_fill(future, -math.inf).softmax(-1)

    def forward(x):
        _, height, width = x.shape
        y = np.zeros(x.shape, x.dtype)
        for t in tiles(height, 16):
            reach = min(t.stop, width)
            seen = np.arange(reach) <= np.arange(t.start, t.stop)[:, None]
            z = np.where(seen, x[:, t, :reach], -np.inf)
            e = np.exp2((z - z.max(-1, keepdims=True)) * (0.125 / math.log(2)))
            y[:, t, :reach] = e / e.sum(-1, keepdims=True)
        return y, y

    def backward(g, y):
        return 0.125 * y * (g - tiled_sum(g * y, 16))

    return op(forward, backward, like=reference, shapes="(n,l,s)->(n,l,s)")


@correct
def softmax_chained_from_primitives():
    """A softmax on any axis, differentiated through its division, sum and exponential in turn."""

    def forward(x, axis=-1):
        e = np.exp(x - x.max(axis, keepdims=True))
        total = e.sum(axis, keepdims=True)
        return e / total, (e, total, axis)

    def backward(g, cache):
        e, total, axis = cache
        d_total = (-g * e / total**2).sum(axis, keepdims=True)
        return (g / total + np.broadcast_to(d_total, e.shape)) * e

    return op(forward, backward, like="softmax")


@correct
def logsumexp_differentiated_through_its_shift():
    """Logsumexp of any rank that keeps the maximum in the graph, where its gradient cancels."""

    def forward(x):
        top = x.max(-1, keepdims=True)
        e = np.exp(x - top)
        return np.log(e.sum(-1, keepdims=True)) + top, (e, x == top)

    def backward(g, cache):
        e, winners = cache
        d_shifted = g * e / e.sum(-1, keepdims=True)
        d_top = g - d_shifted.sum(-1, keepdims=True)
        return d_shifted + d_top * winners / winners.sum(-1, keepdims=True)

    return op(
        forward, backward, like=lambda x: torch.logsumexp(x, -1, keepdim=True), shapes="(...,f)"
    )


@correct
def softmax_with_a_jacobian_row_per_class():
    """A two-axis softmax whose backward builds the Jacobian one row at a time."""

    def forward(x):
        e = np.exp(x - np.max(x, axis=-1).reshape(len(x), 1))
        y = e / np.sum(e, axis=1, keepdims=True)
        return y, y

    def backward(g, y):
        dx = np.zeros(y.shape)
        for i in range(len(y)):
            for j in range(y.shape[1]):
                row = -y[i, j] * y[i]
                row[j] += y[i, j]
                dx[i, j] = np.dot(row, g[i])
        return dx

    return op(forward, backward, like="softmax")


@correct
def log_softmax_by_transposing_twice():
    """A two-axis log-softmax that transposes to broadcast, in place of keepdims."""

    def forward(x):
        shifted = (x.T - x.max(axis=1)).T
        y = (shifted.T - np.log(np.exp(shifted).sum(axis=-1))).T
        return y, y

    def backward(g, y):
        return g - (np.exp(y).T * g.sum(axis=1)).T

    return op(forward, backward, like="log_softmax")
