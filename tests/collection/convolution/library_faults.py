"""Convolutions with one bug each, in tiles, options and the scatter of the backward."""

import numpy as np

from tests.collection.registry import faulty, op


def pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def taps(shape, kernel, stride):
    """Each kernel position, with the part of the padded image that it reads."""
    (h, w), (p, q), (down, across) = shape[2:], kernel[2:], stride
    for i, j in np.ndindex(p, q):
        yield i, j, np.s_[:, :, i : h - p + i + 1 : down, j : w - q + j + 1 : across]


def convolve(x, weight, bias, stride=1, padding=0):
    stride, (top, left) = pair(stride), pair(padding)
    padded = np.pad(x, [(0, 0), (0, 0), (top, top), (left, left)])
    out = sum(
        np.einsum("nchw,oc->nohw", padded[part], weight[:, :, i, j])
        for i, j, part in taps(padded.shape, weight.shape, stride)
    )
    return out + bias[:, None, None], (padded, weight, stride, (top, left))


def padded_gradient(g, padded, weight, stride):
    dx = np.zeros_like(padded)
    for i, j, part in taps(padded.shape, weight.shape, stride):
        dx[part] += np.einsum("nohw,oc->nchw", g, weight[:, :, i, j])
    return dx


def parameter_gradients(g, padded, weight, stride):
    d_weight = np.zeros_like(weight)
    for i, j, part in taps(padded.shape, weight.shape, stride):
        d_weight[:, :, i, j] = np.einsum("nohw,nchw->oc", g, padded[part])
    return d_weight, g.sum((0, 2, 3))


@faulty("block", "missing-term", "ignored-option", "mask")
def tiled_convolution_sizes_its_halo_without_the_dilation():
    """Each tile of 64 outputs loads q - 1 more inputs, too few when the kernel is dilated."""

    def forward(x, weight, bias, dilation=1):
        gap, q = int(np.ravel(dilation)[0]), weight.shape[2]
        reach = gap * (q - 1)
        out = np.zeros((len(x), len(weight), x.shape[2] - reach)) + bias[:, None]
        for start in range(0, out.shape[2], 64):
            loaded = x[:, :, start : start + 64 + q - 1]
            shared = np.zeros((*x.shape[:2], 64 + reach))
            shared[:, :, : loaded.shape[2]] = loaded
            tile = out[:, :, start : start + 64]
            for j in range(q):
                tile += weight[:, :, j] @ shared[:, :, j * gap : j * gap + tile.shape[2]]
        return out, (x, weight, gap)

    def backward(g, cache):
        x, weight, gap = cache
        dx, d_weight = np.zeros_like(x), np.zeros_like(weight)
        for j in range(weight.shape[2]):
            part = np.s_[:, :, j * gap : j * gap + g.shape[2]]
            dx[part] += weight[:, :, j].T @ g
            d_weight[:, :, j] = np.einsum("now,ncw->oc", g, x[part])
        return dx, d_weight, g.sum((0, 2))

    return op(forward, backward, like="conv1d")


@faulty("swapped", "misused-option", "wrong-axis", "wrong-argument", "shape")
def convolution_crops_its_gradient_with_the_paddings_exchanged():
    """Takes padding as (height, width), but crops the input's gradient at (width, height)."""

    def backward(g, cache):
        padded, weight, stride, (top, left) = cache
        h, w = padded.shape[2] - 2 * top, padded.shape[3] - 2 * left
        dx = padded_gradient(g, padded, weight, stride)[:, :, left : left + h, top : top + w]
        return dx, *parameter_gradients(g, padded, weight, stride)

    return op(convolve, backward, like="conv2d")


@faulty("missing-term", "repeated-indices", "accumulation")
def column_to_image_assigns_where_windows_overlap():
    """The backward writes each tap into the image with = instead of +=, keeping only the last."""

    def backward(g, cache):
        padded, weight, stride, (top, left) = cache
        dx = np.zeros_like(padded)
        for i, j, part in taps(padded.shape, weight.shape, stride):
            dx[part] = np.einsum("nohw,oc->nchw", g, weight[:, :, i, j])
        dx = dx[:, :, top : dx.shape[2] - top, left : dx.shape[3] - left]
        return dx, *parameter_gradients(g, padded, weight, stride)

    return op(convolve, backward, like="conv2d")


@faulty("transpose", "swapped", "memory-order", "missing-term", "wrong-function")
def full_correlation_backward_does_not_flip_the_kernel():
    """The input's gradient correlates the padded upstream with the kernel, not with its flip."""

    def forward(x, weight, bias):
        return convolve(x, weight, bias)

    def backward(g, cache):
        x, weight, stride, _ = cache
        _, channels, p, q = weight.shape
        kernel = weight.swapaxes(0, 1)
        dx, _ = convolve(g, kernel, np.zeros(channels), padding=(p - 1, q - 1))
        return dx, *parameter_gradients(g, x, weight, stride)

    return op(forward, backward, like="conv2d")
