"""Correct activations, written as lessons, library functions and kernels."""

import math

import numpy as np
import torch

from scratchnet_conformance import elementwise, layer
from tests.collection.registry import correct, op


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@correct
def fourth_sigmoid_one_number_at_a_time():
    """Sigmoid by a loop that picks the safe formula for each sign."""

    def sigmoid(x):
        rows, columns = x.shape
        y = np.zeros((rows, columns))
        for i in range(rows):
            for j in range(columns):
                if x[i, j] >= 0:
                    y[i, j] = 1 / (1 + math.exp(-x[i, j]))
                else:
                    y[i, j] = math.exp(x[i, j]) / (1 + math.exp(x[i, j]))
        return y

    return op(*elementwise(sigmoid, lambda y: y * (1 - y), of="output"), like="sigmoid")


@correct
def relu_object_with_slope_one_at_zero():
    """A ReLU object that stores its results and lets the gradient through at zero."""

    class Rectifier:
        def forward(self, inputs):
            self.negative = inputs < 0
            self.result = inputs.copy()
            self.result[self.negative] = 0

        def backward(self, upstream):
            self.gradient = upstream.copy()
            self.gradient[self.negative] = 0

    return op(*layer(Rectifier, output="result", input_grad="gradient"), like="relu")


@correct
def leaky_relu_with_the_middle_slope_at_zero():
    """Leaky ReLU of any rank that takes the mean of the two slopes at the kink."""

    def forward(x, negative_slope=0.01):
        slopes = np.select([x > 0, x < 0], [1.0, negative_slope], (1 + negative_slope) / 2)
        return slopes * x, slopes

    def backward(g, slopes):
        return slopes * g

    return op(forward, backward, like="leaky_relu", shapes="(...,f)")


@correct
def gelu_in_flat_blocks_of_single_precision():
    """Both forms of GELU over flat blocks of 256, with the gate recomputed going back."""
    erfc = np.vectorize(math.erfc, otypes=[np.float64])
    root = math.sqrt(2 / math.pi)

    def gate_and_slope(x, approximate):
        if approximate == "tanh":
            inner = 2 * root * x * (1 + 0.044715 * x * x)
            gate = logistic(inner)
            return gate, gate * logistic(-inner) * 2 * root * (1 + 3 * 0.044715 * x * x)
        gate = erfc(-x * math.sqrt(0.5)).astype(x.dtype) / 2
        return gate, np.exp(-x * x / 2) * (root / 2)

    def forward(x, approximate="none"):
        flat = x.ravel()
        y = np.empty(flat.size, x.dtype)
        for start in range(0, flat.size, 256):
            part = flat[start : start + 256]
            y[start : start + 256] = part * gate_and_slope(part, approximate)[0]
        return y.reshape(x.shape), (flat, approximate)

    def backward(g, cache):
        flat, approximate = cache
        dx = g.flatten()
        for start in range(0, flat.size, 256):
            part = flat[start : start + 256]
            gate, slope = gate_and_slope(part, approximate)
            dx[start : start + 256] *= gate + part * slope
        return dx.reshape(g.shape)

    return op(forward, backward, like="gelu", dtype="float32")


@correct
def swiglu_fused_over_a_packed_input():
    """SiLU of one half times the other half, in column tiles, saving only the input."""

    def tiles(half):
        for start in range(0, half, 64):
            stop = min(start + 64, half)
            yield slice(start, stop), slice(half + start, half + stop)

    def forward(x):
        rows, width = x.shape
        y = np.empty((rows, width // 2), x.dtype)
        for left, right in tiles(width // 2):
            y[:, left] = x[:, left] * logistic(x[:, left]) * x[:, right]
        return y, x

    def backward(g, x):
        dx = np.empty(x.shape, x.dtype)
        for left, right in tiles(g.shape[1]):
            a, b = x[:, left], x[:, right]
            gated = g[:, left] * logistic(a)
            dx[:, left] = gated * b * (1 + a * logistic(-a))
            dx[:, right] = gated * a
        return dx

    def reference(x):
        a, b = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(a) * b

    return op(forward, backward, like=reference, shapes="(n,2*f)->(n,f)")


@correct
def softplus_by_logaddexp_with_a_closure():
    """Softplus whose cache is its own backward, turning linear past 20 as torch does."""

    def forward(x, beta=1.0):
        scaled = beta * x
        linear = scaled > 20
        y = np.where(linear, x, np.logaddexp(0, scaled) / beta)
        return y, lambda g: np.where(linear, g, g * logistic(scaled))

    return op(forward, lambda g, pull: pull(g), like="softplus")


@correct
def elu_filled_in_where_not_positive():
    """ELU that starts from a copy and overwrites the entries that are not positive."""

    def forward(x, alpha=1.0):
        y = x.copy()
        low = x <= 0
        y[low] = alpha * np.expm1(x[low])
        return y, (x, alpha)

    def backward(g, cache):
        x, alpha = cache
        slope = np.ones(x.shape)
        low = x <= 0
        slope[low] = alpha * np.exp(x[low])
        return g * slope

    return op(forward, backward, like="elu")
