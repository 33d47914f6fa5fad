"""Faulty matrix products and linear layers: tiled kernels, a library op and a lesson."""

import numpy as np

from tests.collection.registry import faulty, op


def _matmul_backward(g, cache):
    a, b = cache
    return g @ b.T, a.T @ g


def _linear_backward(g, cache):
    x, weight = cache
    return g @ weight, g.T @ x, g.sum(0)


@faulty("block", "mask", "repeated-indices")
def matmul_clamps_the_last_inner_tile():
    """Reads past the inner axis are clamped rather than masked, so its last term is repeated."""

    def forward(a, b):
        inner = a.shape[1]
        block = min(inner, 32)
        out = np.zeros((len(a), b.shape[1]), a.dtype)
        for start in range(0, inner, block):
            at = np.minimum(start + np.arange(block), inner - 1)
            out += a[:, at] @ b[at]
        return out, (a, b)

    return op(forward, _matmul_backward, like="matmul", dtype="float32")


@faulty("block")
def matmul_launch_grid_is_rounded_down():
    """The weight gradient's grid has width // 64 column tiles, so a partial one stays zero."""

    def forward(a, b):
        return a @ b, (a, b)

    def backward(g, cache):
        a, b = cache
        db = np.zeros_like(b)
        for program in range(max(b.shape[1] // 64, 1)):
            cols = slice(program * 64, (program + 1) * 64)
            db[:, cols] = a.T @ g[:, cols]
        return g @ b.T, db

    return op(forward, backward, like="matmul")


@faulty("block", "size-factor")
def split_inner_linear_adds_bias_in_every_split():
    """Each split of 512 inputs runs the epilogue, so the bias is added once per split."""

    def forward(x, weight, bias):
        out = np.zeros((len(x), len(weight)), x.dtype)
        for start in range(0, x.shape[1], 512):
            part = slice(start, start + 512)
            out += x[:, part] @ weight[:, part].T + bias
        return out, (x, weight)

    return op(forward, _linear_backward, like="linear")


@faulty("rank", "shape", "wrong-axis", "broadcasting")
def linear_bias_gradient_sums_one_leading_axis():
    """Leading axes are flattened for the weight's gradient, but the bias sums only the first."""

    def forward(x, weight, bias):
        return x @ weight.T + bias, (x, weight)

    def backward(g, cache):
        x, weight = cache
        flat = g.reshape(-1, len(weight))
        d_bias = g.sum(0) if g.ndim > 1 else g.copy()
        return g @ weight, flat.T @ x.reshape(len(flat), -1), d_bias

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@faulty("transpose", "memory-order")
def weight_gradient_is_reshaped_to_fit():
    """The weight's gradient comes out as (in, out) and is reshaped where it needed a transpose."""

    def forward(x, weight, bias):
        return x @ weight.T + bias, (x, weight)

    def backward(g, cache):
        x, weight = cache
        return g @ weight, (x.T @ g).reshape(weight.shape), g.sum(0)

    return op(forward, backward, like="linear")
