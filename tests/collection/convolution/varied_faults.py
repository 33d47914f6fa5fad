"""Convolutions, each with one fault."""

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import faulty, op


def pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def taps(kernel, out, stride=(1, 1), dilation=(1, 1)):
    """Each kernel position, with the index of the input cells that it meets."""
    for i, j in np.ndindex(*kernel):
        top, left = i * dilation[0], j * dilation[1]
        rows = slice(top, top + (out[0] - 1) * stride[0] + 1, stride[0])
        cols = slice(left, left + (out[1] - 1) * stride[1] + 1, stride[1])
        yield i, j, (..., rows, cols)


def correlate(x, w, stride=(1, 1), dilation=(1, 1)):
    sizes = zip(x.shape[2:], w.shape[2:], stride, dilation, strict=True)
    out = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in sizes]
    y = np.zeros((len(x), len(w), *out))
    for i, j, cells in taps(w.shape[2:], out, stride, dilation):
        y += np.einsum("nchw,oc->nohw", x[cells], w[:, :, i, j])
    return y


def weight_gradient(g, x, w, stride=(1, 1), dilation=(1, 1)):
    dw = np.zeros(w.shape)
    for i, j, cells in taps(w.shape[2:], g.shape[2:], stride, dilation):
        dw[:, :, i, j] = np.einsum("nohw,nchw->oc", g, x[cells])
    return dw


def input_gradient(g, x, w, stride=(1, 1), dilation=(1, 1)):
    dx = np.zeros(x.shape)
    for i, j, cells in taps(w.shape[2:], g.shape[2:], stride, dilation):
        dx[cells] += np.einsum("nohw,oc->nchw", g, w[:, :, i, j])
    return dx


@faulty("ignored-option", "indexing")
def input_gradient_is_scattered_without_dilation():
    """The dilation is not passed on when the gradient is scattered back to the image."""

    def forward(x, w, b, stride=1, dilation=1):
        stride, dilation = pair(stride), pair(dilation)
        return correlate(x, w, stride, dilation) + b[:, None, None], (x, w, stride, dilation)

    def backward(g, cache):
        x, w, stride, dilation = cache
        dx = input_gradient(g, x, w, stride)
        return dx, weight_gradient(g, x, w, stride, dilation), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("misused-option", "indexing", "swapped", "wrong-axis")
def crop_swaps_the_two_paddings():
    """The padded gradient is cropped with the height and width paddings exchanged."""

    def forward(x, w, b, padding=0):
        ph, pw = pair(padding)
        padded = np.pad(x, ((0, 0), (0, 0), (ph, ph), (pw, pw)))
        return correlate(padded, w) + b[:, None, None], (padded, w, (ph, pw), x.shape[2:])

    def backward(g, cache):
        padded, w, padding, (height, width) = cache
        left, top = padding
        dx = input_gradient(g, padded, w)[..., top : top + height, left : left + width]
        return dx, weight_gradient(g, padded, w), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("indexing", "misused-option", "wrong-argument")
def every_group_takes_its_weight_gradient_from_the_first():
    """The weight gradient of each group is computed from the first group's input channels."""

    def forward(x, w, b, groups=1):
        xs, ws = np.split(x[:, :, None], groups, 1), np.split(w[:, :, None], groups)
        y = np.concatenate([correlate(xs[i], ws[i]) for i in range(groups)], 1)
        return y[:, :, 0] + b[:, None], (xs, ws)

    def backward(g, cache):
        xs, ws = cache
        dx, dw = [], []
        for i, part in enumerate(np.split(g[:, :, None], len(xs), 1)):
            dx.append(input_gradient(part, xs[i], ws[i]))
            dw.append(weight_gradient(part, xs[0], ws[i]))
        return np.concatenate(dx, 1)[:, :, 0], np.concatenate(dw)[:, :, 0], g.sum((0, 2))

    return op(forward, backward, like="conv1d")


@faulty("block", "missing-term", "indexing")
def causal_depthwise_chunks_lose_their_halo():
    """Each chunk of 256 steps is padded with zeros instead of the steps that came before it."""

    def forward(x, w):
        padded = np.pad(x, ((0, 0), (0, 0), (3, 0)))
        y = np.zeros(x.shape)
        for start in range(0, x.shape[2], 256):
            size = min(256, x.shape[2] - start)
            shared = np.zeros((*x.shape[:2], size + 3))
            shared[..., 3:] = x[..., start : start + size]
            for k in range(4):
                y[..., start : start + size] += shared[..., k : k + size] * w[:, k, None]
        return y, (padded, w)

    def backward(g, cache):
        padded, w = cache
        dx, dw, size = np.zeros(padded.shape), np.zeros(w.shape), g.shape[2]
        for k in range(4):
            dx[..., k : k + size] += g * w[:, k, None]
            dw[:, k] = (g * padded[..., k : k + size]).sum((0, 2))
        return dx[..., 3:], dw

    def causal(x, w):
        return F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w))

    return op(forward, backward, like=causal, shapes="(n,c,t),(c,4)->(n,c,t)")


@faulty("repeated-indices", "missing-term", "indexing")
def transposed_convolution_overwrites_overlaps():
    """Where neighbouring stamps of the kernel overlap, the later one replaces the earlier."""

    def forward(x, w):
        y = np.zeros((len(x), w.shape[1], 2 * x.shape[2] + 1))
        for k in range(3):
            y[..., k : k + 2 * x.shape[2] : 2] = np.einsum("nct,co->not", x, w[..., k])
        return y, (x, w)

    def backward(g, cache):
        x, w = cache
        parts = np.stack([g[..., k : k + 2 * x.shape[2] : 2] for k in range(3)], -1)
        return np.einsum("notk,cok->nct", parts, w), np.einsum("notk,nct->cok", parts, x)

    def upsample(x, w):
        return F.conv_transpose1d(x, w, stride=2)

    return op(forward, backward, like=upsample, shapes="(n,c,t),(c,o,3)")


@faulty("indexing", "transpose", "wrong-axis")
def full_convolution_flips_only_the_rows():
    """The kernel is turned upside down for the input gradient, but not left to right."""

    def forward(x, w, b):
        return correlate(x, w) + b[:, None, None], (x, w)

    def backward(g, cache):
        x, w = cache
        p, q = w.shape[2] - 1, w.shape[3] - 1
        padded = np.pad(g, ((0, 0), (0, 0), (p, p), (q, q)))
        turned = np.flip(w, 2).swapaxes(0, 1)
        return correlate(padded, turned), weight_gradient(g, x, w), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")
