"""Convolution: correct samples."""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from torch.nn import functional as F

from ..parts import crop, fold, pad, taps, windows
from ..registry import correct, op
from .parts import (
    conv_backward_naive,
    conv_forward,
    conv_forward_naive,
    grow,
    parameter_gradients,
    tap_backward,
    tap_forward,
    transposed_convolution,
)


@correct
def conv_all_options():
    """Stride, padding, dilation and groups, by einsum over windows."""

    def forward(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
        x = pad(x, padding)
        view = windows(x, weight.shape[2:], stride, dilation)
        view = view.reshape(len(x), groups, -1, *view.shape[2:])
        kernels = weight.reshape(groups, -1, *weight.shape[1:])
        y = np.einsum("ngchwij,gocij->ngohw", view, kernels)
        y = y.reshape(len(x), -1, *y.shape[3:]) + bias[:, None, None]
        return y, (view, kernels, x.shape, stride, padding, dilation)

    def backward(g, cache):
        view, kernels, shape, stride, padding, dilation = cache
        grouped = g.reshape(len(g), len(kernels), -1, *g.shape[2:])
        patches = np.einsum("ngohw,gocij->ngchwij", grouped, kernels)
        dx = fold(patches.reshape(*shape[:2], *patches.shape[3:]), shape, stride, dilation)
        dw = np.einsum("ngohw,ngchwij->gocij", grouped, view)
        return crop(dx, padding), np.concatenate(dw), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def conv_im2col_float32():
    """One matrix product over unrolled patches."""

    def forward(x, weight, bias, stride=1, padding=0):
        x = pad(x, padding)
        patches = windows(x, weight.shape[2:], stride).transpose(0, 2, 3, 1, 4, 5)
        columns = patches.reshape(-1, weight[0].size)
        y = columns @ weight.reshape(len(weight), -1).T + bias
        y = y.reshape(*patches.shape[:3], -1).transpose(0, 3, 1, 2)
        return y, (columns, weight, x.shape, stride, padding)

    def backward(g, cache):
        columns, weight, shape, stride, padding = cache
        rows = g.transpose(0, 2, 3, 1).reshape(len(columns), -1)
        patches = rows @ weight.reshape(len(weight), -1)
        patches = patches.reshape(len(g), *g.shape[2:], *weight.shape[1:])
        dx = fold(np.moveaxis(patches, 3, 1), shape, stride)
        return crop(dx, padding), (rows.T @ columns).reshape(weight.shape), rows.sum(0)

    return op(forward, backward, like="conv2d", dtype="float32")


@correct
def conv_backward_as_full_convolution():
    """The input gradient is a full correlation with the flipped kernels."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx = transposed_convolution(g, weight[:, :, ::-1, ::-1], stride)
        return crop(grow(dx, x.shape), padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@correct
def conv1d_by_correlate():
    """np.correlate and np.convolve on one pair of channels at a time."""

    def forward(x, weight):
        x = np.pad(x, [(0, 0), (0, 0), (1, 1)])
        y = [[sum(map(np.correlate, signal, kernel)) for kernel in weight] for signal in x]
        return np.array(y), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dw = np.zeros_like(x), np.zeros_like(weight)
        for n, o, c in np.ndindex(len(x), *weight.shape[:2]):
            dx[n, c] += np.convolve(g[n, o], weight[o, c])
            dw[o, c] += np.correlate(x[n, c], g[n, o])
        return dx[..., 1:-1], dw

    def like(x, weight):
        return F.conv1d(x, weight, padding=1)

    return op(forward, backward, like=like, shapes="(n,c,t),(o,c,3)->(n,o,t)")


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
def conv_naive():
    """One contraction per output position."""
    return op(conv_forward_naive, conv_backward_naive, like="conv2d")
