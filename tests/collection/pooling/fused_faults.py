"""Pooling kernels and layers, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _pair(value):
    return tuple(int(a) for a in np.broadcast_to(value, 2))


def _places(shape, kernel, stride):
    """An index that gives windows with axes (n, c, out height, out width, elements)."""
    kernel, stride = _pair(kernel), _pair(kernel if stride is None else stride)
    tops, lefts = (np.arange(0, shape[2 + i] - kernel[i] + 1, stride[i]) for i in range(2))
    down, across = np.divmod(np.arange(kernel[0] * kernel[1]), kernel[1])
    return slice(None), slice(None), tops[:, None, None] + down, lefts[:, None] + across


def _spread(shares, places, shape):
    dx = np.zeros(shape, shares.dtype)
    np.add.at(dx, places, shares)
    return dx


@faulty("mask", "misused-option", "clipping")
def max_pool_pads_with_zeros_that_can_win():
    """The border is filled with 0 and not -inf, so it beats a window of negative values."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        ph, pw = _pair(padding)
        padded = np.pad(x, ((0, 0), (0, 0), (ph, ph), (pw, pw)))
        places = _places(padded.shape, kernel_size, stride)
        windows = padded[places]
        winner = windows.argmax(-1)[..., None] == np.arange(windows.shape[-1])
        return windows.max(-1), (winner, places, padded.shape, ph, pw)

    def backward(g, cache):
        winner, places, shape, ph, pw = cache
        dx = _spread(g[..., None] * winner, places, shape)
        return dx[:, :, ph : shape[2] - ph, pw : shape[3] - pw]

    return op(forward, backward, like="max_pool2d")


@faulty("ties", "kink")
def max_pool_pays_every_tied_winner_in_full():
    """Each element equal to its window's maximum gets the whole upstream gradient."""

    def forward(x, kernel_size=2, stride=None):
        places = _places(x.shape, kernel_size, stride)
        windows = x[places]
        y = windows.max(-1)
        return y, (windows == y[..., None], places, x.shape)

    def backward(g, cache):
        winner, places, shape = cache
        return _spread(g[..., None] * winner, places, shape)

    return op(forward, backward, like="max_pool2d")


@faulty("integer", "block", "overflow")
def max_pool_saves_whole_row_positions_in_one_byte():
    """The byte saved for each winner holds its place in the row, which wraps round past 255."""

    def forward(x, kernel_size=2, stride=None):
        size = int(np.ravel(kernel_size)[0])
        step = size if stride is None else int(np.ravel(stride)[0])
        starts = np.arange(0, x.shape[-1] - size + 1, step)
        windows = x[..., starts[:, None] + np.arange(size)]
        return windows.max(-1), ((starts + windows.argmax(-1)).astype(np.uint8), x.shape)

    def backward(g, cache):
        winner, shape = cache
        n, c, _ = np.indices(g.shape, sparse=True)
        return _spread(g, (n, c, winner), shape)

    return op(forward, backward, like="max_pool1d")


@faulty("size-factor", "misused-option", "mask")
def ceil_mode_average_counts_the_overhang():
    """A window that hangs over the edge in ceil mode is still divided by the whole kernel area."""

    def members(size, kernel, stride, ceil_mode):
        starts = np.arange(0, size - kernel + (stride if ceil_mode else 1), stride)
        offsets = np.arange(size) - starts[starts < size, None]
        inside = (offsets >= 0) & (offsets < kernel)
        return inside / kernel

    def forward(x, kernel_size=2, stride=None, ceil_mode=False):
        kernel, stride = _pair(kernel_size), _pair(kernel_size if stride is None else stride)
        rows, cols = (members(x.shape[2 + i], kernel[i], stride[i], ceil_mode) for i in range(2))
        return rows @ x @ cols.T, (rows, cols)

    def backward(g, cache):
        rows, cols = cache
        return rows.T @ g @ cols

    return op(forward, backward, like="avg_pool2d")


@faulty("size-factor", "missing-term", "integer", "other", "block")
def adaptive_average_rounds_its_window_ends_down():
    """Windows end at the floor and not the ceiling, so uneven widths lose their shared elements."""

    def forward(x):
        width = x.shape[-1]
        shares = np.zeros((4, width), x.dtype)
        for i in range(4):
            start = i * width // 4
            end = max((i + 1) * width // 4, start + 1)
            shares[i, start:end] = 1 / (end - start)
        return x @ shares.T, shares

    def backward(g, shares):
        return g @ shares

    return op(forward, backward, like=torch.nn.AdaptiveAvgPool1d(4), shapes="(n,c,w)->(n,c,4)")
