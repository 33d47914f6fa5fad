"""Pooling layers, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, op


def _pair(value):
    return (value, value) if np.ndim(value) == 0 else tuple(value)


def _taps(shape, kernel_size, stride=None):
    """List, for each position in the window, the slice of the image that it meets."""
    (kh, kw), (sh, sw) = _pair(kernel_size), _pair(stride or kernel_size)
    h, w = shape[-2] - kh + 1, shape[-1] - kw + 1
    return [np.s_[..., i : i + h : sh, j : j + w : sw] for i, j in np.ndindex(kh, kw)]


@faulty("swapped", "indexing", "wrong-axis")
def winner_offset_is_built_with_the_height():
    """The winner's flat offset is row times height plus column, wrong unless square."""

    def forward(x, kernel_size=2, stride=None):
        h, w = x.shape[2:]
        offsets = np.arange(h)[:, None] * h + np.arange(w)
        taps = _taps(x.shape, kernel_size, stride)
        best = x[taps[0]].copy()
        where = np.broadcast_to(offsets[taps[0]], best.shape)
        for at in taps[1:]:
            where = np.where(x[at] > best, offsets[at], where)
            best = np.maximum(best, x[at])
        return best, (where, x.shape)

    def backward(g, cache):
        where, (n, c, h, w) = cache
        flat = where + (np.arange(n * c) * h * w).reshape(n, c, 1, 1)
        inside = flat < n * c * h * w
        dx = np.zeros(n * c * h * w, g.dtype)
        np.add.at(dx, flat[inside], g[inside])
        return dx.reshape(n, c, h, w)

    return op(forward, backward, like="max_pool2d")
