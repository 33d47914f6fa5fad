"""Faulty poolings: a kernel with narrow indices, and library options."""

import numpy as np

from tests.collection.registry import faulty, op


def _pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def _max_pool(x, kernel, stride):
    """The maxima, and the offset of each within its own plane."""
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1]]
    flat = windows.reshape(*windows.shape[:4], -1)
    down, across = np.divmod(flat.argmax(-1), kernel[1])
    rows = down + stride[0] * np.arange(flat.shape[2])[:, None]
    cols = across + stride[1] * np.arange(flat.shape[3])
    return flat.max(-1), rows * x.shape[3] + cols


def _planes(shape):
    return np.arange(shape[0])[:, None, None, None], np.arange(shape[1])[:, None, None]


@faulty("integer", "block", "overflow")
def max_pool_saves_offsets_in_one_byte():
    """Winners are saved as uint8 offsets into the plane, which wrap past 256 pixels."""

    def forward(x):
        out, offsets = _max_pool(x, (2, 2), (2, 2))
        return out, (offsets.astype(np.uint8), x.shape)

    def backward(g, cache):
        offsets, shape = cache
        dx = np.zeros((*shape[:2], shape[2] * shape[3]), g.dtype)
        np.add.at(dx, (*_planes(shape), offsets), g)
        return dx.reshape(shape)

    return op(forward, backward, like="max_pool2d")


@faulty("repeated-indices", "missing-term")
def overlapping_max_pool_keeps_one_contribution():
    """A pixel that wins several overlapping windows gets one gradient from the indexed +=."""

    def forward(x, kernel_size=2, stride=None):
        out, offsets = _max_pool(x, _pair(kernel_size), _pair(stride or kernel_size))
        return out, (offsets, x.shape)

    def backward(g, cache):
        offsets, shape = cache
        dx = np.zeros((*shape[:2], shape[2] * shape[3]), g.dtype)
        dx[(*_planes(shape), offsets)] += g
        return dx.reshape(shape)

    return op(forward, backward, like="max_pool2d")


@faulty("size-factor", "ignored-option")
def average_pool_backward_always_counts_padding():
    """The forward honours count_include_pad=False, but the backward divides by the whole window."""

    def forward(x, kernel_size=2, padding=0, count_include_pad=True):
        (p, q), (top, left) = _pair(kernel_size), _pair(padding)
        rows, cols = (x.shape[2] + 2 * top) // p, (x.shape[3] + 2 * left) // q

        def sums(a):
            a = np.pad(a, ((0, 0), (0, 0), (top, top), (left, left)))[..., : rows * p, : cols * q]
            return a.reshape(*a.shape[:2], rows, p, cols, q).sum((3, 5))

        counts = p * q if count_include_pad else sums(np.ones_like(x))
        return sums(x) / counts, (x.shape, p, q, top, left, counts)

    def backward(g, cache):
        (n, c, height, width), p, q, top, left, _counts = cache
        spread = (g / (p * q)).repeat(p, 2).repeat(q, 3)
        dx = np.zeros((n, c, height + 2 * top, width + 2 * left), g.dtype)
        dx[..., : spread.shape[2], : spread.shape[3]] = spread
        return dx[..., top : top + height, left : left + width]

    return op(forward, backward, like="avg_pool2d")
