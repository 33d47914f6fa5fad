"""Correct dropout, as a kernel, as a library op and as an exercise."""

import itertools

import numpy as np

from tests.collection.registry import correct, op


@correct
def dropout_regenerated_from_a_counter():
    """A float32 dropout that saves only a call number and redraws each block's mask from it."""
    calls = itertools.count()

    def kernel(x, call, p):
        flat = x.ravel()
        out = np.zeros(flat.size, x.dtype)
        if p < 1:
            for start in range(0, flat.size, 512):
                tile = flat[start : start + 512]
                keep = np.random.default_rng([91, call, start]).random(tile.size) >= p
                out[start : start + 512] = np.where(keep, tile * (1 / (1 - p)), 0)
        return out.reshape(x.shape)

    def forward(x, p=0.5, training=True):
        state = next(calls), p if training else 0.0
        return kernel(x, *state), state

    def backward(g, state):
        return kernel(g, *state)

    return op(forward, backward, like="dropout", dtype="float32")


@correct
def dropout_returning_its_input_in_eval():
    """Dropout of any rank that hands back its own input when it has nothing to drop."""
    rng = np.random.default_rng(17)

    def forward(x, p=0.5, training=True):
        if not training or p == 0:
            return x, lambda g: g
        factor = (rng.random(x.shape) >= p).astype(x.dtype) * (1 / (1 - p) if p < 1 else 0)
        return x * factor, lambda g: g * factor

    return op(forward, lambda g, pull: pull(g), like="dropout")


@correct
def dropout_with_coin_flips_per_row():
    """Two-axis inverted dropout that flips a fresh row of coins for each example."""
    rng = np.random.default_rng(5)

    def forward(x, p=0.5):
        mask = np.zeros((len(x), x.shape[1]))
        if p < 1:
            for i in range(len(x)):
                mask[i] = rng.binomial(1, 1 - p, size=x.shape[1]) / (1 - p)
        return x * mask, mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")
