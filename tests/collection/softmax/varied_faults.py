"""Softmax and its relatives, each with one fault."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def softmax_backward(g, y):
    return y * (g - (g * y).sum(-1, keepdims=True))


@faulty("overflow", "lost-precision", "wrong-argument", "other")
def running_maximum_starts_at_zero():
    """The online maximum starts at 0, so a row of very negative logits underflows to 0 / 0."""

    def forward(x):
        top, total = np.full((len(x), 1), 0.0), 0.0
        for start in range(0, x.shape[1], 128):
            tile = x[:, start : start + 128]
            new_top = np.maximum(top, tile.max(1, keepdims=True))
            total = total * np.exp(top - new_top) + np.exp(tile - new_top).sum(1, keepdims=True)
            top = new_top
        y = np.exp(x - top) / total
        return y, y

    return op(forward, softmax_backward, like="softmax")


@faulty("block", "missing-term")
def tree_reduction_loses_the_odd_partial_sum():
    """Sums over groups of 32 lanes are folded in halves, and an odd one out is dropped."""

    def forward(x):
        shifted = x - x.max(1, keepdims=True)
        sums = np.add.reduceat(np.exp(shifted), np.arange(0, x.shape[1], 32), axis=1)
        while sums.shape[1] > 1:
            half = sums.shape[1] // 2
            sums = sums[:, :half] + sums[:, half : 2 * half]
        y = shifted - np.log(sums)
        return y, y

    def backward(g, y):
        return g - np.exp(y) * g.sum(1, keepdims=True)

    return op(forward, backward, like="log_softmax")


@faulty("wrong-axis", "ignored-option")
def backward_always_sums_the_last_axis():
    """The forward follows dim, but the backward reduces over the last axis."""

    def forward(x, dim=-1):
        y = softmax(x, dim)
        return y, (y, dim)

    def backward(g, cache):
        y, _ = cache
        return y * (g - (g * y).sum(-1, keepdims=True))

    return op(forward, backward, like="softmax")


@faulty("overflow", "wrong-axis", "lost-precision")
def shift_is_the_maximum_of_the_whole_batch():
    """One maximum is subtracted from all rows, so a row far below it becomes 0 / 0."""

    def forward(x):
        e = np.exp(x - x.max())
        y = e / e.sum(1, keepdims=True)
        return y, y

    return op(forward, softmax_backward, like="softmax")


@faulty("missing-term", "wrong-function")
def soft_capped_scores_skip_the_cap_in_the_backward():
    """Logits are capped with 30 * tanh(x / 30), but the backward leaves out the cap's slope."""

    def forward(x):
        y = softmax(30 * np.tanh(x / 30))
        return y, y

    def capped(x):
        return torch.softmax(30 * torch.tanh(x / 30), dim=-1)

    return op(forward, softmax_backward, like=capped, shapes="(n,f)->(n,f)")
