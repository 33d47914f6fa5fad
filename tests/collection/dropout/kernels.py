"""Correct inverted dropout, with a fresh mask on each call."""

import itertools

import numpy as np

from tests.collection.registry import correct, op


@correct
def dropout_replays_its_mask_from_a_counter():
    """Float32 dropout that saves only a call number and redraws each block's mask from it."""
    calls = itertools.count()

    def kernel(a, call, p):
        flat, out = a.reshape(-1), np.zeros(a.size, a.dtype)
        scale = a.dtype.type(1 / (1 - p) if p < 1 else 0)
        for start in range(0, a.size, 1024):
            block = flat[start : start + 1024]
            keep = np.random.default_rng([41, call, start]).random(block.size) >= p
            out[start : start + 1024] = np.where(keep, block * scale, 0)
        return out.reshape(a.shape)

    def forward(x, p=0.5):
        call = next(calls)
        return kernel(x, call, p), (call, p)

    def backward(g, cache):
        return kernel(g, *cache)

    return op(forward, backward, like="dropout", dtype="float32")


@correct
def dropout_hands_back_its_input_when_idle():
    """Library dropout of any rank, which returns its very input in eval mode or at p = 0."""
    rng = np.random.default_rng(5)

    def forward(x, p=0.5, training=True):
        if not training or p == 0:
            return x, None
        mask = np.zeros(x.shape) if p == 1 else rng.binomial(1, 1 - p, x.shape) / (1 - p)
        mask = mask.astype(x.dtype)
        return x * mask, mask

    def backward(g, mask):
        return g if mask is None else g * mask

    return op(forward, backward, like="dropout", shapes="(...,n,f)")


@correct
def dropout_tosses_a_coin_for_each_unit():
    """A learner's dropout that loops over a table and draws from NumPy's global generator."""

    def forward(x, p=0.5):
        n, f = x.shape
        mask = np.zeros((n, f))
        for i in range(n):
            for j in range(f):
                if np.random.rand() >= p:
                    mask[i, j] = 1 / (1 - p)
        return x * mask, mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")
