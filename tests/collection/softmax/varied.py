"""Correct softmax and its relatives, looped, streamed and masked."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


@correct
def softmax_of_each_row_with_python_lists():
    """Softmax with list arithmetic, taking away the largest score of each row first."""

    def forward(x):
        rows, _ = x.shape
        table = []
        for i in range(rows):
            largest = max(x[i])
            powers = [math.exp(score - largest) for score in x[i]]
            total = sum(powers)
            table.append([power / total for power in powers])
        return np.array(table), table

    def backward(g, table):
        dx = []
        for i, row in enumerate(table):
            expected = sum(p * g[i, j] for j, p in enumerate(row))
            dx.append([p * (g[i, j] - expected) for j, p in enumerate(row)])
        return np.array(dx)

    return op(forward, backward, like="softmax")


@correct
def softmax_streamed_in_base_two():
    """Single precision softmax with a running maximum, powers of two and one reciprocal."""

    def power(difference):
        return np.exp2(difference * math.log2(math.e))

    def forward(x, dim=-1):
        x = np.moveaxis(x, dim, -1)
        top = np.full((*x.shape[:-1], 1), -np.inf, x.dtype)
        total = np.zeros_like(top)
        for start in range(0, x.shape[-1], 64):
            tile = x[..., start : start + 64]
            new_top = np.maximum(top, tile.max(-1, keepdims=True))
            shift = np.where(np.isneginf(new_top), 0, new_top)
            total = total * power(top - shift) + power(tile - shift).sum(-1, keepdims=True)
            top = new_top
        inverse = 1 / total
        return np.moveaxis(power(x - top) * inverse, -1, dim), (x, top, inverse, dim)

    def backward(g, cache):
        x, top, inverse, dim = cache
        p = power(x - top) * inverse
        weighted = p * np.moveaxis(g, dim, -1)
        starts = np.arange(0, x.shape[-1], 64)
        expected = np.add.reduceat(weighted, starts, axis=-1).sum(-1, keepdims=True)
        return np.moveaxis(weighted - p * expected, -1, dim)

    return op(forward, backward, like="softmax", dtype="float32")


@correct
def log_softmax_on_any_axis_by_log1p():
    """Log softmax that leaves the largest entry out of its sum and uses log1p."""

    def forward(x, axis=-1):
        best = x.argmax(axis, keepdims=True)
        shifted = x - np.take_along_axis(x, best, axis)
        others = np.exp(shifted)
        np.put_along_axis(others, best, 0, axis)
        y = shifted - np.log1p(others.sum(axis, keepdims=True))
        return y, (np.exp(y), axis)

    def backward(g, cache):
        p, axis = cache
        return g - p * g.sum(axis, keepdims=True)

    return op(forward, backward, like="log_softmax", shapes="(n,t,f)")


@correct
def scaled_causal_softmax_never_reads_the_future():
    """Scale, causal mask and softmax fused, with each row tile stopping at the diagonal."""

    def forward(scores):
        queries, keys = scores.shape[-2:]
        p = np.zeros(scores.shape)
        for start in range(0, queries, 16):
            stop = min(start + 16, queries)
            reach = min(stop, keys)
            seen = np.arange(reach) <= np.arange(start, stop)[:, None]
            tile = scores[..., start:stop, :reach] * 0.125
            top = tile.max(-1, keepdims=True, where=seen, initial=-np.inf)
            e = np.exp(tile - top, out=np.zeros(tile.shape), where=seen)
            p[..., start:stop, :reach] = e / e.sum(-1, keepdims=True)
        return p, p.copy()

    def backward(g, p):
        return 0.125 * p * (g - np.einsum("...k,...k->...", g, p)[..., None])

    def reference(scores):
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        return (scores * 0.125).masked_fill(future, -math.inf).softmax(-1)

    return op(forward, backward, like=reference, shapes="(n,l,s)->(n,l,s)")


@correct
def log_sum_exp_of_each_row():
    """The log of each row's summed exponentials, whose gradient is the softmax."""

    def forward(x):
        rows, columns = x.shape
        out, shares = np.zeros(rows), np.zeros((rows, columns))
        for i in range(rows):
            largest = x[i].max()
            powers = np.exp(x[i] - largest)
            out[i] = largest + np.log(powers.sum())
            shares[i] = powers / powers.sum()
        return out, shares

    def backward(g, shares):
        return shares * g.reshape(-1, 1)

    return op(forward, backward, like=lambda x: torch.logsumexp(x, 1), shapes="(n,f)->(n)")
