"""Faulty convolutions: a chunked causal kernel, library options and a lesson."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def _pad(x, padding):
    return np.pad(x, ((0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2))


def _taps(shape, kernel, stride=(1, 1), dilation=(1, 1)):
    """Each kernel position, with the slice of the padded input that it meets."""
    for tap in np.ndindex(*kernel):
        spans = zip(tap, shape[2:], kernel, stride, dilation)
        yield tap, (..., *(slice(t * d, n - (k - 1 - t) * d, s) for t, n, k, s, d in spans))


def _correlate(x, weight, stride=(1, 1), dilation=(1, 1)):
    taps = _taps(x.shape, weight.shape[2:], stride, dilation)
    return sum(np.einsum("nchw,oc->nohw", x[at], weight[:, :, i, j]) for (i, j), at in taps)


def _gradients(g, x, weight, stride=(1, 1), dilation=(1, 1)):
    dx, dw = np.zeros_like(x), np.zeros_like(weight)
    for (i, j), at in _taps(x.shape, weight.shape[2:], stride, dilation):
        dx[at] += np.einsum("nohw,oc->nchw", g, weight[:, :, i, j])
        dw[:, :, i, j] = np.einsum("nohw,nchw->oc", g, x[at])
    return dx, dw


@faulty("block", "missing-term")
def causal_convolution_backward_has_no_halo():
    """dx is formed in chunks of 128 steps, each blind to the upstream just past its end."""

    def reference(x, weight):
        padded = torch.nn.functional.pad(x, (3, 0))
        return torch.nn.functional.conv1d(padded, weight[:, None], groups=len(weight))

    def windows(x, padding):
        padded = np.pad(x, ((0, 0), (0, 0), padding))
        return np.lib.stride_tricks.sliding_window_view(padded, 4, axis=2)

    def forward(x, weight):
        return np.einsum("nctk,ck->nct", windows(x, (3, 0)), weight), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx = np.empty_like(x)
        for start in range(0, x.shape[2], 128):
            steps = slice(start, start + 128)
            ahead = windows(g[..., steps], (0, 3))
            dx[..., steps] = np.einsum("nctk,ck->nct", ahead, weight[:, ::-1])
        return dx, np.einsum("nctk,nct->ck", windows(x, (3, 0)), g)

    return op(forward, backward, like=reference, shapes="(n,c,t),(c,4)")


@faulty("swapped", "misused-option", "wrong-axis")
def convolution_crops_with_height_and_width_exchanged():
    """With a pair of paddings, dx is cropped from the padded gradient at the exchanged offsets."""

    def forward(x, weight, bias, stride=1, padding=0):
        stride, padding = _pair(stride), _pair(padding)
        padded = _pad(x, padding)
        out = _correlate(padded, weight, stride) + bias[:, None, None]
        return out, (padded, weight, stride, padding, x.shape[2:])

    def backward(g, cache):
        padded, weight, stride, padding, (height, width) = cache
        dx, dw = _gradients(g, padded, weight, stride)
        left, top = padding
        return dx[:, :, top : top + height, left : left + width], dw, g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("ignored-option", "misused-option")
def dilated_convolution_scatters_to_adjacent_pixels():
    """The input gradient puts each tap at its undilated offset."""

    def forward(x, weight, bias, dilation=1):
        dilation = _pair(dilation)
        out = _correlate(x, weight, dilation=dilation) + bias[:, None, None]
        return out, (x, weight, dilation)

    def backward(g, cache):
        x, weight, dilation = cache
        dx = np.zeros_like(x)
        for i, j in np.ndindex(*weight.shape[2:]):
            top, left = i, j
            patch = dx[:, :, top : top + g.shape[2], left : left + g.shape[3]]
            patch += np.einsum("nohw,oc->nchw", g, weight[:, :, i, j])
        return dx, _gradients(g, x, weight, dilation=dilation)[1], g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("misused-option", "memory-order", "wrong-argument")
def grouped_convolution_backward_interleaves_channels():
    """The forward's groups own consecutive output channels, the backward's every groups-th one."""

    def forward(x, weight, bias, groups=1):
        pairs = list(zip(np.split(x, groups, 1), np.split(weight, groups)))
        out = np.concatenate([_correlate(*pair) for pair in pairs], 1)
        return out + bias[:, None, None], pairs

    def backward(g, pairs):
        upstreams = [g[:, group :: len(pairs)] for group in range(len(pairs))]
        dx, dw = zip(*(_gradients(part, *pair) for part, pair in zip(upstreams, pairs)))
        return np.concatenate(dx, 1), np.concatenate(dw), g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@faulty("wrong-function", "memory-order", "wrong-argument", "transpose")
def full_correlation_uses_the_unflipped_kernel():
    """dx is the padded upstream correlated with the kernel, which was not turned by 180 degrees."""

    def forward(x, weight, bias):
        return _correlate(x, weight) + bias[:, None, None], (x, weight)

    def backward(g, cache):
        x, weight = cache
        padded = _pad(g, (weight.shape[2] - 1, weight.shape[3] - 1))
        dx = _correlate(padded, weight.swapaxes(0, 1))
        return dx, _gradients(g, x, weight)[1], g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")
