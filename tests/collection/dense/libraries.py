"""Correct matrix products and linear layers, as kernels, as library ops and as exercises."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def gemm(a, b, block=64, splits=3):
    """A tiled product of two matrices, with the inner tiles dealt out to several workers."""
    (rows, inner), (_, columns) = a.shape, b.shape
    partial = np.zeros((splits, rows, columns), a.dtype)
    for i in range(0, rows, block):
        for j in range(0, columns, block):
            for turn, k in enumerate(range(0, inner, block)):
                tile = a[i : i + block, k : k + block] @ b[k : k + block, j : j + block]
                partial[turn % splits, i : i + block, j : j + block] += tile
    return partial.sum(0)


def sum_to(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@correct
def matmul_split_along_the_inner_axis():
    """A float32 tiled matmul whose inner axis is split three ways and summed at the end."""

    def forward(a, b):
        return gemm(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return gemm(g, b.T), gemm(a.T, g)

    return op(forward, backward, like="matmul", dtype="float32")


@correct
def linear_with_relu_epilogue_and_bitmask():
    """A tiled linear layer with a fused ReLU, which saves its mask as packed bits."""

    def forward(x, weight, bias):
        z = gemm(x, weight.T) + bias
        return np.maximum(z, 0), (x, weight, np.packbits(z > 0, axis=1))

    def backward(g, cache):
        x, weight, bits = cache
        dz = g * np.unpackbits(bits, axis=1, count=g.shape[1])
        return gemm(dz, weight), gemm(dz.T, x), gemm(np.ones((1, len(x)), g.dtype), dz)[0]

    def reference(x, weight, bias):
        return torch.relu(torch.nn.functional.linear(x, weight, bias))

    return op(forward, backward, like=reference, shapes="(n,i),(o,i),(o)->(n,o)")


@correct
def linear_contracting_every_leading_axis():
    """A linear layer on any number of leading axes, by tensordot."""

    def forward(x, weight, bias):
        return np.tensordot(x, weight, (-1, 1)) + bias, (x, weight, bias.shape)

    def backward(g, cache):
        x, weight, bias_shape = cache
        leading = list(range(x.ndim - 1))
        d_weight = np.tensordot(g, x, (leading, leading))
        return np.tensordot(g, weight, (-1, 0)), d_weight, sum_to(g, bias_shape)

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@correct
def matmul_with_vectors_and_broadcast_batches():
    """A general matmul that promotes vectors and sums gradients over broadcast batch axes."""

    def forward(a, b):
        return a @ b, (a, b)

    def backward(g, cache):
        a, b = cache
        left, right, g = a, b, np.asarray(g)
        if b.ndim == 1:
            right, g = b[:, None], g[..., None]
        if a.ndim == 1:
            left, g = a[None], g[..., None, :]
        da = sum_to(g @ right.swapaxes(-1, -2), left.shape)
        db = sum_to(left.swapaxes(-1, -2) @ g, right.shape)
        return da.reshape(a.shape), db.reshape(b.shape)

    return op(forward, backward, like="matmul")


@correct
def linear_from_outer_products_per_example():
    """A two-axis linear layer that visits one example at a time and adds outer products."""

    def forward(x, weight, bias):
        y = np.zeros((len(x), len(weight)))
        for i in range(len(x)):
            y[i] = np.dot(weight, x[i]) + bias
        return y, (x, weight)

    def backward(g, cache):
        x, weight = cache
        dw = np.zeros(weight.shape)
        db = np.zeros(g.shape[1])
        for i in range(len(x)):
            dw += np.outer(g[i], x[i])
            db += g[i]
        return np.dot(weight.T, g.T).T, dw, db

    return op(forward, backward, like="linear")


@correct
def linear_with_a_column_of_ones():
    """A float32 linear layer that folds the bias into the weights with a column of ones."""

    def forward(x, weight, bias):
        extended = np.hstack([x, np.ones((len(x), 1), dtype=x.dtype)])
        return extended.dot(np.column_stack([weight, bias]).T), (extended, weight)

    def backward(g, cache):
        extended, weight = cache
        both = g.T.dot(extended)
        return g.dot(weight), both[:, : weight.shape[1]], both[:, -1]

    return op(forward, backward, like="linear", dtype="float32")
