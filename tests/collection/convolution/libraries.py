"""Correct convolutions, as kernels, as library ops and as exercises."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def pair(value):
    return np.broadcast_to(value, 2).tolist()


@correct
def conv_as_an_implicit_matrix_product():
    """A float32 convolution that gathers tiles of patches by address, with masked borders."""

    def patches(x, kernel, size, stride, padding, dilation):
        p, q = np.divmod(np.arange(kernel[0] * kernel[1]), kernel[1])
        for start in range(0, size[0] * size[1], 64):
            i, j = np.divmod(np.arange(start, min(start + 64, size[0] * size[1])), size[1])
            r = i[:, None] * stride[0] - padding[0] + p * dilation[0]
            c = j[:, None] * stride[1] - padding[1] + q * dilation[1]
            inside = (r >= 0) & (r < x.shape[2]) & (c >= 0) & (c < x.shape[3])
            r, c = r * inside, c * inside
            yield i, j, r, c, inside, np.where(inside, x[:, :, r, c], 0)

    def forward(x, weight, bias, stride=1, padding=0, dilation=1):
        n, _, h, w = x.shape
        kernel, steps = weight.shape[2:], (pair(stride), pair(padding), pair(dilation))
        size = [
            (m + 2 * p - d * (k - 1) - 1) // s + 1 for m, k, s, p, d in zip((h, w), kernel, *steps)
        ]
        filters = weight.reshape(*weight.shape[:2], -1)
        y = np.empty((n, len(weight), *size), x.dtype)
        for i, j, *_, tile in patches(x, kernel, size, *steps):
            y[:, :, i, j] = np.einsum("nctk,ock->not", tile, filters) + bias[:, None]
        return y, (x, filters, kernel, steps)

    def backward(g, cache):
        x, filters, kernel, steps = cache
        dx, dw = np.zeros(x.shape, x.dtype), np.zeros(filters.shape, x.dtype)
        for i, j, r, c, inside, tile in patches(x, kernel, g.shape[2:], *steps):
            dw += np.einsum("not,nctk->ock", g[:, :, i, j], tile)
            spread = np.einsum("not,ock->nctk", g[:, :, i, j], filters)
            np.add.at(dx, (..., r[inside], c[inside]), spread[:, :, inside])
        return dx, dw.reshape(*dw.shape[:2], *kernel), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d", dtype="float32")


@correct
def causal_depthwise_conv_with_a_halo():
    """A causal depthwise convolution in chunks, each of which carries three samples forward."""

    def reference(x, weight):
        padded = torch.nn.functional.pad(x, (3, 0))
        return torch.nn.functional.conv1d(padded, weight[:, None], groups=x.shape[1])

    def chunks(x):
        n, channels, length = x.shape
        window = np.zeros((n, channels, 3), x.dtype)
        for start in range(0, length, 32):
            window = np.concatenate([window[..., -3:], x[..., start : start + 32]], axis=-1)
            yield start, [window[..., k : window.shape[-1] - 3 + k] for k in range(4)]

    def convolve(x, weight):
        parts = [sum(weight[:, k, None] * taps[k] for k in range(4)) for _, taps in chunks(x)]
        return np.concatenate(parts, axis=-1)

    def forward(x, weight):
        return convolve(x, weight), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dw = sum(np.einsum("nct,knct->ck", g[..., s : s + 32], taps) for s, taps in chunks(x))
        return convolve(g[..., ::-1], weight)[..., ::-1], dw

    return op(forward, backward, like=reference, shapes="(n,c,w),(c,4)->(n,c,w)")


@correct
def grouped_conv_from_strided_taps():
    """A grouped convolution, batched or not, with pairs for options and named paddings."""

    def forward(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
        stride, dilation = pair(stride), pair(dilation)
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:])]
        if padding == "same":
            borders = [(r // 2, r - r // 2) for r in reach]
        else:
            borders = [(p, p) for p in pair(0 if padding == "valid" else padding)]
        split = x.reshape(-1, groups, weight.shape[1], *x.shape[-2:])
        padded = np.pad(split, [(0, 0)] * 3 + borders)
        filters = weight.reshape(groups, -1, *weight.shape[1:])
        taps = {}
        for tap in np.ndindex(weight.shape[2:]):
            axes = zip(tap, dilation, padded.shape[-2:], reach, stride)
            taps[(..., *tap)] = (..., *(slice(k * d, k * d + m - r, s) for k, d, m, r, s in axes))
        y = sum(np.einsum("ngihw,goi->ngohw", padded[at], filters[k]) for k, at in taps.items())

        def pull(g):
            g, dx, dw = g.reshape(y.shape), np.zeros_like(padded), np.zeros_like(filters)
            for k, at in taps.items():
                dx[at] += np.einsum("ngohw,goi->ngihw", g, filters[k])
                dw[k] = np.einsum("ngohw,ngihw->goi", g, padded[at])
            inner = (..., *(slice(b[0], b[0] + m) for b, m in zip(borders, x.shape[-2:])))
            return dx[inner].reshape(x.shape), dw.reshape(weight.shape), g.sum((0, 3, 4)).ravel()

        return y.reshape(*x.shape[:-3], -1, *y.shape[-2:]) + bias[:, None, None], pull

    return op(forward, lambda g, pull: pull(g), like="conv2d")


@correct
def transposed_conv_module_by_overlap_add():
    """A transposed convolution of stride two that adds each tap into a strided view."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(8)
        module = torch.nn.ConvTranspose1d(2, 3, 3, stride=2)

    def forward(x, weight, bias):
        span = 2 * x.shape[-1] - 1
        y = np.zeros((*x.shape[:-2], 3, span + 2), x.dtype)
        for k in range(3):
            y[..., k : k + span : 2] += weight[:, :, k].T @ x
        return y + bias[:, None], (x, weight, span)

    def backward(g, cache):
        x, weight, span = cache
        taps = np.stack([g[..., k : k + span : 2] for k in range(3)], axis=-1)
        rest = (*range(x.ndim - 2), x.ndim - 1)
        dx = np.einsum("...owk,iok->...iw", taps, weight)
        return dx, np.tensordot(x, taps, (rest, rest)), g.sum(rest)

    return op(forward, backward, like=module, shapes="(n,2,w)")


