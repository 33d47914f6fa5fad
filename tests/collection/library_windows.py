"""Convolution and pooling as naive loops over output positions, in course-assignment style."""

import numpy as np

from .registry import convention, correct, faulty, op


def pad(x, p, value=0):
    return np.pad(x, ((0, 0), (0, 0), (p, p), (p, p)), constant_values=value)


def crop(x, p):
    return x[:, :, p : x.shape[2] - p, p : x.shape[3] - p]


def out_size(shape, HH, WW, stride):
    return 1 + (shape[2] - HH) // stride, 1 + (shape[3] - WW) // stride


def field(i, j, HH, WW, stride):
    return np.s_[:, :, i * stride : i * stride + HH, j * stride : j * stride + WW]


def conv_forward_naive(x, w, b, stride=1, padding=0):
    xp = pad(x, padding)
    size = out_size(xp.shape, *w.shape[2:], stride)
    out = np.empty((len(x), len(w), *size), dtype=x.dtype)
    for i, j in np.ndindex(size):
        out[:, :, i, j] = np.einsum("nchw,fchw->nf", xp[field(i, j, *w.shape[2:], stride)], w) + b
    return out, (xp, w, stride, padding)


def conv_backward_naive(dout, cache):
    xp, w, stride, padding = cache
    dxp, dw = np.zeros_like(xp), np.zeros_like(w)
    for i, j in np.ndindex(dout.shape[2:]):
        where = field(i, j, *w.shape[2:], stride)
        dw += np.einsum("nf,nchw->fchw", dout[:, :, i, j], xp[where])
        dxp[where] += np.einsum("nf,fchw->nchw", dout[:, :, i, j], w)
    return crop(dxp, padding), dw, dout.sum(axis=(0, 2, 3))


@correct
def conv_naive():
    """One contraction per output position."""
    return op(conv_forward_naive, conv_backward_naive, like="conv2d")


@faulty("ignored-option", "misused-option")
def conv_input_gradient_at_unit_stride():
    """The input gradient is scattered as if the stride were 1."""

    def backward(dout, cache):
        xp, w, _, padding = cache
        dx = conv_backward_naive(dout, (xp, w, 1, padding))[0]
        return dx, *conv_backward_naive(dout, cache)[1:]

    return op(conv_forward_naive, backward, like="conv2d")


@faulty("misused-option", "ignored-option", "other")
def conv_crop_starts_at_one():
    """The crop starts at 1 for any padding, which shifts the input gradient from padding 2 on."""

    def backward(dout, cache):
        xp, w, stride, p = cache
        dxp, dw, db = conv_backward_naive(dout, (xp, w, stride, 0))
        s, (H, W) = min(p, 1), crop(xp, p).shape[2:]
        return dxp[:, :, s : s + H, s : s + W], dw, db

    return op(conv_forward_naive, backward, like="conv2d")


@convention
def conv_channels_last():
    """Images are (n, h, w, c) and filters (h, w, in, out)."""

    def forward(x, w, b, stride=1, padding=0):
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
        out, cache = conv_forward_naive(x, w, b, stride, padding)
        return out.transpose(0, 2, 3, 1), cache

    def backward(dout, cache):
        dx, dw, db = conv_backward_naive(dout.transpose(0, 3, 1, 2), cache)
        return dx.transpose(0, 2, 3, 1), dw.transpose(2, 3, 1, 0), db

    return op(forward, backward, like="conv2d")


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


@correct
def max_pool_splits_ties():
    """Tied maxima share the gradient evenly."""
    return pool_op("max_pool2d", np.max, split_evenly, -np.inf)


@correct
def average_pool_naive():
    """Padding counts towards the mean, as in torch."""
    return pool_op("avg_pool2d", np.mean, uniform, 0)


@faulty("ties", "kink")
def max_pool_equality_mask():
    """Every tied maximum gets the whole gradient."""
    return pool_op("max_pool2d", np.max, is_max, -np.inf)


@faulty("shape", "ignored-option", "misused-option", "exception")
def average_pool_sized_before_padding():
    """The output's size is computed from the unpadded input."""
    return pool_op("avg_pool2d", np.mean, uniform, 0, sized_without_padding=True)


@faulty("misused-option", "clipping", "other")
def max_pool_pads_with_zeros():
    """Zero padding wins over a border window of negative values."""
    return pool_op("max_pool2d", np.max, split_evenly, 0)
