"""Faulty dropouts: a seeded kernel and a lesson."""

import numpy as np

from tests.collection.registry import faulty, op


def _scale(p):
    return 1 / (1 - p) if p < 1 else 0.0


@faulty("block", "mask")
def seeded_dropout_replays_with_block_local_offsets():
    """The backward regenerates the mask without each block's offset: wrong past 1024 elements."""
    seeds = np.random.default_rng(0)

    def uniform(seed, offset, count):
        return np.random.default_rng([seed, offset]).random(count)

    def forward(x, p=0.5):
        seed = int(seeds.integers(2**31))
        draws = np.concatenate([uniform(seed, at, 1024) for at in range(0, x.size, 1024)])
        return x * (draws[: x.size].reshape(x.shape) >= p) * _scale(p), (seed, p)

    def backward(g, cache):
        seed, p = cache
        draws = np.concatenate([uniform(seed, 0, 1024) for _ in range(0, g.size, 1024)])
        return g * (draws[: g.size].reshape(g.shape) >= p) * _scale(p)

    return op(forward, backward, like="dropout")


@faulty("factor", "missing-term", "ignored-option")
def inverted_dropout_scales_only_the_forward():
    """The forward divides by 1 - p, but the backward applies the bare mask."""
    rng = np.random.default_rng(0)

    def forward(x, p=0.5, training=True):
        if not training:
            return x.copy(), np.ones(x.shape, bool)
        mask = rng.random(x.shape) >= p
        return x * mask * _scale(p), mask

    def backward(g, mask):
        return g * mask

    return op(forward, backward, like="dropout")
