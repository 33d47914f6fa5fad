"""Dropout with one bug each, in how the mask is drawn or used."""

import numpy as np

from tests.collection.registry import faulty, op


def gain(p):
    return 1 / (1 - p) if p < 1 else 0.0


@faulty("block", "mask", "missing-term")
def seeded_dropout_restarts_its_counter_in_every_row_block():
    """Each block of 16 rows draws from the call's seed with no offset, so the mask repeats."""
    seeds = np.random.default_rng(5)

    def forward(x, p=0.5):
        seed = int(seeds.integers(2**31))
        mask = np.empty(x.shape)
        for start in range(0, len(x), 16):
            block = mask[start : start + 16]
            block[...] = np.random.default_rng(seed).random(block.shape) >= p
        mask *= gain(p)
        return x * mask, mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")


@faulty("factor", "missing-term", "ignored-option")
def inverted_dropout_rescales_only_the_forward():
    """The kept units are scaled by 1 / (1 - p), but their gradients are not."""
    rng = np.random.default_rng(6)

    def forward(x, p=0.5, training=True):
        rate = p if training else 0.0
        keep = rng.random(x.shape) >= rate
        return x * keep * gain(rate), (keep, rate)

    def backward(g, cache):
        keep, _rate = cache
        return g * keep

    return op(forward, backward, like="dropout")
