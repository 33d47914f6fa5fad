"""Embedding lookups with one bug each in the scatter of their backward."""

import numpy as np

from tests.collection.registry import faulty, op


@faulty("block", "repeated-indices", "missing-term", "accumulation")
def sorted_scatter_overwrites_runs_that_cross_a_chunk():
    """Sums sorted runs in chunks of 64 and stores them, losing a run's part in an earlier chunk."""

    def forward(indices, weight):
        return weight[indices], (indices, weight.shape)

    def backward(g, cache):
        indices, shape = cache
        order = np.argsort(indices, kind="stable")
        d_weight = np.zeros(shape)
        for start in range(0, len(order), 64):
            chunk = order[start : start + 64]
            rows, firsts = np.unique(indices[chunk], return_index=True)
            d_weight[rows] = np.add.reduceat(g[chunk], firsts, axis=0)
        return d_weight

    return op(forward, backward, like="embedding")


@faulty("ignored-option", "misused-option", "mask", "zeros")
def padding_index_of_zero_is_taken_for_none():
    """Tests padding_idx for truth, so row 0 still gets a gradient when it is the padding."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        d_weight = np.zeros(shape)
        np.add.at(d_weight, indices, g)
        if padding_idx:
            d_weight[padding_idx] = 0
        return d_weight

    return op(forward, backward, like="embedding")
