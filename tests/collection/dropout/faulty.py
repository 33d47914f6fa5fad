"""Dropout: faulty samples."""

import numpy as np

from ..registry import faulty, op
from .parts import dropout_backward, dropout_op, inverted_dropout


@faulty("mask")
def dropout_backward_unmasked():
    """Backward scales the gradient but does not mask it."""
    return op(inverted_dropout(), lambda g, cache: g * cache[1], like="dropout")


@faulty("factor", "ignored-option", "mask")
def dropout_backward_unscaled():
    """Backward masks the gradient but does not scale it."""
    return op(inverted_dropout(), lambda g, cache: g * cache[0], like="dropout")


@faulty("misused-option", "factor")
def dropout_rescaled_by_one_over_p():
    """Survivors are divided by the probability of dropping."""
    rng = np.random.default_rng(2)

    def forward(x, p=0.5, training=True):
        cache = (rng.random(x.shape) >= p, 1 / p) if training and p else (True, 1.0)
        return x * cache[0] * cache[1], cache

    return op(forward, dropout_backward, like="dropout")


@faulty("misused-option", "mask")
def dropout_keeps_with_probability_p():
    """The comparison is reversed, so a share p survives."""
    rng = np.random.default_rng(3)

    def forward(x, p=0.5, training=True):
        mask = (rng.random(x.shape) < p) / (1 - p) if training and 0 < p < 1 else 1.0
        return x * mask, mask

    return op(forward, lambda g, mask: g * mask, like="dropout")


@faulty("mask", "shape")
def dropout_mask_shared_by_rows():
    """One mask over the features serves the whole batch."""
    draw = inverted_dropout()

    def forward(x, p=0.5, training=True):
        _, (keep, scale) = draw(x[0], p, training)
        return x * keep * scale, (keep, scale)

    return op(forward, dropout_backward, like="dropout")


@faulty("mask")
def dropout_draws_again_in_backward():
    """Backward draws a new mask."""
    rng = np.random.default_rng(2)

    def drop(values, p):
        return values * (rng.random(values.shape) >= p) / (1 - p) if p < 1 else values * 0

    def forward(x, p=0.5, training=True):
        p = p if training else 0.0
        return drop(x, p), p

    return op(forward, drop, like="dropout")


@faulty("misused-option", "factor", "mask")
def dropout_scaled_by_drop_rate():
    """Survivors are divided by p, as if it were the probability of keeping."""
    return dropout_op(lambda p: 1 / p if p else 1)
