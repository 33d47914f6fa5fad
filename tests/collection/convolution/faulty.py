"""Convolution: faulty samples."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..parts import crop, fold
from ..registry import faulty, op
from .parts import (
    conv_backward,
    conv_backward_naive,
    conv_forward,
    conv_forward_naive,
    grow,
    parameter_gradients,
    patch_gradients,
    tap_backward,
    tap_forward,
    transposed_convolution,
)


@faulty("ignored-option")
def conv_backward_forgets_stride():
    """The input gradient places its windows one pixel apart."""

    def backward(g, cache):
        x, weight, _, padding = cache
        dx = fold(patch_gradients(g, weight), x.shape)
        return crop(dx, padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@faulty("shape")
def conv_backward_forgets_remainder():
    """The input gradient lacks the rows and columns that no window reaches."""

    def forward(x, weight, bias, stride=1):
        return conv_forward(x, weight, bias, stride)

    def backward(g, cache):
        _, weight, stride, _ = cache
        dx = transposed_convolution(g, weight[:, :, ::-1, ::-1], stride)
        return dx, *parameter_gradients(g, cache)

    return op(forward, backward, like="conv2d")


@faulty("transpose", "other")
def conv_backward_kernel_not_flipped():
    """The full correlation uses the kernels as they are."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx = transposed_convolution(g, weight, stride)
        return crop(grow(dx, x.shape), padding), *parameter_gradients(g, cache)

    return op(conv_forward, backward, like="conv2d")


@faulty("ignored-option", "misused-option")
def conv_backward_crops_from_corner():
    """The padded gradient is cut to size from its corner, not from its centre."""

    def backward(g, cache):
        x, weight, stride, padding = cache
        dx, dw, db = conv_backward(g, (x, weight, stride, 0))
        return dx[:, :, : x.shape[2] - 2 * padding, : x.shape[3] - 2 * padding], dw, db

    return op(conv_forward, backward, like="conv2d")


@faulty("memory-order")
def conv_assumes_contiguous_input():
    """Windows get C-order strides over memory that may be laid out otherwise."""

    def forward(x, weight, bias):
        n, c, h, w = x.shape
        kh, kw = weight.shape[2:]
        strides = x.itemsize * np.array([c * h * w, h * w, w, 1, w, 1])
        view = as_strided(x.ravel(order="K"), (n, c, h - kh + 1, w - kw + 1, kh, kw), strides)
        return np.einsum("nchwij,ocij->nohw", view, weight) + bias[:, None, None], (x, weight, 1, 0)

    return op(forward, conv_backward, like="conv2d")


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
