"""Pooling: sound samples that depart from torch's defaults."""

import numpy as np

from ..registry import convention, op
from .parts import max_pool, pool_backward


@convention
def max_pool_channels_last():
    """Images are (n, h, w, c)."""
    pool = max_pool()

    def forward(x, kernel_size=2, stride=None, padding=0):
        y, cache = pool(np.moveaxis(x, 3, 1), kernel_size, stride, padding)
        return np.moveaxis(y, 1, 3), cache

    def backward(g, cache):
        return np.moveaxis(pool_backward(np.moveaxis(g, 3, 1), cache), 1, 3)

    return op(forward, backward, like="max_pool2d")
