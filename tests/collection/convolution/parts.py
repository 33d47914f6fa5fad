"""Convolution: what the samples share."""

import numpy as np

from ..parts import crop, field, fold, out_size, pad, taps, windows


def conv_forward(x, weight, bias, stride=1, padding=0):
    x = pad(x, padding)
    y = np.einsum("nchwij,ocij->nohw", windows(x, weight.shape[2:], stride), weight)
    return y + bias[:, None, None], (x, weight, stride, padding)


def patch_gradients(g, weight):
    return np.einsum("nohw,ocij->nchwij", g, weight)


def parameter_gradients(g, cache):
    x, weight, stride, _ = cache
    return np.einsum("nohw,nchwij->ocij", g, windows(x, weight.shape[2:], stride)), g.sum((0, 2, 3))


def conv_backward(g, cache):
    x, weight, stride, padding = cache
    dx = fold(patch_gradients(g, weight), x.shape, stride)
    return crop(dx, padding), *parameter_gradients(g, cache)


def transposed_convolution(g, kernels, stride):
    """Spread g out by the stride and correlate it fully with the kernels."""
    n, o, h, w = g.shape
    kh, kw = kernels.shape[2:]
    spread = np.zeros((n, o, (h - 1) * stride + 1, (w - 1) * stride + 1), g.dtype)
    spread[:, :, ::stride, ::stride] = g
    spread = np.pad(spread, [(0, 0), (0, 0), (kh - 1, kh - 1), (kw - 1, kw - 1)])
    return np.einsum("nohwij,ocij->nchw", windows(spread, (kh, kw)), kernels)


def grow(dx, shape):
    return np.pad(dx, [(0, want - have) for want, have in zip(shape, dx.shape)])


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
