"""Matrix products and dense layers, each with one bug."""

import numpy as np

from scratchnet_conformance import layer
from tests.collection.registry import faulty, op


@faulty("block", "size-factor", "factor")
def split_k_linear_adds_the_bias_in_every_split():
    """Each slice of 256 input features runs the epilogue, so the bias is added once per slice."""

    def forward(x, weight, bias):
        y = np.zeros((len(x), len(weight)), x.dtype)
        for start in range(0, x.shape[1], 256):
            span = slice(start, start + 256)
            y += x[:, span] @ weight[:, span].T + bias
        return y, (x, weight)

    def backward(g, cache):
        x, weight = cache
        return g @ weight, g.T @ x, g.sum(0)

    return op(forward, backward, like="linear")


@faulty("block", "leftover-state", "mask")
def matmul_last_tile_keeps_lanes_from_the_tile_before():
    """The shared tiles are not cleared, so a partial last tile counts old products again."""

    def forward(a, b):
        left, right = np.zeros((len(a), 32), a.dtype), np.zeros((32, b.shape[1]), b.dtype)
        y = np.zeros((len(a), b.shape[1]), a.dtype)
        for start in range(0, len(b), 32):
            live = min(32, len(b) - start)
            left[:, :live] = a[:, start : start + live]
            right[:live] = b[start : start + live]
            y += left @ right
        return y, (a, b)

    def backward(g, cache):
        a, b = cache
        return g @ b.T, a.T @ g

    return op(forward, backward, like="matmul")


@faulty("rank", "memory-order", "transpose")
def linear_flattens_leading_axes_after_reversing_them():
    """The weight gradient flattens g.T, which pairs the wrong rows once there are three axes."""

    def forward(x, weight, bias):
        return x @ weight.T + bias, (x, weight)

    def backward(g, cache):
        x, weight = cache
        outputs, inputs = weight.shape
        dw = g.T.reshape(outputs, -1) @ x.reshape(-1, inputs)
        return g @ weight, dw, g.reshape(-1, outputs).sum(0)

    return op(forward, backward, like="linear", shapes="(...,i),(o,i),(o)")


@faulty("leftover-state", "wrong-argument")
def dense_object_looks_up_the_oldest_saved_input():
    """Inputs are appended to a list and the backward reads the first, from an earlier batch."""

    class Dense:
        def __init__(self, weight, bias):
            self.weight, self.bias, self.seen = weight, bias, []

        def forward(self, x):
            self.seen.append(x)
            return x @ self.weight.T + self.bias

        def backward(self, g):
            self.dweight, self.dbias = g.T @ self.seen[0], g.sum(0)
            return g @ self.weight

    pair = layer(Dense, params=["weight", "bias"], grads=["dweight", "dbias"])
    return op(*pair, like="linear")


@faulty("factor", "missing-term")
def low_rank_adapter_leaves_its_scale_out_of_the_input_gradient():
    """The adapter's scale of 2 reaches both of its matrices' gradients but not the input's."""

    def forward(x, base, down, up):
        low = x @ down.T
        return x @ base.T + 2 * low @ up.T, (x, base, down, up, low)

    def backward(g, cache):
        x, base, down, up, low = cache
        dlow = g @ up
        return g @ base + dlow @ down, g.T @ x, 2 * dlow.T @ x, 2 * g.T @ low

    def adapted(x, base, down, up):
        return x @ base.T + 2 * (x @ down.T) @ up.T

    return op(forward, backward, like=adapted, shapes="(n,i),(o,i),(r,i),(o,r)->(n,o)")
