"""Embedding lookups, each with one fault."""

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import faulty, op


@faulty("ignored-option", "misused-option", "mask", "zeros")
def padding_row_zero_is_taken_for_no_padding():
    """The padding index is tested for truth, so row 0 still gets a gradient when it pads."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        dw = np.zeros(shape)
        np.add.at(dw, indices, g)
        if padding_idx:
            dw[padding_idx] = 0
        return dw

    return op(forward, backward, like="embedding")


@faulty("block", "repeated-indices", "missing-term")
def sorted_runs_are_overwritten_across_chunks():
    """A run of equal tokens that crosses a chunk of 64 keeps only its last partial sum."""

    def forward(indices, weight):
        return weight[indices], (indices, weight.shape)

    def backward(g, cache):
        indices, shape = cache
        order, dw = np.argsort(indices, kind="stable"), np.zeros(shape)
        for start in range(0, len(order), 64):
            chunk = order[start : start + 64]
            tokens, heads = np.unique(indices[chunk], return_index=True)
            dw[tokens] = np.add.reduceat(g[chunk], heads, axis=0)
        return dw

    return op(forward, backward, like="embedding")


@faulty("repeated-indices", "missing-term")
def bag_of_words_counts_a_repeated_token_once():
    """The backward marks which tokens a bag holds instead of counting them."""

    def forward(indices, weight):
        return weight[indices].mean(1), (indices, len(weight))

    def backward(g, cache):
        indices, vocabulary = cache
        counts = np.zeros((len(indices), vocabulary))
        for row, bag in zip(counts, indices, strict=True):
            row[bag] += 1
        return counts.T @ g / indices.shape[1]

    def bag_mean(indices, weight):
        return F.embedding(indices, weight).mean(1)

    return op(forward, backward, like=bag_mean, shapes="index[v](n,t),(v,f)->(n,f)")


@faulty("integer", "indexing", "other", "block")
def token_ids_are_saved_in_one_byte():
    """Indices are cached as bytes, so the gradients of tokens past 255 land on other rows."""

    def forward(indices, weight):
        return weight[indices], (indices.astype(np.uint8), weight.shape)

    def backward(g, cache):
        indices, shape = cache
        dw = np.zeros(shape)
        np.add.at(dw, indices, g)
        return dw

    return op(forward, backward, like="embedding")
