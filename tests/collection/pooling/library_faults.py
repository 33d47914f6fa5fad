"""Pooling with one bug each, in padding, divisors and ties."""

import numpy as np

from tests.collection.registry import faulty, op


def pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def windows(shape, kernel_size, stride, ceil_mode=False):
    """The output's height and width, and every window's slices in row-major order."""
    kernel = pair(kernel_size)
    spans = []
    for size, k, step in zip(shape[2:], kernel, kernel if stride is None else pair(stride)):
        stop = min(size - k + step, size) if ceil_mode else size - k + 1
        spans.append([slice(start, start + k) for start in range(0, stop, step)])
    rows, cols = spans
    return (len(rows), len(cols)), [np.s_[:, :, r, c] for r in rows for c in cols]


def assemble(values, grid):
    return np.stack(values, axis=-1).reshape(*values[0].shape, *grid)


def per_window(g):
    return np.moveaxis(g.reshape(*g.shape[:2], 1, 1, -1), -1, 0)


@faulty("mask", "misused-option", "clipping")
def another_max_pool_pads_with_zeros():
    """Pads with 0, not -inf, so the padding wins any border window of negative numbers."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        top, left = pair(padding)
        padded = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
        grid, parts = windows(padded.shape, kernel_size, stride)
        out = assemble([padded[part].max((2, 3)) for part in parts], grid)
        return out, (padded, parts, top, left)

    def backward(g, cache):
        padded, parts, top, left = cache
        dx = np.zeros_like(padded)
        for part, upstream in zip(parts, per_window(g)):
            flat = padded[part].reshape(*g.shape[:2], -1)
            first = np.arange(flat.shape[2]) == flat.argmax(2)[..., None]
            dx[part] += upstream * first.reshape(dx[part].shape)
        return dx[:, :, top : dx.shape[2] - top, left : dx.shape[3] - left]

    return op(forward, backward, like="max_pool2d")


@faulty("size-factor", "misused-option", "block")
def average_pool_divides_overhanging_windows_by_the_full_area():
    """With ceil_mode a last window hangs over the edge, yet is divided by the kernel's area."""

    def forward(x, kernel_size=2, stride=None, ceil_mode=False):
        grid, parts = windows(x.shape, kernel_size, stride, ceil_mode)
        areas = [np.prod(pair(kernel_size)) for part in parts]
        out = assemble([x[part].sum((2, 3)) / area for part, area in zip(parts, areas)], grid)
        return out, (x.shape, parts, areas)

    def backward(g, cache):
        shape, parts, areas = cache
        dx = np.zeros(shape)
        for part, area, upstream in zip(parts, areas, per_window(g)):
            dx[part] += upstream / area
        return dx

    return op(forward, backward, like="avg_pool2d")


@faulty("ties", "size-factor", "kink")
def max_pool_pays_every_tied_maximum_in_full():
    """The backward's mask is window == maximum, so tied entries each get the whole gradient."""

    def forward(x, kernel_size=2, stride=None):
        grid, parts = windows(x.shape, kernel_size, stride)
        return assemble([x[part].max((2, 3)) for part in parts], grid), (x, parts)

    def backward(g, cache):
        x, parts = cache
        dx = np.zeros_like(x)
        for part, upstream in zip(parts, per_window(g)):
            mask = x[part] == x[part].max((2, 3), keepdims=True)
            dx[part] += upstream * mask
        return dx

    return op(forward, backward, like="max_pool2d")
