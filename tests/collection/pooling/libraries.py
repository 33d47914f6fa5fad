"""Correct pooling, as a kernel, as library ops and as exercises."""

import numpy as np

from tests.collection.registry import correct, op


def pair(value):
    return np.broadcast_to(value, 2).tolist()


def windows(x, kernel_size, stride, padding, dilation=1, ceil_mode=False):
    """Flat addresses (row, column, tap), with masks of taps in the image and in its padding."""
    stride = kernel_size if stride is None else stride
    axes = []
    for m, k, s, p, d in zip(x.shape[-2:], *map(pair, (kernel_size, stride, padding, dilation))):
        count = (m + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode and (count - 1) * s >= m + p:
            count -= 1
        axes.append(np.arange(count)[:, None] * s - p + np.arange(k) * d)
    r, c = axes[0][:, None, :, None], axes[1][None, :, None, :]
    (h, w), (ph, pw) = x.shape[-2:], pair(padding)
    inside = (r >= 0) & (r < h) & (c >= 0) & (c < w)
    parts = (r * w + c) * inside, inside, (r < h + ph) & (c < w + pw)
    return [part.reshape(*part.shape[:2], -1) for part in parts]


def planes(x):
    return x.reshape(*x.shape[:-2], -1)


def scatter(values, address, shape):
    dx = np.zeros((*shape[:-2], shape[-2] * shape[-1]), values.dtype)
    np.add.at(dx, (..., address), values)
    return dx.reshape(shape)


@correct
def max_pool_kernel_keeping_the_last_winner():
    """A float32 max-pool with a running maximum and masked loads, in which the last tie wins."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        address, inside, _ = windows(x, kernel_size, stride, padding)
        flat = planes(x)
        best = np.full((*x.shape[:-2], *address.shape[:2]), -np.inf, x.dtype)
        winner = np.zeros(best.shape, np.intp)
        for tap in range(address.shape[-1]):
            loaded = flat[..., address[..., tap]]
            better = inside[..., tap] & (loaded >= best)
            best = np.where(better, loaded, best)
            winner = np.where(better, address[..., tap], winner)
        return best, (winner, x.shape)

    def backward(g, cache):
        winner, shape = cache
        area = shape[-2] * shape[-1]
        winner = winner.reshape(-1, winner.shape[-2] * winner.shape[-1])
        dx = np.zeros(len(winner) * area, g.dtype)
        np.add.at(dx, (winner + area * np.arange(len(winner))[:, None]).ravel(), g.ravel())
        return dx.reshape(shape)

    return op(forward, backward, like="max_pool2d", dtype="float32")


@correct
def max_pool_sharing_ties_evenly():
    """A max-pool with every option, singly or in pairs, that shares a gradient among its ties."""

    def forward(x, kernel_size=2, stride=None, padding=0, dilation=1, ceil_mode=False):
        address, inside, _ = windows(x, kernel_size, stride, padding, dilation, ceil_mode)
        values = np.where(inside, planes(x)[..., address], -np.inf)
        y = values.max(-1)
        tied = inside & (values == y[..., None])
        return y, (tied / np.maximum(tied.sum(-1, keepdims=True), 1), address, x.shape)

    def backward(g, cache):
        share, address, shape = cache
        return scatter(g[..., None] * share, address, shape)

    return op(forward, backward, like="max_pool2d")


@correct
def average_pool_with_every_divisor():
    """An average pool with pairs, overhanging windows and all three ways to pick a divisor."""

    def forward(
        x,
        kernel_size=2,
        stride=None,
        padding=0,
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    ):
        address, inside, framed = windows(x, kernel_size, stride, padding, 1, ceil_mode)
        counted = framed if count_include_pad else inside
        share = inside / (divisor_override or counted.sum(-1, keepdims=True))
        return (planes(x)[..., address] * share).sum(-1), (share, address, x.shape)

    def backward(g, cache):
        share, address, shape = cache
        return scatter(g[..., None] * share, address, shape)

    return op(forward, backward, like="avg_pool2d")


@correct
def max_pool_searching_down_columns():
    """A max-pool in four loops with whole-number options, which finds ties column by column."""

    def forward(x, kernel_size=2, stride=None):
        k, s = kernel_size, stride or kernel_size
        out = np.zeros((len(x), x.shape[1], (x.shape[2] - k) // s + 1, (x.shape[3] - k) // s + 1))
        routes = []
        for n in range(len(x)):
            for c in range(x.shape[1]):
                for i in range(out.shape[2]):
                    for j in range(out.shape[-1]):
                        window = x[n, c, i * s : i * s + k, j * s : j * s + k]
                        across, down = divmod(int(np.argmax(window.T)), k)
                        out[n, c, i, j] = window[down, across]
                        routes.append(((n, c, i, j), (n, c, i * s + down, j * s + across)))
        return out, (routes, x.shape)

    def backward(g, cache):
        routes, shape = cache
        dx = np.zeros(shape)
        for output, source in routes:
            dx[source] += g[output]
        return dx

    return op(forward, backward, like="max_pool2d")


@correct
def average_pool_by_cropping_and_reshaping():
    """An average pool of square windows that crops the leftover edge and repeats going back."""

    def forward(x, kernel_size=2):
        k = kernel_size
        rows, columns = x.shape[2] // k, x.shape[3] // k
        blocks = x[:, :, : rows * k, : columns * k].reshape(len(x), x.shape[1], rows, k, columns, k)
        return blocks.mean(axis=-1).mean(axis=3), (x.shape, k)

    def backward(g, cache):
        shape, k = cache
        dx = np.zeros(shape)
        dx[:, :, : g.shape[2] * k, : g.shape[3] * k] = g.repeat(k, axis=2).repeat(k, axis=-1) / k**2
        return dx

    return op(forward, backward, like="avg_pool2d")


@correct
def max_pool_of_signals_dividing_by_the_ties():
    """A one-dimensional max-pool that loops over windows and divides by the number of winners."""

    def forward(x, kernel_size=2, stride=None):
        starts = range(0, x.shape[2] - kernel_size + 1, stride or kernel_size)
        out = np.zeros((len(x), x.shape[1], len(starts)))
        for i, start in enumerate(starts):
            out[:, :, i] = x[:, :, start : start + kernel_size].max(axis=-1)
        return out, (x, starts, kernel_size)

    def backward(g, cache):
        x, starts, k = cache
        dx = np.zeros(x.shape)
        for i, start in enumerate(starts):
            window = x[:, :, start : start + k]
            mask = window == window.max(axis=2, keepdims=True)
            dx[:, :, start : start + k] += mask * (g[:, :, i] / mask.sum(axis=-1))[:, :, None]
        return dx

    return op(forward, backward, like="max_pool1d")
