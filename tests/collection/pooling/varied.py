"""Correct pooling, with several valid ways of settling ties."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def pair(value):
    first, second = np.broadcast_to(value, 2)
    return int(first), int(second)


def window_places(size, kernel, stride, padding, dilation, ceil_mode):
    """For each window along one axis, the places that it reads, in the padding or not."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (-(-room // stride) if ceil_mode else room // stride) + 1
    if ceil_mode and (count - 1) * stride >= size + padding:
        count -= 1
    return np.arange(count)[:, None] * stride - padding + np.arange(kernel) * dilation


@correct
def max_pool_by_loops_where_the_last_tie_wins():
    """Two by two pooling with plain loops, giving the gradient to the last largest entry."""

    def forward(x):
        n, channels, height, width = x.shape
        out = np.zeros((n, channels, height // 2, width // 2))
        winners = {}
        for b, c, i, j in np.ndindex(out.shape):
            best = b, c, 2 * i, 2 * j
            for row in (2 * i, 2 * i + 1):
                for column in (2 * j, 2 * j + 1):
                    if x[b, c, row, column] >= x[best]:
                        best = b, c, row, column
            out[b, c, i, j] = x[best]
            winners[b, c, i, j] = best
        return out, (winners, x.shape)

    def backward(g, cache):
        winners, shape = cache
        dx = np.zeros(shape)
        for place, best in winners.items():
            dx[best] += g[place]
        return dx

    return op(forward, backward, like="max_pool2d")


@correct
def max_pool_shares_the_gradient_among_ties():
    """Max pooling with every option, splitting each gradient evenly among equal maxima."""

    def forward(x, kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False):
        stride = kernel_size if stride is None else stride
        settings = [pair(value) for value in (kernel_size, stride, padding, dilation)]
        height, width = x.shape[-2:]
        rows = window_places(height, *(s[0] for s in settings), ceil_mode)[:, None, :, None]
        columns = window_places(width, *(s[1] for s in settings), ceil_mode)[None, :, None, :]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        at = np.s_[..., rows.clip(0, height - 1), columns.clip(0, width - 1)]
        windows = np.where(inside, x[at], -np.inf)
        out = windows.max((-2, -1))
        ties = inside & (windows == out[..., None, None])
        return out, (ties / np.maximum(ties.sum((-2, -1), keepdims=True), 1), at, x.shape)

    def backward(g, cache):
        shares, at, shape = cache
        dx = np.zeros(shape)
        np.add.at(dx, at, shares * g[..., None, None])
        return dx

    return op(forward, backward, like="max_pool2d")


@correct
def another_average_pool_in_two_separable_passes():
    """Average pooling with every option, summing along the width and then the height."""

    def gather(a, places):
        out = np.zeros((*a.shape[:-1], len(places)))
        for tap in places.T:
            inside = (tap >= 0) & (tap < a.shape[-1])
            out[..., inside] += a[..., tap[inside]]
        return out.swapaxes(-1, -2)

    def spread(a, places, size):
        a = a.swapaxes(-1, -2)
        out = np.zeros((*a.shape[:-1], size))
        for tap in places.T:
            inside = (tap >= 0) & (tap < size)
            out[..., tap[inside]] += a[..., inside]
        return out

    def forward(
        x,
        kernel_size=2,
        stride=None,
        padding=0,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    ):
        kernel, padding = pair(kernel_size), pair(padding)
        stride = kernel if stride is None else pair(stride)
        places, counts = [], []
        for axis, size in enumerate(x.shape[-2:]):
            read = window_places(size, kernel[axis], stride[axis], padding[axis], 1, ceil_mode)
            edge = padding[axis] if count_include_pad else 0
            places.append(read)
            counts.append(((read >= -edge) & (read < size + edge)).sum(1))
        divisor = divisor_override or np.outer(*counts)
        return gather(gather(x, places[1]), places[0]) / divisor, (places, divisor, x.shape)

    def backward(g, cache):
        places, divisor, shape = cache
        return spread(spread(g / divisor, places[0], shape[-2]), places[1], shape[-1])

    return op(forward, backward, like="avg_pool2d")


@correct
def average_pool_as_four_added_corners():
    """Two by two averages as the sum of four slices, leaving out an odd row or column."""

    def forward(x):
        _, _, height, width = x.shape
        even = x[:, :, : height // 2 * 2, : width // 2 * 2]
        upper = even[:, :, 0::2, 0::2] + even[:, :, 0::2, 1::2]
        lower = even[:, :, 1::2, 0::2] + even[:, :, 1::2, 1::2]
        return (upper + lower) / 4, x.shape

    def backward(g, shape):
        enlarged = g.repeat(2, axis=2).repeat(2, axis=3)
        dx = np.zeros(shape)
        dx[:, :, : enlarged.shape[2], : enlarged.shape[3]] = enlarged / 4
        return dx

    return op(forward, backward, like="avg_pool2d")


@correct
def max_pool1d_saves_only_the_winning_tap():
    """Single precision overlapping pooling by a running maximum and one byte per window."""

    def forward(x):
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 1)], constant_values=-np.inf)
        width = x.shape[-1]
        best = padded[..., 1 : 1 + width : 2]
        taps = np.ones(best.shape, np.uint8)
        for tap in (0, 2):
            rival = padded[..., tap : tap + width : 2]
            taps[rival > best] = tap
            best = np.maximum(best, rival)
        return best, (taps, width)

    def backward(g, cache):
        taps, width = cache
        padded = np.zeros((*g.shape[:-1], width + 2), g.dtype)
        for tap in range(3):
            padded[..., tap : tap + width : 2] += np.where(taps == tap, g, 0)
        return padded[..., 1:-1]

    pool = torch.nn.MaxPool1d(3, stride=2, padding=1)
    return op(forward, backward, like=pool, shapes="(n,c,w)", dtype="float32")
