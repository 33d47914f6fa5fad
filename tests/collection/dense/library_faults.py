"""Matrix products and linear layers with one bug each."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.collection.registry import faulty, op


def matmul_backward(g, cache):
    a, b = cache
    return g @ b.T, a.T @ g


def linear_forward(x, weight, bias):
    return x @ weight.T + bias, (x, weight)


def linear_backward(g, cache):
    x, weight = cache
    return g @ weight, g.T @ x, g.sum(0)


@faulty("block", "mask", "repeated-indices")
def tiled_matmul_wraps_the_inner_axis_without_a_mask():
    """Inner offsets wrap round to stay in bounds, so a last partial tile counts columns twice."""

    def forward(a, b):
        inner = a.shape[1]
        block = min(inner, 32)
        out = np.zeros((len(a), b.shape[1]), dtype=a.dtype)
        for start in range(0, inner, block):
            offsets = (start + np.arange(block)) % inner
            out += a[:, offsets] @ b[offsets]
        return out, (a, b)

    return op(forward, matmul_backward, like="matmul", dtype="float32")


@faulty("memory-order", "transpose")
def matmul_kernel_assumes_row_major_strides():
    """Reads the left operand's memory with row-major strides, wrong for a transposed view."""

    def forward(a, b):
        memory = a.ravel(order="K")
        rows = as_strided(memory, a.shape, (a.shape[1] * a.itemsize, a.itemsize))
        return rows @ b, (a, b)

    return op(forward, matmul_backward, like="matmul")


@faulty("block", "size-factor", "accumulation")
def split_linear_adds_the_bias_in_every_split():
    """The inner axis is split in parts of 256, and each part's epilogue adds the bias."""

    def forward(x, weight, bias):
        out = np.zeros((len(x), len(weight)))
        for start in range(0, x.shape[1], 256):
            part = slice(start, start + 256)
            out += x[:, part] @ weight[:, part].T + bias
        return out, (x, weight)

    return op(forward, linear_backward, like="linear")


@faulty("rank", "shape", "wrong-axis", "broadcasting")
def linear_over_leading_axes_sums_the_bias_over_only_one():
    """Flattens leading axes for the weight's gradient, but sums the bias's over axis 0 alone."""

    def backward(g, cache):
        x, weight = cache
        rows = g.reshape(-1, g.shape[-1])
        return g @ weight, rows.T @ x.reshape(-1, x.shape[-1]), g.sum(0)

    return op(linear_forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@faulty("size-factor", "wrong-function")
def dense_layer_averages_only_its_bias_gradient():
    """The bias's gradient is a mean over the batch, though the upstream one is already scaled."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight, g.T @ x, g.mean(axis=0)

    return op(linear_forward, backward, like="linear")


@faulty("leftover-state", "accumulation", "mutation", "factor")
def dense_layer_never_clears_its_weight_gradient():
    """The backward adds into a buffer made by the forward, so a second backward doubles it."""

    def forward(x, weight, bias):
        return x @ weight.T + bias, (x, weight, np.zeros_like(weight))

    def backward(g, cache):
        x, weight, d_weight = cache
        d_weight += g.T @ x
        return g @ weight, d_weight.copy(), g.sum(0)

    return op(forward, backward, like="linear")
