"""Convolution: sound samples that depart from torch's defaults."""

import numpy as np

from ..registry import convention, op
from .parts import (
    conv_backward,
    conv_backward_naive,
    conv_forward,
    conv_forward_naive,
    tap_backward,
    tap_forward,
)


@convention
def conv_channels_last():
    """Images are (n, h, w, c) and kernels (kh, kw, in, out)."""

    def forward(x, weight, bias, stride=1, padding=0):
        x, weight = x.transpose(0, 3, 1, 2), weight.transpose(3, 2, 0, 1)
        y, cache = conv_forward(x, weight, bias, stride, padding)
        return y.transpose(0, 2, 3, 1), cache

    def backward(g, cache):
        dx, dw, db = conv_backward(g.transpose(0, 3, 1, 2), cache)
        return dx.transpose(0, 2, 3, 1), dw.transpose(2, 3, 1, 0), db

    return op(forward, backward, like="conv2d")


@convention
def conv_on_channels_last_images():
    """Images are (n, h, w, c); the kernel keeps torch's layout."""

    def forward(x, weight, bias, stride=1, padding=0):
        y, cache = tap_forward(np.moveaxis(x, 3, 1), weight, bias, stride, padding)
        return np.moveaxis(y, 1, 3), cache

    def backward(g, cache):
        dx, dw, db = tap_backward(np.moveaxis(g, 3, 1), cache)
        return np.moveaxis(dx, 1, 3), dw, db

    return op(forward, backward, like="conv2d")


@convention
def naive_conv_channels_last():
    """Images are (n, h, w, c) and filters (h, w, in, out)."""

    def forward(x, w, b, stride=1, padding=0):
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
        out, cache = conv_forward_naive(x, w, b, stride, padding)
        return out.transpose(0, 2, 3, 1), cache

    def backward(dout, cache):
        dx, dw, db = conv_backward_naive(dout.transpose(0, 3, 1, 2), cache)
        return dx.transpose(0, 2, 3, 1), dw.transpose(2, 3, 1, 0), db

    return op(forward, backward, like="conv2d")
