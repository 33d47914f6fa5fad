"""Correct pooling layers, with several valid ways of settling ties."""

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import correct, op


def pair(option):
    return tuple(int(v) for v in np.broadcast_to(option, 2))


def axis_taps(size, kernel, stride, padding, dilation, ceil_mode):
    """Each window's positions along one axis, counted from the first real element."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (count - 1) * stride >= size + padding:
        count -= 1
    return np.arange(count)[:, None] * stride - padding + np.arange(kernel) * dilation


def window_plan(shape, kernel_size, stride, padding, dilation=1, ceil_mode=False):
    """Flat addresses (rows, columns, taps), which are real, and which are real or padding."""
    (h, w), (ph, pw) = shape[-2:], pair(padding)
    stride = kernel_size if stride is None else stride
    axes = zip((h, w), pair(kernel_size), pair(stride), (ph, pw), pair(dilation))
    rows, columns = (axis_taps(*axis, ceil_mode) for axis in axes)
    i, j = rows[:, None, :, None], columns[None, :, None, :]
    real = (i >= 0) & (i < h) & (j >= 0) & (j < w)
    plan = np.where(real, i * w + j, 0), real, (i < h + ph) & (j < w + pw)
    return [part.reshape(len(rows), len(columns), -1) for part in plan]


def planes(x):
    return x.reshape(*x.shape[:-2], -1)


def scatter(values, address, shape):
    dx = np.zeros((int(np.prod(shape[:-2])), shape[-2] * shape[-1]), values.dtype)
    address = np.broadcast_to(address, values.shape).reshape(len(dx), -1)
    np.add.at(dx, (np.arange(len(dx))[:, None], address), values.reshape(len(dx), -1))
    return dx.reshape(shape)


@correct
def max_pool_keeps_the_last_winning_address():
    """A float32 max pool with a running best per window, where the last of equal values wins."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        address, real, _ = window_plan(x.shape, kernel_size, stride, padding)
        best = np.full((*x.shape[:-2], *address.shape[:2]), -np.inf, x.dtype)
        winner = np.zeros(best.shape, np.int32)
        for tap in range(address.shape[-1]):
            value = planes(x)[..., address[..., tap]]
            better = real[..., tap] & (value >= best)
            best = np.where(better, value, best)
            winner = np.where(better, address[..., tap], winner)
        return best, (winner, x.shape)

    def backward(g, cache):
        return scatter(g, *cache)

    return op(forward, backward, like="max_pool2d", dtype="float32")


@correct
def max_pool_shares_ties_evenly_under_every_option():
    """Library max pool with pairs, dilation and ceil mode, which divides a gradient among ties."""

    def forward(x, kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False):
        address, real, _ = window_plan(x.shape, kernel_size, stride, padding, dilation, ceil_mode)
        windows = np.where(real, planes(x)[..., address], -np.inf)
        y = windows.max(-1)
        tied = (real & (windows == y[..., None])).astype(x.dtype)
        return y, (tied / np.maximum(tied.sum(-1, keepdims=True), 1), address, x.shape)

    def backward(g, cache):
        shares, address, shape = cache
        return scatter(g[..., None] * shares, address, shape)

    return op(forward, backward, like="max_pool2d")


@correct
def average_pool_with_every_kind_of_divisor():
    """Library average pool with pairs, ceil mode, padding counted or not, and a set divisor."""

    def forward(
        x,
        kernel_size=2,
        stride=None,
        padding=0,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    ):
        address, real, padded = window_plan(x.shape, kernel_size, stride, padding, 1, ceil_mode)
        counted = padded if count_include_pad else real
        shares = (real / (divisor_override or counted.sum(-1, keepdims=True))).astype(x.dtype)
        return (planes(x)[..., address] * shares).sum(-1), (shares, address, x.shape)

    def backward(g, cache):
        shares, address, shape = cache
        return scatter(g[..., None] * shares, address, shape)

    return op(forward, backward, like="avg_pool2d")


@correct
def rectified_max_pool_as_a_chain_of_maximums():
    """ReLU and max pool from binary maximums that halve ties, so that the shares are uneven."""

    def reference(x):
        return F.max_pool2d(F.relu(x), 2)

    def maximum(a, b):
        return np.maximum(a, b), (a > b) + 0.5 * (a == b)

    def forward(x):
        active, gate = maximum(x, 0)
        best, steps = active[..., ::2, ::2], []
        for i, j in ((0, 1), (1, 0), (1, 1)):
            best, share = maximum(active[..., i::2, j::2], best)
            steps.append((i, j, share))
        return best, (gate, steps)

    def backward(g, cache):
        gate, steps = cache
        dx = np.zeros(gate.shape)
        for i, j, share in reversed(steps):
            dx[..., i::2, j::2], g = g * share, g * (1 - share)
        dx[..., ::2, ::2] = g
        return dx * gate

    return op(forward, backward, like=reference, shapes="(n,c,2*h,2*w)")


@correct
def average_pool_of_whole_squares():
    """A learner's average pool over squares that do not overlap, dropping any leftover edge."""

    def forward(x, kernel_size=2):
        n, c, h, w = x.shape
        k = kernel_size
        squares = x[:, :, : h // k * k, : w // k * k].reshape(n, c, h // k, k, w // k, k)
        return squares.mean(axis=(3, 5)), (x.shape, k)

    def backward(g, cache):
        shape, k = cache
        spread = g.repeat(k, axis=2).repeat(k, axis=3) / (k * k)
        dx = np.zeros(shape)
        dx[:, :, : spread.shape[2], : spread.shape[3]] = spread
        return dx

    return op(forward, backward, like="avg_pool2d")


@correct
def signal_max_pool_remembers_where_each_peak_was():
    """A learner's max_pool1d in three loops, with a whole-number size and stride."""

    def forward(x, kernel_size=2, stride=None):
        n, c, width = x.shape
        if stride is None:
            stride = kernel_size
        y, peaks = np.zeros((n, c, (width - kernel_size) // stride + 1)), {}
        for i in range(n):
            for j in range(c):
                for t in range(y.shape[2]):
                    start = t * stride
                    peaks[i, j, t] = start + np.argmax(x[i, j, start : start + kernel_size])
                    y[i, j, t] = x[i, j, peaks[i, j, t]]
        return y, (peaks, x.shape)

    def backward(g, cache):
        peaks, shape = cache
        dx = np.zeros(shape)
        for (i, j, t), position in peaks.items():
            dx[i, j, position] += g[i, j, t]
        return dx

    return op(forward, backward, like="max_pool1d")
