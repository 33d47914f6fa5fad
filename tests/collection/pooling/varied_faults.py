"""Pooling layers, each with one fault."""

import numpy as np
from torch import nn

from tests.collection.registry import faulty, op


def pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def windows(x, kernel, stride):
    view = np.lib.stride_tricks.sliding_window_view(x, kernel, axis=(2, 3))
    view = view[:, :, :: stride[0], :: stride[1]]
    return view.reshape(*view.shape[:4], -1)


def scatter(shares, shape, kernel, stride):
    dx = np.zeros(shape)
    height, width = shares.shape[2:4]
    for k, (i, j) in enumerate(np.ndindex(*kernel)):
        dx[:, :, i :: stride[0], j :: stride[1]][:, :, :height, :width] += shares[..., k]
    return dx


@faulty("ties")
def every_tied_maximum_gets_the_whole_gradient():
    """All cells equal to a window's maximum receive its full gradient."""

    def forward(x, kernel_size=2):
        kernel = pair(kernel_size)
        cells = windows(x, kernel, kernel)
        y = cells.max(-1)
        return y, (cells == y[..., None], x.shape, kernel)

    def backward(g, cache):
        winners, shape, kernel = cache
        return scatter(g[..., None] * winners, shape, kernel, kernel)

    return op(forward, backward, like="max_pool2d")


@faulty("mask", "misused-option", "clipping")
def border_is_loaded_as_zero_for_the_maximum():
    """Cells outside the image read as 0, which beats a window of negative values."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        kernel, (ph, pw) = pair(kernel_size), pair(padding)
        stride = kernel if stride is None else pair(stride)
        padded = np.pad(x, ((0, 0), (0, 0), (ph, ph), (pw, pw)), constant_values=0)
        cells = windows(padded, kernel, stride)
        winners = cells.argmax(-1)[..., None] == np.arange(cells.shape[-1])
        inside = (..., slice(ph, ph + x.shape[2]), slice(pw, pw + x.shape[3]))
        return cells.max(-1), (winners, padded.shape, kernel, stride, inside)

    def backward(g, cache):
        winners, shape, kernel, stride, inside = cache
        return scatter(g[..., None] * winners, shape, kernel, stride)[inside]

    return op(forward, backward, like="max_pool2d")


@faulty("size-factor", "ignored-option", "misused-option")
def average_backward_always_counts_the_padding():
    """The backward divides by the whole window even when padding is not to be counted."""

    def forward(x, kernel_size=2, padding=0, count_include_pad=True):
        kernel, (ph, pw) = pair(kernel_size), pair(padding)
        border = ((0, 0), (0, 0), (ph, ph), (pw, pw))
        counted = np.pad(np.ones(x.shape), border, constant_values=float(count_include_pad))
        count = windows(counted, kernel, kernel).sum(-1)
        inside = (..., slice(ph, ph + x.shape[2]), slice(pw, pw + x.shape[3]))
        y = windows(np.pad(x, border), kernel, kernel).sum(-1) / count
        return y, (counted.shape, kernel, inside)

    def backward(g, cache):
        shape, kernel, inside = cache
        area = kernel[0] * kernel[1]
        shares = np.repeat((g / area)[..., None], area, -1)
        return scatter(shares, shape, kernel, kernel)[inside]

    return op(forward, backward, like="avg_pool2d")


@faulty("indexing", "block")
def global_maximum_saves_its_place_within_the_tile():
    """The winner's position is saved without the offset of its tile of 64 steps."""

    def forward(x):
        best, where = np.full(x.shape[:2], -np.inf), np.zeros(x.shape[:2], int)
        for start in range(0, x.shape[2], 64):
            tile = x[..., start : start + 64]
            better = tile.max(-1) > best
            where = np.where(better, tile.argmax(-1), where)
            best = np.maximum(best, tile.max(-1))
        return best, (where, x.shape[2])

    def backward(g, cache):
        where, length = cache
        return g[..., None] * (where[..., None] == np.arange(length))

    def over_time(x):
        return x.max(dim=2).values

    return op(forward, backward, like=over_time, shapes="(n,c,t)->(n,c)")


@faulty("indexing", "size-factor", "integer", "missing-term")
def adaptive_bins_round_their_ends_down():
    """Bins end at the floor instead of the ceiling, so they are short for uneven lengths."""

    def forward(x):
        length = x.shape[2]
        shares = np.zeros((length, 3))
        for i in range(3):
            start = i * length // 3
            stop = max(start + 1, (i + 1) * length // 3)
            shares[start:stop, i] = 1 / (stop - start)
        return x @ shares, shares

    def backward(g, shares):
        return g @ shares.T

    return op(forward, backward, like=nn.AdaptiveAvgPool1d(3), shapes="(n,c,t)->(n,c,3)")
