"""Dropout layers, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, op


def gain(p):
    return 1 / (1 - p) if p < 1 else 0.0


def masked(g, mask):
    return g * mask


@faulty("block", "mask", "indexing", "other")
def every_block_restarts_the_random_stream():
    """Each block of 256 elements draws from the same counter, so the mask repeats."""
    seeds = np.random.default_rng(11)

    def forward(x, p=0.5):
        seed, draws = int(seeds.integers(2**31)), np.empty(x.size)
        for start in range(0, x.size, 256):
            stream = np.random.default_rng([seed, 0])
            draws[start : start + 256] = stream.random(min(256, x.size - start))
        mask = (draws.reshape(x.shape) >= p) * gain(p)
        return x * mask, mask

    return op(forward, masked, like="dropout")


@faulty("mask", "leftover-state", "wrong-argument")
def backward_replays_the_seed_after_it_has_advanced():
    """The seed is saved after it is advanced, so the backward rebuilds a different mask."""
    state = {"seed": 500}

    def draw(seed, shape, p):
        return (np.random.default_rng(seed).random(shape) >= p) * gain(p)

    def forward(x, p=0.5):
        y = x * draw(state["seed"], x.shape, p)
        state["seed"] += 1
        return y, (state["seed"], p)

    def backward(g, cache):
        seed, p = cache
        return g * draw(seed, g.shape, p)

    return op(forward, backward, like="dropout")


@faulty("factor", "ignored-option", "misused-option")
def backward_still_rescales_in_evaluation():
    """In evaluation the forward is the identity, but the backward still divides by 1 - p."""
    rng = np.random.default_rng(12)

    def forward(x, p=0.5, training=True):
        if not training:
            return x.copy(), (np.ones(x.shape, bool), p)
        keep = rng.random(x.shape) >= p
        return x * keep * gain(p), (keep, p)

    def backward(g, cache):
        keep, p = cache
        return g * keep * gain(p)

    return op(forward, backward, like="dropout")


@faulty("wrong-function", "mask", "misused-option")
def mask_is_drawn_from_a_normal_distribution():
    """Normal draws are compared with p instead of uniform ones, so the drop rate is wrong."""
    rng = np.random.default_rng(13)

    def forward(x, p=0.5):
        mask = (rng.standard_normal(x.shape) >= p) * gain(p)
        return x * mask, mask

    return op(forward, masked, like="dropout")
