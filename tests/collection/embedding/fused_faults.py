"""Table lookups and their scatters, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _scatter(indices, rows, shape):
    table = np.zeros(shape, rows.dtype)
    np.add.at(table, indices, rows)
    return table


@faulty("block", "repeated-indices", "missing-term")
def sorted_embedding_runs_are_overwritten_across_chunks():
    """A run of equal indices that crosses a chunk of 64 keeps only its last chunk's sum."""

    def forward(indices, weight):
        return weight[indices], (indices, weight.shape)

    def backward(g, cache):
        indices, shape = cache
        order = np.argsort(indices, kind="stable")
        dw = np.zeros(shape, g.dtype)
        for start in range(0, len(order), 64):
            chunk = order[start : start + 64]
            rows, heads = np.unique(indices[chunk], return_index=True)
            dw[rows] = np.add.reduceat(g[chunk], heads)
        return dw

    return op(forward, backward, like="embedding")


@faulty("ignored-option", "misused-option", "mask", "zeros")
def another_padding_index_zero_is_taken_for_none():
    """The padding index is tested for truth, so row 0 still gets a gradient when it is padding."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        dw = _scatter(indices, g, shape)
        if padding_idx:
            dw[padding_idx] = 0
        return dw

    return op(forward, backward, like="embedding")


@faulty("size-factor", "broadcasting")
def position_table_gradient_is_averaged_over_sequences():
    """The position table is shared by all sequences, and their gradients are averaged."""

    def forward(tokens, table, positions):
        return table[tokens] + positions, (tokens, table.shape)

    def backward(g, cache):
        tokens, shape = cache
        return _scatter(tokens, g, shape), g.mean(0)

    def embed(tokens, table, positions):
        return torch.nn.functional.embedding(tokens, table) + positions

    return op(forward, backward, like=embed, shapes="index[v](n,t),(v,f),(t,f)->(n,t,f)")


@faulty("size-factor", "mask")
def bag_mean_counts_its_padding_tokens():
    """Padding (token 0) is left out of each bag's sum but not out of the count it divides by."""

    def forward(tokens, table):
        real = (tokens != 0)[..., None]
        share = real / tokens.shape[1]
        return (table[tokens] * share).sum(1), (tokens, share, table.shape)

    def backward(g, cache):
        tokens, share, shape = cache
        return _scatter(tokens, g[:, None] * share, shape)

    def bag_mean(tokens, table):
        real = (tokens != 0).unsqueeze(-1)
        rows = torch.nn.functional.embedding(tokens, table)
        return (rows * real).sum(1) / real.sum(1).clamp(min=1)

    return op(forward, backward, like=bag_mean, shapes="index[v](n,t),(v,f)->(n,f)")
