"""Small networks as one op: what the samples share."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from ..parts import seeded
from ..registry import op


def mlp_like(slope):
    """Linear, tanh, linear; `slope(z, a)` is given the activation's input and output."""

    def forward(x, w1, b1, w2, b2):
        z = np.dot(x, w1.T) + b1
        a = np.tanh(z)
        return np.dot(a, w2.T) + b2, (x, z, a, w1, w2)

    def backward(g, cache):
        x, z, a, w1, w2 = cache
        dz = np.dot(g, w2) * slope(z, a)
        return np.dot(dz, w1), np.dot(dz.T, x), dz.sum(0), np.dot(g.T, a), g.sum(0)

    module = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
    return op(forward, backward, like=module, shapes="(n,4)")


def windows(x):
    """The 3 x 3 patch around each pixel, with zeros beyond the edge."""
    return sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), axis=(2, 3))


def conv_net_like(flip):
    """Convolution, ReLU, a mean over the image, linear; `flip` readies the kernel for backward."""

    def forward(x, kernel, bias, weight, out_bias):
        z = np.einsum("nchwij,ocij->nohw", windows(x), kernel) + bias[:, None, None]
        pooled = np.maximum(z, 0).mean(axis=(2, 3))
        return pooled @ weight.T + out_bias, (x, z, pooled, kernel, weight)

    def backward(g, cache):
        x, z, pooled, kernel, weight = cache
        dz = (g @ weight)[:, :, None, None] * (z > 0) / (z.shape[2] * z.shape[3])
        dx = np.einsum("nohwij,ocij->nchw", windows(dz), flip(kernel))
        dkernel = np.einsum("nchwij,nohw->ocij", windows(x), dz)
        return dx, dkernel, dz.sum(axis=(0, 2, 3)), g.T @ pooled, g.sum(axis=0)

    def build():
        features = nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(3, 4))

    return op(forward, backward, like=seeded(build), shapes="(n,2,h,w)")
