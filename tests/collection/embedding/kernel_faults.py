"""Faulty embeddings: a sorted scatter kernel and a library option."""

import numpy as np

from tests.collection.registry import faulty, op


@faulty("block", "repeated-indices", "missing-term")
def sorted_scatter_overwrites_runs_that_cross_a_block():
    """Sorted indices are summed in blocks of 32 and stored, so a run across blocks loses a part."""

    def forward(indices, weight):
        return weight[indices], (indices, weight.shape)

    def backward(g, cache):
        indices, shape = cache
        order = np.argsort(indices, kind="stable")
        grad = np.zeros(shape, g.dtype)
        for start in range(0, len(order), 32):
            block = order[start : start + 32]
            rows, firsts = np.unique(indices[block], return_index=True)
            grad[rows] = np.add.reduceat(g[block], firsts, axis=0)
        return grad

    return op(forward, backward, like="embedding")


@faulty("ignored-option", "misused-option", "mask")
def padding_index_zero_is_taken_for_none():
    """The padding row is cleared under `if padding_idx`, so row 0 still gets a gradient."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        grad = np.zeros(shape, g.dtype)
        np.add.at(grad, indices, g)
        if padding_idx:
            grad[padding_idx] = 0
        return grad

    return op(forward, backward, like="embedding")
