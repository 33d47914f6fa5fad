"""Softmax kernels and layers, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _backward(g, y):
    return y * (g - (g * y).sum(-1, keepdims=True))


@faulty("overflow", "lost-precision")
def online_softmax_starts_its_maximum_at_zero():
    """The running maximum starts at 0 and not -inf, so a very negative row underflows to 0 / 0."""

    def forward(x):
        top, total = 0.0, 0.0
        for start in range(0, x.shape[-1], 64):
            tile = x[..., start : start + 64]
            new_top = np.maximum(top, tile.max(-1, keepdims=True))
            total = total * np.exp(top - new_top) + np.exp(tile - new_top).sum(-1, keepdims=True)
            top = new_top
        with np.errstate(invalid="ignore"):
            y = np.exp(x - top) / total
        return y, y

    return op(forward, _backward, like="softmax")


@faulty("block", "missing-term")
def tree_reduction_drops_an_odd_warp():
    """The backward halves its list of 32-lane sums, and loses one whenever their count is odd."""

    def forward(x):
        shifted = x - x.max(-1, keepdims=True)
        y = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return y, y

    def backward(g, y):
        sums = [g[..., i : i + 32].sum(-1, keepdims=True) for i in range(0, g.shape[-1], 32)]
        while len(sums) > 1:
            half = len(sums) // 2
            sums = [sums[i] + sums[i + half] for i in range(half)]
        return g - np.exp(y) * sums[0]

    return op(forward, backward, like="log_softmax")


@faulty("wrong-axis", "ignored-option")
def softmax_node_forgets_its_axis_in_the_backward():
    """The forward follows dim, while the backward always sums over the last axis."""

    def forward(x, dim=-1):
        e = np.exp(x - x.max(dim, keepdims=True))
        y = e / e.sum(dim, keepdims=True)
        return y, (y, dim)

    def backward(g, cache):
        y, _dim = cache
        return y * (g - (g * y).sum(-1, keepdims=True))

    return op(forward, backward, like="softmax")


@faulty("overflow", "wrong-axis", "lost-precision")
def softmax_shifts_by_the_maximum_of_the_whole_batch():
    """One maximum serves all rows, so a row far below it underflows to 0 / 0."""

    def forward(x):
        e = np.exp(x - x.max())
        with np.errstate(invalid="ignore"):
            y = e / e.sum(-1, keepdims=True)
        return y, y

    return op(forward, _backward, like="softmax")


@faulty("overflow", "wrong-argument")
def temperature_is_applied_to_the_logits_but_not_their_maximum():
    """The maximum is taken before dividing by the temperature, so large logits overflow."""

    def forward(x):
        with np.errstate(over="ignore", invalid="ignore"):
            e = np.exp(x / 0.5 - x.max(-1, keepdims=True))
            y = e / e.sum(-1, keepdims=True)
        return y, y

    def backward(g, y):
        return _backward(g, y) / 0.5

    def tempered(x):
        return torch.softmax(x / 0.5, -1)

    return op(forward, backward, like=tempered, shapes="(n,f)->(n,f)")
