"""Correct pooling, as kernels, a library function and plain lessons."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.collection.registry import correct, op


def _pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def _starts(length, span, stride, padding, ceil_mode):
    """Where each window starts along one axis; none may start beyond the input."""
    room = length + 2 * padding - span
    count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (count - 1) * stride >= length + padding:
        count -= 1
    return np.arange(count) * stride - padding


@correct
def max_pool_keeps_a_running_winner():
    """Each output walks its taps with bounds checks, and the backward adds at saved offsets."""

    def forward(x, kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False):
        (kh, kw), (ph, pw), (dh, dw) = _pair(kernel_size), _pair(padding), _pair(dilation)
        sh, sw = _pair(kernel_size if stride is None else stride)
        h, w = x.shape[-2:]
        tops = _starts(h, dh * (kh - 1) + 1, sh, ph, ceil_mode)[:, None]
        lefts = _starts(w, dw * (kw - 1) + 1, sw, pw, ceil_mode)
        planes = x.reshape(-1, h * w)
        best = np.full((len(planes), len(tops), len(lefts)), -np.inf, x.dtype)
        winner = np.full(best.shape, -1)
        for p, q in np.ndindex(kh, kw):
            row, column = tops + p * dh, lefts + q * dw
            inside = (row >= 0) & (row < h) & (column >= 0) & (column < w)
            offset = np.where(inside, row * w + column, 0)
            better = inside & ((planes[:, offset] > best) | (winner < 0))
            best = np.where(better, planes[:, offset], best)
            winner = np.where(better, offset, winner)
        return best.reshape(x.shape[:-2] + best.shape[1:]), (x.shape, winner)

    def backward(g, cache):
        shape, winner = cache
        dx = np.zeros((len(winner), shape[-2] * shape[-1]), g.dtype)
        found = winner >= 0
        np.add.at(dx, (np.nonzero(found)[0], winner[found]), g.reshape(winner.shape)[found])
        return dx.reshape(shape)

    return op(forward, backward, like="max_pool2d")


@correct
def average_pool_in_two_separable_passes():
    """Sums across and then down, with all of torch's divisors, in single precision."""

    def gather(x, starts, size):
        total = np.zeros((*x.shape[:-1], len(starts)), x.dtype)
        for tap in range(size):
            inside = (starts + tap >= 0) & (starts + tap < x.shape[-1])
            total[..., inside] += x[..., starts[inside] + tap]
        return np.swapaxes(total, -1, -2)

    def scatter(g, starts, size, length):
        g = np.swapaxes(g, -1, -2)
        total = np.zeros((*g.shape[:-1], length), g.dtype)
        for tap in range(size):
            inside = (starts + tap >= 0) & (starts + tap < length)
            total[..., starts[inside] + tap] += g[..., inside]
        return total

    def forward(
        x,
        kernel_size=2,
        stride=None,
        padding=0,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    ):
        kernel, strides = _pair(kernel_size), _pair(kernel_size if stride is None else stride)
        plans, counts = [], []
        for n, k, s, p in zip(x.shape[-2:], kernel, strides, _pair(padding), strict=True):
            starts, margin = _starts(n, k, s, p, ceil_mode), p if count_include_pad else 0
            plans.append((starts, k, n))
            counts.append(np.minimum(starts + k, n + margin) - np.maximum(starts, -margin))
        share = 1 / np.asarray(divisor_override or np.outer(*counts), x.dtype)
        return gather(gather(x, *plans[1][:2]), *plans[0][:2]) * share, (plans, share)

    def backward(g, cache):
        plans, share = cache
        return scatter(scatter(g * share, *plans[0]), *plans[1])

    return op(forward, backward, like="avg_pool2d", dtype="float32")


@correct
def max_pool_shares_a_tie_evenly():
    """Max pooling as a reduction over window views, where tied entries split the gradient."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        kernel, (ph, pw) = _pair(kernel_size), _pair(padding)
        sh, sw = kernel if stride is None else _pair(stride)
        margins = [(0, 0)] * (x.ndim - 2) + [(ph, ph), (pw, pw)]
        padded = np.pad(x, margins, constant_values=-np.inf)
        windows = sliding_window_view(padded, kernel, axis=(-2, -1))[..., ::sh, ::sw, :, :]
        out = windows.max((-2, -1))
        tied = windows == out[..., None, None]
        return out, (tied / tied.sum((-2, -1), keepdims=True), padded.shape, (sh, sw, ph, pw))

    def backward(g, cache):
        shares, shape, (sh, sw, ph, pw) = cache
        rows, columns = g.shape[-2:]
        dx = np.zeros(shape, g.dtype)
        for p, q in np.ndindex(shares.shape[-2:]):
            dx[..., p : p + rows * sh : sh, q : q + columns * sw : sw] += g * shares[..., p, q]
        return dx[..., ph : shape[-2] - ph, pw : shape[-1] - pw]

    return op(forward, backward, like="max_pool2d")


@correct
def average_of_four_neighbours():
    """Two by two average pooling from four slices, which leaves out an odd last row or column."""

    def forward(x):
        _, _, height, width = x.shape
        even = x[:, :, : height - height % 2, : width - width % 2]
        top = even[:, :, 0::2, 0::2] + even[:, :, 0::2, 1::2]
        bottom = even[:, :, 1::2, 0::2] + even[:, :, 1::2, 1::2]
        return (top + bottom) / 4, x.shape

    def backward(g, shape):
        spread = np.repeat(np.repeat(g / 4, 2, axis=2), 2, axis=3)
        dx = np.zeros(shape)
        dx[:, :, : spread.shape[2], : spread.shape[3]] = spread
        return dx

    return op(forward, backward, like="avg_pool2d")


@correct
def max_pool1d_loops_and_favours_the_last():
    """Loops over signals and windows, where the last of equal values wins."""

    def forward(x, kernel_size=2, stride=None):
        if stride is None:
            stride = kernel_size
        n, channels, width = x.shape
        out = np.zeros((n, channels, (width - kernel_size) // stride + 1))
        winners = {}
        for b, c, i in np.ndindex(out.shape):
            best = i * stride
            for j in range(i * stride, i * stride + kernel_size):
                if x[b, c, j] >= x[b, c, best]:
                    best = j
            out[b, c, i] = x[b, c, best]
            winners[b, c, i] = best
        return out, (x.shape, winners)

    def backward(g, cache):
        shape, winners = cache
        dx = np.zeros(shape)
        for (b, c, i), best in winners.items():
            dx[b, c, best] += g[b, c, i]
        return dx

    return op(forward, backward, like="max_pool1d")
