"""Pooling: correct samples."""

import numpy as np

from ..registry import correct, op
from .parts import (
    all_maxima,
    avg_pool,
    first_maximum,
    max_pool,
    max_pool_by_taps,
    pool_backward,
    pool_op,
    shared_backward,
    split_evenly,
    uniform,
)


@correct
def max_pool_first_maximum_float32():
    """The gradient goes to each window's first maximum."""
    return op(max_pool(), pool_backward, like="max_pool2d", dtype="float32")


@correct
def max_pool_ties_share_equally():
    """Tied maxima split the gradient: a valid subgradient."""

    def share(view):
        mask = all_maxima(view)
        return mask / mask.sum((4, 5), keepdims=True)

    return op(max_pool(share), pool_backward, like="max_pool2d")


@correct
def max_pool_last_maximum():
    """The gradient goes to each window's last maximum: a valid subgradient."""

    def share(view):
        return first_maximum(view[..., ::-1, ::-1])[..., ::-1, ::-1]

    return op(max_pool(share), pool_backward, like="max_pool2d")


@correct
def avg_pool_windows_float32():
    """A mean over sliding windows, padding included."""
    return op(avg_pool, pool_backward, like="avg_pool2d", dtype="float32")


@correct
def avg_pool_as_two_products():
    """A banded matrix averages the rows, and another the columns."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        def band(size):
            starts = np.arange(-padding, size + padding - kernel_size + 1, stride or kernel_size)
            offsets = np.arange(size) - starts[:, None]
            return ((offsets >= 0) & (offsets < kernel_size)) / kernel_size

        rows, columns = band(x.shape[2]), band(x.shape[3])
        return rows @ x @ columns.T, (rows, columns)

    return op(forward, lambda g, bands: bands[0].T @ g @ bands[1], like="avg_pool2d")


@correct
def max_pool_shares_among_ties():
    """Tied maxima split the gradient evenly, which is a valid subgradient."""
    return op(max_pool_by_taps(), shared_backward, like="max_pool2d")


@correct
def average_pool_as_two_matrices():
    """A banded matrix averages the rows and another the columns."""

    def band(n, kernel, stride, padding):
        offset = np.arange(n) - np.arange(-padding, n + padding - kernel + 1, stride)[:, None]
        return ((offset >= 0) & (offset < kernel)) / kernel

    def forward(x, kernel_size=2, stride=None, padding=0):
        left, right = (band(n, kernel_size, stride or kernel_size, padding) for n in x.shape[2:])
        return left @ x @ right.T, (left, right)

    return op(forward, lambda g, cache: cache[0].T @ g @ cache[1], like="avg_pool2d")


@correct
def max_pool_splits_ties():
    """Tied maxima share the gradient evenly."""
    return pool_op("max_pool2d", np.max, split_evenly, -np.inf)


@correct
def average_pool_naive():
    """Padding counts towards the mean, as in torch."""
    return pool_op("avg_pool2d", np.mean, uniform, 0)
