"""Pooling: faulty samples."""

import numpy as np

from ..parts import crop
from ..registry import faulty, op
from .parts import (
    all_maxima,
    avg_pool,
    is_max,
    max_pool,
    max_pool_by_taps,
    pool_backward,
    pool_op,
    shared_backward,
    split_evenly,
    uniform,
)


@faulty("ties")
def max_pool_every_tie_gets_all():
    """Each tied maximum receives the whole gradient."""
    return op(max_pool(all_maxima), pool_backward, like="max_pool2d")


@faulty("misused-option", "clipping", "other")
def max_pool_pads_with_zeros():
    """The padding wins any border window whose values are all negative."""
    return op(max_pool(fill=0), pool_backward, like="max_pool2d")


@faulty("repeated-indices", "missing-term")
def max_pool_overlaps_overwritten():
    """Backward assigns where it should add, which shows when windows overlap."""

    def backward(g, cache):
        mask, shape, stride, padding = cache
        n, c, row, column, i, j = np.nonzero(mask)
        dx = np.zeros(shape, g.dtype)
        dx[n, c, row * stride + i, column * stride + j] = g[n, c, row, column]
        return crop(dx, padding)

    return op(max_pool(), backward, like="max_pool2d")


@faulty("shape", "ignored-option")
def avg_pool_size_ignores_padding():
    """The input is padded, but the output's size is worked out without the padding."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        y, cache = avg_pool(x, kernel_size, stride, padding)
        h, w = ((size - kernel_size) // (stride or kernel_size) + 1 for size in x.shape[2:])
        return y[:, :, :h, :w], cache

    return op(forward, pool_backward, like="avg_pool2d")


@faulty("size-factor", "factor", "misused-option")
def avg_pool_backward_divides_by_stride():
    """Backward divides by the stride squared, not by the window's area."""

    def backward(g, cache):
        shares, shape, stride, padding = cache
        return pool_backward(g, (np.full_like(shares, stride**-2), shape, stride, padding))

    return op(avg_pool, backward, like="avg_pool2d")


@faulty("misused-option", "clipping", "other")
def tap_max_pool_pads_with_zeros():
    """Padding is zero, so it beats a border window of negative values."""
    return op(max_pool_by_taps(fill=0), shared_backward, like="max_pool2d")


@faulty("repeated-indices", "missing-term")
def max_pool_overwrites_overlaps():
    """A value that wins two overlapping windows keeps only one gradient."""

    def backward(g, cache):
        winners, places, shape, padding = cache
        dx, first = np.zeros(shape, g.dtype), winners.argmax(0)
        for k, seen in enumerate(places):
            dx[seen] = np.where(first == k, g, dx[seen])
        return crop(dx, padding)

    return op(max_pool_by_taps(), backward, like="max_pool2d")


@faulty("ties", "kink")
def max_pool_equality_mask():
    """Every tied maximum gets the whole gradient."""
    return pool_op("max_pool2d", np.max, is_max, -np.inf)


@faulty("shape", "ignored-option", "misused-option", "exception")
def average_pool_sized_before_padding():
    """The output's size is computed from the unpadded input."""
    return pool_op("avg_pool2d", np.mean, uniform, 0, sized_without_padding=True)


@faulty("misused-option", "clipping", "other")
def naive_max_pool_pads_with_zeros():
    """Zero padding wins over a border window of negative values."""
    return pool_op("max_pool2d", np.max, split_evenly, 0)
