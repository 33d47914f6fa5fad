"""Correct table lookups whose gradients add up over repeated indices."""

import numpy as np
import torch

from tests.collection.registry import correct, op


@correct
def token_and_position_lookup_fused():
    """Adds scaled token rows to position rows, and scatters the gradient in waves of 32."""

    def reference(tokens, table, positions):
        return 1.5 * torch.nn.functional.embedding(tokens, table) + positions

    def forward(tokens, table, positions):
        return 1.5 * table[tokens] + positions, (tokens, table.shape)

    def backward(g, cache):
        tokens, shape = cache
        ids, rows = tokens.ravel(), g.reshape(-1, shape[1])
        dtable = np.zeros(shape)
        for start in reversed(range(0, ids.size, 32)):
            np.add.at(dtable, ids[start : start + 32], 1.5 * rows[start : start + 32])
        return dtable, g.sum(axis=0)

    return op(forward, backward, like=reference, shapes="index[v](n,t),(v,f),(t,f)->(n,t,f)")
