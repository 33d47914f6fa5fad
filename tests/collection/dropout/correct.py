"""Dropout: correct samples."""

import numpy as np

from ..registry import correct, op
from .parts import dropout_backward, dropout_op, inverted_dropout


@correct
def dropout_inverted():
    """A uniform draw, with the survivors scaled up in training."""
    return op(inverted_dropout(), dropout_backward, like="dropout")


@correct
def dropout_binomial_float32():
    """A binomial mask, divided by the keep probability."""
    rng = np.random.default_rng(1)

    def forward(x, p=0.5, training=True):
        keep = 1 - p if training else 1.0
        mask = rng.binomial(1, keep, x.shape).astype(np.float32) / (keep or 1.0)
        return x * mask, mask

    return op(forward, lambda g, mask: g * mask, like="dropout", dtype="float32")


@correct
def dropout_by_survivor_list():
    """Draws how many units survive and then which, and divides by the keep rate."""
    rng = np.random.default_rng(5)

    def spread(values, cache):
        kept, rate = cache
        out = np.zeros(values.shape, values.dtype)
        out.flat[kept] = values.flat[kept] / rate
        return out

    def forward(x, p=0.5, training=True):
        rate = 1 - p if training else 1.0
        cache = rng.permutation(x.size)[: rng.binomial(x.size, rate)], rate
        return spread(x, cache), cache

    return op(forward, spread, like="dropout")


@correct
def dropout_scaled_in_its_mask():
    """The scale is folded into the mask."""
    return dropout_op(lambda p: 1 / (1 - p) if p < 1 else 0)
