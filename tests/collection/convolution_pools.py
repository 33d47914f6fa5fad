"""Max and average pooling."""

import numpy as np

from .convolution import crop, fold, pad, windows
from .registry import convention, correct, faulty, op


def first_maximum(view):
    flat = view.reshape(*view.shape[:4], -1)
    return (flat.argmax(-1)[..., None] == np.arange(flat.shape[-1])).reshape(view.shape)


def all_maxima(view):
    return view == view.max((4, 5), keepdims=True)


def max_pool(share=first_maximum, fill=-np.inf):
    """Return a forward; `share` says how much of a window's gradient each element gets."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        stride = stride or kernel_size
        x = pad(1.0 * x, padding, fill)
        view = windows(x, (kernel_size, kernel_size), stride)
        return view.max((4, 5)), (share(view), x.shape, stride, padding)

    return forward


def avg_pool(x, kernel_size=2, stride=None, padding=0):
    stride = stride or kernel_size
    x = pad(x, padding)
    y = windows(x, (kernel_size, kernel_size), stride).mean((4, 5))
    shares = np.full((kernel_size, kernel_size), kernel_size**-2, y.dtype)
    return y, (shares, x.shape, stride, padding)


def pool_backward(g, cache):
    shares, shape, stride, padding = cache
    return crop(fold(g[..., None, None] * shares, shape, stride), padding)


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


@faulty("ties")
def max_pool_every_tie_gets_all():
    """Each tied maximum receives the whole gradient."""
    return op(max_pool(all_maxima), pool_backward, like="max_pool2d")


@faulty("misused-option", "clipping", "other")
def max_pool_pads_with_zeros():
    """The padding wins any border window whose values are all negative."""
    return op(max_pool(fill=0), pool_backward, like="max_pool2d")


@faulty("repeated-indices", "missing-term")
def max_pool_overlaps_overwritten():
    """Backward assigns where it should add, which shows when windows overlap."""

    def backward(g, cache):
        mask, shape, stride, padding = cache
        n, c, row, column, i, j = np.nonzero(mask)
        dx = np.zeros(shape, g.dtype)
        dx[n, c, row * stride + i, column * stride + j] = g[n, c, row, column]
        return crop(dx, padding)

    return op(max_pool(), backward, like="max_pool2d")


@faulty("shape", "ignored-option")
def avg_pool_size_ignores_padding():
    """The input is padded, but the output's size is worked out without the padding."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        y, cache = avg_pool(x, kernel_size, stride, padding)
        h, w = ((size - kernel_size) // (stride or kernel_size) + 1 for size in x.shape[2:])
        return y[:, :, :h, :w], cache

    return op(forward, pool_backward, like="avg_pool2d")


@faulty("size-factor", "factor", "misused-option")
def avg_pool_backward_divides_by_stride():
    """Backward divides by the stride squared, not by the window's area."""

    def backward(g, cache):
        shares, shape, stride, padding = cache
        return pool_backward(g, (np.full_like(shares, stride**-2), shape, stride, padding))

    return op(avg_pool, backward, like="avg_pool2d")


@convention
def max_pool_channels_last():
    """Images are (n, h, w, c)."""
    pool = max_pool()

    def forward(x, kernel_size=2, stride=None, padding=0):
        y, cache = pool(np.moveaxis(x, 3, 1), kernel_size, stride, padding)
        return np.moveaxis(y, 1, 3), cache

    def backward(g, cache):
        return np.moveaxis(pool_backward(np.moveaxis(g, 3, 1), cache), 1, 3)

    return op(forward, backward, like="max_pool2d")
