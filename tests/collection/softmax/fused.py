"""Correct softmax and its relatives, as online kernels, library functions and plain lessons."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


@correct
def online_softmax_rescales_its_sum():
    """One pass over tiles of 64 keeps a peak and a sum, even past a tile of minus infinity."""

    def forward(x, dim=-1):
        rows = np.moveaxis(x, dim, -1)
        peak = np.full((*rows.shape[:-1], 1), -np.inf, x.dtype)
        total = np.zeros_like(peak)
        for start in range(0, rows.shape[-1], 64):
            tile = rows[..., start : start + 64]
            higher = np.maximum(peak, tile.max(-1, keepdims=True))
            shift = np.where(np.isneginf(higher), 0, higher)
            total = total * np.exp(peak - shift) + np.exp(tile - shift).sum(-1, keepdims=True)
            peak = higher
        return np.moveaxis(np.exp(rows - peak) / total, -1, dim), (rows, peak, total, dim)

    def backward(g, cache):
        rows, peak, total, dim = cache
        p = np.exp(rows - peak) / total
        weighted = p * np.moveaxis(g, dim, -1)
        starts = range(0, rows.shape[-1], 64)
        inner = sum(weighted[..., s : s + 64].sum(-1, keepdims=True) for s in reversed(starts))
        return np.moveaxis(weighted - p * inner, -1, dim)

    return op(forward, backward, like="softmax")


@correct
def log_softmax_in_base_two_by_a_tree():
    """Rows padded to a power of two are reduced by halves, with base two, in single precision."""

    def fold(rows, combine, fill):
        width = 1 << (rows.shape[-1] - 1).bit_length()
        lanes = np.full((*rows.shape[:-1], width), fill, rows.dtype)
        lanes[..., : rows.shape[-1]] = rows
        while width > 1:
            width //= 2
            lanes = combine(lanes[..., :width], lanes[..., width:])
        return lanes

    def forward(x, dim=-1):
        rows = np.swapaxes(x, dim, -1)
        shifted = rows - fold(rows, np.maximum, -np.inf)
        terms = np.exp2(shifted * math.log2(math.e))
        total = fold(terms, np.add, 0)
        out = shifted - np.log2(total) * math.log(2)
        return np.swapaxes(out, dim, -1), (terms, total, dim)

    def backward(g, cache):
        terms, total, dim = cache
        g = np.swapaxes(g, dim, -1)
        return np.swapaxes(g - terms * (fold(g, np.add, 0) / total), dim, -1)

    return op(forward, backward, like="log_softmax", dtype="float32")


@correct
def softmax_differentiates_through_its_shift():
    """Softmax as max, subtract, exp, sum and divide, with a gradient through all five."""

    def forward(x, axis=-1):
        peak = x.max(axis, keepdims=True)
        e = np.exp(x - peak)
        total = e.sum(axis, keepdims=True)
        return e / total, (e, total, x == peak, axis)

    def backward(g, cache):
        e, total, at_peak, axis = cache
        d_total = -(g * e / total**2).sum(axis, keepdims=True)
        d_shifted = (g / total + d_total) * e
        d_peak = -d_shifted.sum(axis, keepdims=True)
        return d_shifted + d_peak * at_peak / at_peak.sum(axis, keepdims=True)

    return op(forward, backward, like="softmax")


@correct
def logsumexp_over_the_last_axis():
    """A shifted log of summed exponentials of any rank, whose gradient is the softmax."""

    def forward(x):
        peak = x.max(-1, keepdims=True)
        peak = np.where(np.isfinite(peak), peak, 0)
        e = np.exp(x - peak)
        total = e.sum(-1, keepdims=True)
        return (peak + np.log(total))[..., 0], e / total

    def backward(g, p):
        return np.expand_dims(g, -1) * p

    return op(forward, backward, like=lambda x: torch.logsumexp(x, -1), shapes="(...,n,f)->(...,n)")


@correct
def softmax_by_rows_of_its_jacobian():
    """Softmax of each row of a table, with a backward that writes out each row of the Jacobian."""

    def forward(x):
        n, classes = x.shape
        p = np.zeros((n, classes))
        for i in range(n):
            e = np.exp(x[i] - np.max(x[i]))
            p[i] = e / np.sum(e)
        return p, p.copy()

    def backward(g, p):
        n, classes = p.shape
        dx = np.zeros((n, classes))
        for i in range(n):
            for j in range(classes):
                slopes = -p[i, j] * p[i]
                slopes[j] = p[i, j] * (1 - p[i, j])
                dx[i, j] = np.dot(slopes, g[i])
        return dx

    return op(forward, backward, like="softmax")


@correct
def log_softmax_of_a_table():
    """Log softmax along axis one of a table, with the probabilities taken from the output."""

    def forward(scores):
        shifted = scores - np.max(scores, axis=1, keepdims=True)
        log_p = shifted - np.log(np.sum(np.exp(shifted), axis=1, keepdims=True))
        return log_p, np.exp(log_p)

    def backward(g, p):
        return g - p * np.sum(g, axis=1, keepdims=True)

    return op(forward, backward, like="log_softmax")
