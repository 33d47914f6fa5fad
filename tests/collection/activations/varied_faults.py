"""Activation functions, each with one fault."""

import math

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import faulty, op


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


@faulty("factor", "misused-option")
def gelu_tanh_slope_forgets_the_power_rule():
    """The tanh form differentiates its cubic term without the factor of three."""
    root = math.sqrt(2 / math.pi)
    erfc = np.vectorize(math.erfc, otypes=[float])

    def forward(x, approximate="none"):
        if approximate == "tanh":
            inner = 2 * root * (x + 0.044715 * x**3)
            gate = sigmoid(inner)
            density = gate * sigmoid(-inner) * 2 * root * (1 + 0.044715 * x**2)
        else:
            gate = 0.5 * erfc(-x / math.sqrt(2))
            density = 0.5 * root * np.exp(-0.5 * x**2)
        return x * gate, gate + x * density

    return op(forward, lambda g, slope: g * slope, like="gelu")


@faulty("threshold", "misused-option", "ignored-option", "wrong-argument")
def softplus_cutoff_tests_the_unscaled_input():
    """The linear shortcut starts at x > 20 instead of beta * x > 20, too soon for a small beta."""

    def forward(x, beta=1.0):
        z = beta * x
        linear = x > 20
        return np.where(linear, x, np.logaddexp(0, z) / beta), (z, linear)

    def backward(g, cache):
        z, linear = cache
        return g * np.where(linear, 1.0, sigmoid(z))

    return op(forward, backward, like="softplus", options={"beta": 0.2})


@faulty("ignored-option", "misused-option")
def elu_slope_from_output_assumes_unit_alpha():
    """The slope on the negative side is output + 1 instead of output + alpha."""

    def forward(x, alpha=1.0):
        y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
        return y, (x > 0, y)

    def backward(g, cache):
        positive, y = cache
        return g * np.where(positive, 1.0, y + 1)

    return op(forward, backward, like="elu")


@faulty("block", "indexing")
def swiglu_up_pointer_misses_the_tile_offset():
    """In the backward, every tile of 128 columns reads the first tile of the up projection."""
    tile = 128

    def forward(x):
        gate, up = np.split(x, 2, axis=1)
        return gate * sigmoid(gate) * up, x

    def backward(g, x):
        half = x.shape[1] // 2
        dx = np.zeros(x.shape)
        for start in range(0, half, tile):
            lanes = np.arange(min(tile, half - start))
            cols = start + lanes
            gate, up = x[:, cols], x[:, half + lanes]
            s = sigmoid(gate)
            dx[:, cols] = g[:, cols] * up * s * (1 + gate * sigmoid(-gate))
            dx[:, half + cols] = g[:, cols] * gate * s
        return dx

    def swiglu(x):
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up

    return op(forward, backward, like=swiglu, shapes="(n,2*f)->(n,f)")


@faulty("memory-order", "indexing")
def silu_kernel_walks_raw_memory():
    """The flat kernel reads its input in storage order, which scrambles a transposed view."""

    def forward(x):
        flat = x.ravel(order="K")
        out = np.empty(flat.size)
        for start in range(0, flat.size, 1024):
            part = flat[start : start + 1024]
            out[start : start + 1024] = part * sigmoid(part)
        return out.reshape(x.shape), x

    def backward(g, x):
        return g * sigmoid(x) * (1 + x * sigmoid(-x))

    return op(forward, backward, like="silu")


@faulty("missing-term", "clipping", "wrong-function")
def hardswish_slope_keeps_rising_past_three():
    """The backward lacks the branch for x > 3 and goes on using the quadratic part's slope."""

    def forward(x):
        return x * np.clip(x + 3, 0, 6) / 6, x

    def backward(g, x):
        return g * np.where(x < -3, 0.0, x / 3 + 0.5)

    return op(forward, backward, like=F.hardswish, shapes="(n,f)->(n,f)")
