"""Convolution and pooling by strides, spectra, taps and matrices, right and wrong."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .registry import correct, faulty, op


def pad(x, n, value=0):
    return np.pad(x, [(0, 0), (0, 0), (n, n), (n, n)], constant_values=value)


def crop(x, n):
    return x[..., n : x.shape[-2] - n, n : x.shape[-1] - n]


def taps(image, kernel, stride, dilation=1):
    """Each kernel position, with the slice of the image that it meets."""
    rows, cols = ((n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(image[2:], kernel))
    for i, j in np.ndindex(*kernel):
        down = slice(i * dilation, i * dilation + (rows - 1) * stride + 1, stride)
        across = slice(j * dilation, j * dilation + (cols - 1) * stride + 1, stride)
        yield (..., i, j), (..., down, across)


def tap_forward(x, weight, bias, stride=1, padding=0):
    x = pad(x, padding)
    places = list(taps(x.shape, weight.shape[2:], stride))
    y = bias[:, None, None]
    for tap, seen in places:
        y = y + np.einsum("nchw,oc->nohw", x[seen], weight[tap])
    return y, (x, weight, places, padding)


def tap_backward(g, cache):
    x, weight, places, padding = cache
    dx, dw = np.zeros_like(x), np.zeros_like(weight)
    for tap, seen in places:
        dx[seen] += np.einsum("nohw,oc->nchw", g, weight[tap])
        dw[tap] = np.einsum("nohw,nchw->oc", g, x[seen])
    return crop(dx, padding), dw, g.sum(3).sum(0).sum(1)


def spectral_forward(x, weight, bias, stride=1, padding=0):
    wide = pad(x, padding).astype(np.float64)
    size, (kh, kw) = wide.shape[2:], weight.shape[2:]
    fx, fw = np.fft.rfft2(wide), np.fft.rfft2(weight.astype(np.float64), size)
    valid = np.s_[..., : size[0] - kh + 1 : stride, : size[1] - kw + 1 : stride]
    y = np.fft.irfft2(np.einsum("nchw,ochw->nohw", fx, fw.conj()), size)[valid]
    return (y + bias[:, None, None]).astype(x.dtype), (fx, fw, size, valid, kh, kw, padding)


def spectral_backward(g, cache):
    fx, fw, size, valid, kh, kw, padding = cache
    full = np.zeros(g.shape[:2] + size)
    full[valid] = g
    fg = np.fft.rfft2(full)
    dx = crop(np.fft.irfft2(np.einsum("nohw,ochw->nchw", fg, fw), size), padding)
    dw = np.fft.irfft2(np.einsum("nchw,nohw->ochw", fx, fg.conj()), size)[..., :kh, :kw]
    return tuple(d.astype(g.dtype) for d in (dx, dw, full.sum((0, 2, 3))))


def max_pool(fill=-np.inf):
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


@correct
def conv_by_fft():
    """Correlation as a product of spectra, in float64."""
    return op(spectral_forward, spectral_backward, like="conv2d")


@correct
def conv_by_wide_fft():
    """float32 arrays, transformed in float64 and cast back."""
    return op(spectral_forward, spectral_backward, like="conv2d", dtype="float32")


@correct
def conv_as_pointwise_layers():
    """One 1 x 1 layer per kernel position, added onto the bias in float32."""
    return op(tap_forward, tap_backward, like="conv2d", dtype="float32")


@correct
def conv_on_a_strided_view():
    """Groups and dilation are axes and strides of one as_strided view."""

    def forward(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
        x = np.ascontiguousarray(pad(x, padding))
        _, c, kh, kw = weight.shape
        places = list(taps(x.shape, (kh, kw), stride, dilation))
        size = x[places[0][1]].shape[2:]
        sn, sc, sh, sw = x.strides
        steps = sn, sc * c, sc, sh * stride, sw * stride, sh * dilation, sw * dilation
        view = as_strided(x, (len(x), groups, c, *size, kh, kw), steps, writeable=False)
        w = weight.reshape(groups, -1, c, kh, kw)
        y = np.einsum("ngchwij,gocij->ngohw", view, w).reshape(len(x), -1, *size)
        return y + bias[:, None, None], (view, w, places, x.shape, padding)

    def backward(g, cache):
        view, w, places, shape, padding = cache
        split = g.reshape(len(g), len(w), -1, *g.shape[2:])
        dx = np.zeros(shape, g.dtype)
        for tap, seen in places:
            dx[seen] += np.einsum("ngohw,goc->ngchw", split, w[tap]).reshape(dx[seen].shape)
        dw = np.einsum("ngohw,ngchwij->gocij", split, view).reshape(-1, *w.shape[2:])
        return crop(dx, padding), dw, g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def max_pool_shares_among_ties():
    """Tied maxima split the gradient evenly, which is a valid subgradient."""
    return op(max_pool(), shared_backward, like="max_pool2d")


@correct
def average_pool_as_two_matrices():
    """A banded matrix averages the rows and another the columns."""

    def band(n, kernel, stride, padding):
        offset = np.arange(n) - np.arange(-padding, n + padding - kernel + 1, stride)[:, None]
        return ((offset >= 0) & (offset < kernel)) / kernel

    def forward(x, kernel_size=2, stride=None, padding=0):
        left, right = (band(n, kernel_size, stride or kernel_size, padding) for n in x.shape[2:])
        return left @ x @ right.T, (left, right)

    return op(forward, lambda g, cache: cache[0].T @ g @ cache[1], like="avg_pool2d")


@faulty("wrong-function", "memory-order", "other", "transpose")
def conv_input_gradient_flips_the_kernel():
    """The kernel is rotated as for a full convolution, though the gradient is scattered."""

    def backward(g, cache):
        x, weight, places, padding = cache
        return tap_backward(g, (x, weight[..., ::-1, ::-1], places, padding))

    return op(tap_forward, backward, like="conv2d")


@faulty("ignored-option", "misused-option", "other")
def conv_crops_from_the_corner():
    """The padded input gradient is cut to size from its corner, not its middle."""

    def backward(g, cache):
        x, weight, places, padding = cache
        dx, dw, db = tap_backward(g, (x, weight, places, 0))
        return dx[..., : x.shape[2] - 2 * padding, : x.shape[3] - 2 * padding], dw, db

    return op(tap_forward, backward, like="conv2d")


@faulty("misused-option", "clipping", "other")
def max_pool_pads_with_zeros():
    """Padding is zero, so it beats a border window of negative values."""
    return op(max_pool(fill=0), shared_backward, like="max_pool2d")


@faulty("repeated-indices", "missing-term")
def max_pool_overwrites_overlaps():
    """A value that wins two overlapping windows keeps only one gradient."""

    def backward(g, cache):
        winners, places, shape, padding = cache
        dx, first = np.zeros(shape, g.dtype), winners.argmax(0)
        for k, seen in enumerate(places):
            dx[seen] = np.where(first == k, g, dx[seen])
        return crop(dx, padding)

    return op(max_pool(), backward, like="max_pool2d")
