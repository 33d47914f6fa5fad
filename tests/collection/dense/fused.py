"""Correct dense layers, as tiled kernels, library functions and plain lessons."""

import numpy as np
import torch

from scratchnet_conformance import layer
from tests.collection.registry import correct, op


def _tiled_product(a, b, tile=32):
    """A product of two matrices padded with zeros to whole tiles."""
    rows, columns = len(a), b.shape[1]
    a, b = (np.pad(m, [(0, -n % tile) for n in m.shape]) for m in (a, b))
    out = np.zeros((len(a), b.shape[1]), a.dtype)
    for i in range(0, len(a), tile):
        for j in range(0, b.shape[1], tile):
            accumulator = out[i : i + tile, j : j + tile]
            for k in range(0, len(b), tile):
                accumulator += a[i : i + tile, k : k + tile] @ b[k : k + tile, j : j + tile]
    return out[:rows, :columns]


@correct
def linear_with_interleaved_split_sums():
    """Four workers take every fourth term of each inner sum, in single precision."""

    def product(a, b):
        parts = [a[:, worker::4] @ b[worker::4] for worker in range(4)]
        return (parts[0] + parts[2]) + (parts[1] + parts[3])

    def forward(x, weight, bias):
        out = product(x.reshape(-1, x.shape[-1]), weight.T) + bias
        return out.reshape(*x.shape[:-1], len(weight)), (x, weight)

    def backward(g, cache):
        x, weight = cache
        g, rows = g.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        with_ones = np.concatenate([rows, np.ones((len(rows), 1), x.dtype)], axis=1)
        both = product(g.T, with_ones)
        return product(g, weight).reshape(x.shape), both[:, :-1], both[:, -1]

    return op(forward, backward, like="linear", dtype="float32")


@correct
def tiled_linear_with_tanh_and_residual_epilogue():
    """A product in padded tiles, then a fused bias, tanh and residual; the backward recomputes."""

    def reference(x, weight, bias, residual):
        return torch.tanh(torch.nn.functional.linear(x, weight, bias)) + residual

    def forward(x, weight, bias, residual):
        return np.tanh(_tiled_product(x, weight.T) + bias) + residual, (x, weight, bias)

    def backward(g, cache):
        x, weight, bias = cache
        y = np.tanh(_tiled_product(x, weight.T) + bias)
        dz = g * (1 - y) * (1 + y)
        return _tiled_product(dz, weight), _tiled_product(dz.T, x), dz.sum(0), g.copy()

    return op(forward, backward, like=reference, shapes="(n,i),(o,i),(o),(n,o)->(n,o)")


@correct
def linear_over_any_leading_axes():
    """A linear function by tensordot, with an optional bias and any number of leading axes."""

    def forward(x, weight, bias=None):
        out = np.tensordot(x, weight, axes=(-1, 1))
        return (out if bias is None else out + bias), (x, weight, bias is not None)

    def backward(g, cache):
        x, weight, has_bias = cache
        leading = tuple(range(x.ndim - 1))
        grads = np.tensordot(g, weight, axes=1), np.tensordot(g, x, axes=(leading, leading))
        return (*grads, g.sum(leading)) if has_bias else grads

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)->(...,o)")


@correct
def dense_object_with_inputs_down_the_rows():
    """A layer object whose weights are inputs by outputs and whose bias is one row."""

    class Dense:
        def __init__(self, weights, biases):
            self.weights, self.biases = weights, biases

        def forward(self, inputs):
            self.inputs = inputs
            return np.dot(inputs, self.weights) + self.biases

        def backward(self, errors):
            self.weight_errors = np.dot(self.inputs.T, errors)
            self.bias_errors = np.sum(errors, axis=0, keepdims=True)
            return np.dot(errors, self.weights.T)

    pair = layer(Dense, params=["weights", "biases"], grads=["weight_errors", "bias_errors"])
    return op(*pair, like="linear", accept=["weights_in_out", "bias_row"])


@correct
def matrix_product_by_three_loops():
    """The schoolbook matrix product, adding one term at a time from the left."""

    def multiply(a, b):
        rows, inner = a.shape
        _, columns = b.shape
        out = np.zeros((rows, columns))
        for i in range(rows):
            for j in range(columns):
                total = 0.0
                for k in range(inner):
                    total += a[i, k] * b[k, j]
                out[i, j] = total
        return out

    def forward(a, b):
        return multiply(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return multiply(g, b.T), multiply(a.T, g)

    return op(forward, backward, like="matmul")
