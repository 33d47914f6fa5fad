"""Correct dense layers and matrix products."""

import numpy as np
import torch

from scratchnet_conformance import layer
from tests.collection.registry import correct, op


@correct
def dense_object_with_inputs_by_outputs_weights():
    """A layer object with weights laid out inputs by outputs, and a row of biases."""

    class Dense:
        def __init__(self, weights, biases):
            self.weights, self.biases = weights, biases

        def forward(self, inputs):
            if inputs.ndim != 2:
                raise ValueError("give one example in each row")
            self.inputs = inputs
            return np.dot(inputs, self.weights) + self.biases

        def backward(self, error):
            self.weights_grad = np.dot(self.inputs.T, error)
            self.biases_grad = np.sum(error, axis=0, keepdims=True)
            return np.dot(error, self.weights.T)

    pair = layer(Dense, params=["weights", "biases"], grads=["weights_grad", "biases_grad"])
    return op(*pair, like="linear", accept=["weights_in_out", "bias_row"])


@correct
def linear_one_example_at_a_time():
    """A linear layer that adds up one outer product for each example."""

    def forward(x, weight, bias):
        examples, _ = x.shape
        return np.array([weight @ x[i] + bias for i in range(examples)]), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dweight, dbias = [], np.zeros(weight.shape), np.zeros(len(weight))
        for i in range(len(x)):
            dx.append(weight.T @ g[i])
            dweight += np.outer(g[i], x[i])
            dbias += g[i]
        return np.array(dx), dweight, dbias

    return op(forward, backward, like="linear")


@correct
def matmul_with_the_inner_axis_split_four_ways():
    """A tiled single precision product whose inner tiles go in turn to four accumulators."""

    def product(a, b):
        (rows, inner), (_, columns) = a.shape, b.shape
        partial = np.zeros((4, rows, columns), a.dtype)
        for turn, k in enumerate(range(0, inner, 16)):
            for i in range(0, rows, 128):
                for j in range(0, columns, 128):
                    tile = a[i : i + 128, k : k + 16] @ b[k : k + 16, j : j + 128]
                    partial[turn % 4, i : i + 128, j : j + 128] += tile
        return (partial[0] + partial[2]) + (partial[1] + partial[3])

    def forward(a, b):
        return product(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return product(g, b.T), product(a.T, g)

    return op(forward, backward, like="matmul", dtype="float32")


@correct
def linear_contracts_any_leading_axes():
    """A linear layer on inputs of any rank, through contractions over named axes."""

    def forward(x, weight, bias):
        return np.tensordot(x, weight, (-1, 1)) + bias, (x, weight)

    def backward(g, cache):
        x, weight = cache
        leading = tuple(range(x.ndim - 1))
        return np.tensordot(g, weight, 1), np.tensordot(g, x, (leading, leading)), g.sum(leading)

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@correct
def linear_with_tanh_fused_into_each_row_tile():
    """A product that starts from the bias and applies tanh before each tile is stored."""

    def tile_output(rows, weight, bias):
        total = np.tile(bias, (len(rows), 1))
        for k in reversed(range(0, rows.shape[1], 32)):
            total += rows[:, k : k + 32] @ weight[:, k : k + 32].T
        return np.tanh(total)

    def forward(x, weight, bias):
        n, _ = x.shape
        parts = [tile_output(x[i : i + 64], weight, bias) for i in range(0, n, 64)]
        return np.vstack(parts), (x, weight, bias)

    def backward(g, cache):
        x, weight, bias = cache
        dx, dweight, dbias = (np.zeros(a.shape) for a in cache)
        for i in range(0, len(x), 64):
            y = tile_output(x[i : i + 64], weight, bias)
            dz = g[i : i + 64] * (1 - y) * (1 + y)
            dx[i : i + 64] = dz @ weight
            dweight += dz.T @ x[i : i + 64]
            dbias += dz.sum(0)
        return dx, dweight, dbias

    def reference(x, weight, bias):
        return torch.tanh(torch.nn.functional.linear(x, weight, bias))

    return op(forward, backward, like=reference, shapes="(n,i),(o,i),(o)->(n,o)")
