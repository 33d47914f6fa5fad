"""Pooling: what the samples share."""

import numpy as np

from ..parts import crop, field, fold, out_size, pad, taps, windows
from ..registry import op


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


def max_pool_by_taps(fill=-np.inf):
    def forward(x, kernel_size=2, stride=None, padding=0):
        x = pad(x, padding, fill)
        places = [seen for _, seen in taps(x.shape, [kernel_size] * 2, stride or kernel_size)]
        stack = np.stack([x[seen] for seen in places])
        return stack.max(0), (stack == stack.max(0), places, x.shape, padding)

    return forward


def shared_backward(g, cache):
    winners, places, shape, padding = cache
    dx, share = np.zeros(shape, g.dtype), g / winners.sum(0, dtype=g.dtype)
    for won, seen in zip(winners, places):
        dx[seen] += won * share
    return crop(dx, padding)


def pool_op(like, reduce, share, fill, sized_without_padding=False):
    """`share(window)` is the part of a window's gradient that each of its cells gets."""

    def forward(x, kernel_size=2, stride=None, padding=0):
        k, stride, xp = kernel_size, stride or kernel_size, pad(x, padding, fill)
        size = out_size(x.shape if sized_without_padding else xp.shape, k, k, stride)
        out = np.empty((*x.shape[:2], *size), dtype=x.dtype)
        for i, j in np.ndindex(size):
            out[:, :, i, j] = reduce(xp[field(i, j, k, k, stride)], axis=(2, 3))
        return out, (xp, k, stride, padding)

    def backward(dout, cache):
        xp, k, stride, padding = cache
        dxp = np.zeros_like(xp)
        for i, j in np.ndindex(dout.shape[2:]):
            where = field(i, j, k, k, stride)
            dxp[where] += share(xp[where]) * dout[:, :, i, j, None, None]
        return crop(dxp, padding)

    return op(forward, backward, like=like)


def is_max(window):
    return window == window.max(axis=(2, 3), keepdims=True)


def split_evenly(window):
    return is_max(window) / is_max(window).sum(axis=(2, 3), keepdims=True)


def uniform(window):
    return 1 / (window.shape[2] * window.shape[3])