@correct
def conv_sliding_one_window_at_a_time():
    """A convolution with whole-number stride and pad, looping over filters and positions."""

    def forward(x, w, b, stride=1, pad=0):
        n, channels, height, width = x.shape
        padded = np.zeros((n, channels, height + 2 * pad, width + 2 * pad))
        padded[:, :, pad : pad + height, pad : pad + width] = x
        p, q = w.shape[2], w.shape[3]
        rows, columns = (height + 2 * pad - p) // stride + 1, (width + 2 * pad - q) // stride + 1
        out = np.zeros((n, len(w), rows, columns))
        for f in range(len(w)):
            for i in range(rows):
                for j in range(columns):
                    window = padded[:, :, i * stride : i * stride + p, j * stride : j * stride + q]
                    out[:, f, i, j] = np.sum(window * w[f], axis=(1, 2, 3)) + b[f]
        return out, (padded, w, stride, pad)

    def backward(g, cache):
        padded, w, stride, pad = cache
        dx, dw = np.zeros(padded.shape), np.zeros(w.shape)
        for f in range(g.shape[1]):
            for i in range(g.shape[2]):
                for j in range(g.shape[-1]):
                    rows = slice(i * stride, i * stride + w.shape[2])
                    columns = slice(j * stride, j * stride + w.shape[3])
                    here = g[:, f, i, j].reshape(len(g), 1, 1, 1)
                    dx[:, :, rows, columns] += here * w[f]
                    dw[f] += np.sum(here * padded[:, :, rows, columns], axis=0)
        if pad > 0:
            dx = dx[:, :, pad:-pad, pad:-pad]
        return dx, dw, g.sum(axis=(0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def conv_of_signals_by_correlate_and_convolve():
    """A one-dimensional convolution without options, one pair of channels at a time."""

    def forward(x, w, b):
        out = np.zeros((len(x), len(w), x.shape[-1] - w.shape[2] + 1))
        for n in range(len(x)):
            for f in range(len(w)):
                for c in range(x.shape[1]):
                    out[n, f] += np.correlate(x[n, c], w[f, c], "valid")
                out[n, f] += b[f]
        return out, (x, w)

    def backward(g, cache):
        x, w = cache
        dx, dw = np.zeros(x.shape), np.zeros(w.shape)
        for n in range(len(x)):
            for f in range(len(w)):
                for c in range(x.shape[1]):
                    dx[n, c] += np.convolve(g[n, f], w[f, c], "full")
                    dw[f, c] += np.correlate(x[n, c], g[n, f], "valid")
        return dx, dw, g.sum(axis=-1).sum(axis=0)

    return op(forward, backward, like="conv1d")
