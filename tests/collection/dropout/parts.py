"""Dropout: what the samples share."""

import numpy as np

from ..registry import op


def inverted_dropout():
    """Return a right forward with a generator of its own; the cache is (mask, scale)."""
    rng = np.random.default_rng(0)

    def forward(x, p=0.5, training=True):
        if not training:
            return x.copy(), (True, 1.0)
        keep = rng.random(x.shape) >= p
        scale = 1 / (1 - p) if p < 1 else 0.0
        return x * keep * scale, (keep, scale)

    return forward


def dropout_backward(g, cache):
    keep, scale = cache
    return g * keep * scale


def dropout_op(train_scale, test_scale=lambda p: 1):
    rng = np.random.default_rng(231)

    def forward(x, p=0.5, training=True):
        if training:
            mask = (rng.random(x.shape) >= p).astype(x.dtype) * train_scale(p)
        else:
            mask = np.full_like(x, test_scale(p))
        return x * mask, mask

    return op(forward, lambda dout, mask: dout * mask, like="dropout")
