"""Linear layers and matrix products, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, op


def linear_backward(g, cache):
    x, w = cache
    return g @ w, g.T @ x, g.sum(0)


def matmul_backward(g, cache):
    a, b = cache
    return g @ b.T, a.T @ g


@faulty("block", "size-factor")
def split_reduction_adds_the_bias_in_every_part():
    """The inner axis is split into parts of 512, and each part adds the bias again."""

    def forward(x, w, b):
        y = np.zeros((len(x), len(w)))
        for start in range(0, x.shape[1], 512):
            y += x[:, start : start + 512] @ w[:, start : start + 512].T + b
        return y, (x, w)

    return op(forward, linear_backward, like="linear")


@faulty("block", "indexing", "missing-term")
def grouped_launch_order_skips_tiles_of_a_short_group():
    """The tile order assumes full groups of four tile rows, so a short last group has holes."""
    tile, group = 16, 4

    def forward(a, b):
        out = np.zeros((len(a), b.shape[1]))
        down, across = -(-len(a) // tile), -(-b.shape[1] // tile)
        for program in range(down * across):
            number, place = divmod(program, group * across)
            height = group
            top, left = (number * group + place % height) * tile, place // height * tile
            rows, cols = slice(top, top + tile), slice(left, left + tile)
            out[rows, cols] = a[rows] @ b[:, cols]
        return out, (a, b)

    return op(forward, matmul_backward, like="matmul")


@faulty("lost-precision")
def partial_products_pass_through_a_single_precision_buffer():
    """The weight gradient is accumulated in a float32 workspace whatever the input type."""

    def forward(x, w, b):
        return x @ w.T + b, (x, w)

    def backward(g, cache):
        x, w = cache
        workspace = np.zeros(w.shape, np.float32)
        for start in range(0, len(x), 64):
            workspace += g[start : start + 64].T @ x[start : start + 64]
        return g @ w, workspace.astype(w.dtype), g.sum(0)

    return op(forward, backward, like="linear")


@faulty("size-factor")
def bias_gradient_is_averaged_over_the_batch():
    """The bias gradient is a mean over the batch while the weight gradient is a sum."""

    def forward(x, w, b):
        return x @ w.T + b, (x, w)

    def backward(g, cache):
        x, w = cache
        return g @ w, g.T @ x, g.mean(axis=0)

    return op(forward, backward, like="linear")


@faulty("rank", "transpose", "memory-order", "indexing")
def leading_axes_are_flattened_in_two_orders():
    """The input is flattened through a full transpose, so with 3 axes its rows are misaligned."""

    def forward(x, w, b):
        return x @ w.T + b, (x, w)

    def backward(g, cache):
        x, w = cache
        rows = g.reshape(-1, len(w))
        columns = x.T.reshape(w.shape[1], -1)
        return g @ w, (columns @ rows).T, rows.sum(0)

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)->(...,o)")
