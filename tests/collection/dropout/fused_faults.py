"""Dropout kernels and layers, each with one bug."""

import itertools

import numpy as np

from tests.collection.registry import faulty, op


def _gain(p):
    return 1 / (1 - p) if p < 1 else 0.0


def _backward(g, multiplier):
    return g * multiplier


@faulty("block", "mask", "other")
def dropout_tiles_all_start_their_counter_at_zero():
    """The random counter lacks the tile's offset, so each row's mask repeats every 128 columns."""
    rng = np.random.default_rng(11)

    def forward(x, p=0.5):
        stream = rng.random(x.shape)
        multiplier = np.empty_like(x)
        for start in range(0, x.shape[-1], 128):
            lanes = np.arange(min(128, x.shape[-1] - start))
            multiplier[..., start + lanes] = (stream[..., lanes] >= p) * _gain(p)
        return x * multiplier, multiplier

    return op(forward, _backward, like="dropout")


@faulty("mask", "wrong-argument", "leftover-state")
def seeded_dropout_saves_its_seed_after_advancing_it():
    """The backward rebuilds the mask from the next call's seed, so it drops other elements."""
    seeds = itertools.count(100)

    def apply(a, p, seed):
        return a * (np.random.default_rng(seed).random(a.shape) >= p) * _gain(p)

    def forward(x, p=0.5):
        seed = next(seeds)
        y = apply(x, p, seed)
        seed += 1
        return y, (p, seed)

    def backward(g, cache):
        return apply(g, *cache)

    return op(forward, backward, like="dropout")


@faulty("factor", "misused-option")
def inverted_dropout_also_scales_down_in_evaluation():
    """Survivors are scaled up in training, yet evaluation still multiplies by 1 - p."""
    rng = np.random.default_rng(12)

    def forward(x, p=0.5, training=True):
        multiplier = (rng.random(x.shape) >= p) * _gain(p) if training else 1 - p
        return x * multiplier, multiplier

    return op(forward, _backward, like="dropout")


@faulty("wrong-function", "misused-option", "mask")
def dropout_compares_normal_draws_with_its_rate():
    """The mask comes from normal and not uniform numbers, so the share dropped is not p."""
    rng = np.random.default_rng(13)

    def forward(x, p=0.5):
        multiplier = (rng.standard_normal(x.shape) >= p) * _gain(p)
        return x * multiplier, multiplier

    return op(forward, _backward, like="dropout")
