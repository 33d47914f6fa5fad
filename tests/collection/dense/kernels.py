"""Correct matrix products and linear layers."""

import numpy as np

from tests.collection.registry import correct, op


def padded_tile(a, row, column, size):
    tile = np.zeros((size, size), a.dtype)
    part = a[row : row + size, column : column + size]
    tile[: part.shape[0], : part.shape[1]] = part
    return tile


def tiled_product(a, b, size=32):
    (rows, inner), (_, columns) = a.shape, b.shape
    out = np.empty((rows, columns), a.dtype)
    for i in range(0, rows, size):
        for j in range(0, columns, size):
            accumulator = np.zeros((size, size), a.dtype)
            for k in range(0, inner, size):
                accumulator += padded_tile(a, i, k, size) @ padded_tile(b, k, j, size)
            out[i : i + size, j : j + size] = accumulator[: rows - i, : columns - j]
    return out


def split_product(a, b, splits=4):
    partials = [a[:, k::splits] @ b[k::splits] for k in range(splits)]
    while len(partials) > 1:
        partials = [p + q for p, q in zip(partials[::2], partials[1::2])]
    return partials[0]


def unbroadcast(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@correct
def matmul_in_zero_padded_tiles():
    """A float32 matrix product in square tiles, with zeros loaded past each edge."""

    def forward(a, b):
        return tiled_product(a, b), (a, b)

    def backward(g, cache):
        a, b = cache
        return tiled_product(g, b.T), tiled_product(a.T, g)

    return op(forward, backward, like="matmul", dtype="float32")


@correct
def linear_with_interleaved_split_reduction():
    """A linear layer whose reductions are dealt to four workers and merged as a tree."""

    def forward(x, weight, bias):
        rows = x.reshape(-1, x.shape[-1])
        y = split_product(rows, weight.T) + bias
        return y.reshape(*x.shape[:-1], -1), (rows, weight, x.shape)

    def backward(g, cache):
        rows, weight, shape = cache
        g = g.reshape(len(rows), -1)
        d_bias = split_product(np.ones((1, len(g)), g.dtype), g)[0]
        return split_product(g, weight).reshape(shape), split_product(g.T, rows), d_bias

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@correct
def matmul_broadcasts_batches_and_vectors():
    """Library matmul that promotes vectors and sums over whichever batch axes were broadcast."""

    def forward(a, b):
        return np.asarray(a @ b), (a, b)

    def backward(g, cache):
        a, b = cache
        left, right, g = a, b, np.asarray(g)
        if b.ndim == 1:
            right, g = b[:, None], g[..., None]
        if a.ndim == 1:
            left, g = a[None], g[..., None, :]
        da = unbroadcast(g @ right.swapaxes(-1, -2), left.shape)
        db = unbroadcast(left.swapaxes(-1, -2) @ g, right.shape)
        return da.reshape(a.shape), db.reshape(b.shape)

    return op(forward, backward, like="matmul", shapes="(b,1,n,i),(h,i,o)")


@correct
def linear_one_neuron_at_a_time():
    """A learner's linear layer that loops over examples and neurons."""

    def forward(x, weight, bias):
        n, _ = x.shape
        y = np.zeros((n, len(weight)))
        for i in range(n):
            for j in range(len(weight)):
                y[i, j] = np.dot(x[i], weight[j]) + bias[j]
        return y, (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dw, db = np.zeros(x.shape), np.zeros(weight.shape), np.zeros(len(weight))
        for i in range(len(x)):
            for j in range(len(weight)):
                dx[i] += g[i, j] * weight[j]
                dw[j] += g[i, j] * x[i]
                db[j] += g[i, j]
        return dx, dw, db

    return op(forward, backward, like="linear")


@correct
def linear_folds_its_bias_into_a_column_of_ones():
    """A learner's linear layer that appends ones to the input and the bias to the weights."""

    def forward(x, weight, bias):
        n, _ = x.shape
        design = np.hstack([x, np.ones((n, 1))])
        theta = np.column_stack([weight, bias])
        return design.dot(theta.T), (design, theta)

    def backward(g, cache):
        design, theta = cache
        d_theta = g.T.dot(design)
        return g.dot(theta)[:, :-1], d_theta[:, :-1], d_theta[:, -1]

    return op(forward, backward, like="linear")
