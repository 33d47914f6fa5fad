"""Correct embedding tables, as a kernel, as a library op and as exercises."""

import numpy as np

from tests.collection.registry import correct, op


@correct
def embedding_by_sorted_segments():
    """A float32 embedding whose backward sorts the indices and reduces runs tile by tile."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        flat, rows = indices.ravel(), g.reshape(-1, shape[1])
        order = np.argsort(flat, kind="stable")
        table = np.zeros(shape, g.dtype)
        for start in range(0, flat.size, 32):
            tile = order[start : start + 32]
            keys, heads = np.unique(flat[tile], return_index=True)
            table[keys] += np.add.reduceat(rows[tile], heads, axis=0)
        if padding_idx is not None:
            table[padding_idx] = 0
        return table

    return op(forward, backward, like="embedding", dtype="float32")


@correct
def embedding_scattered_from_any_rank():
    """An embedding of indices of any rank, with a padding index that may be negative."""

    def forward(indices, weight, **kwargs):
        padding = kwargs.get("padding_idx")
        live = indices != (-1 if padding is None else padding % len(weight))
        return np.take(weight, indices, axis=0), (indices, live, weight.shape)

    def backward(g, cache):
        indices, live, shape = cache
        table = np.zeros(shape, g.dtype)
        np.add.at(table, indices[live], g[live])
        return (table,)

    return op(forward, backward, like="embedding")


@correct
def embedding_looked_up_word_by_word():
    """An embedding of a flat list of words, in a Python loop that skips the padding word."""

    def forward(indices, weight, padding_idx=None):
        if padding_idx is not None and padding_idx < 0:
            padding_idx += len(weight)
        words = [int(word) for word in indices]
        return np.array([weight[word] for word in words]), (words, len(weight), padding_idx)

    def backward(g, cache):
        words, vocabulary, padding_idx = cache
        table = np.zeros((vocabulary, g.shape[1]))
        for position, word in enumerate(words):
            if word != padding_idx:
                table[word] += g[position]
        return table

    return op(forward, backward, like="embedding")


@correct
def embedding_as_a_one_hot_product():
    """An embedding of a flat list of words, as a one-hot matrix times the table."""

    def forward(indices, weight):
        one_hot = np.zeros((len(indices), len(weight)))
        for row, word in enumerate(indices.tolist()):
            one_hot[row, int(word)] = 1
        return one_hot @ weight, one_hot

    def backward(g, one_hot):
        return one_hot.T @ g

    return op(forward, backward, like="embedding")
