"""Correct embeddings, as a sorting kernel, a library function and plain lessons."""

import numpy as np

from tests.collection.registry import correct, op


@correct
def another_embedding_sorts_and_sums_segments():
    """The backward sorts the indices and sums runs within tiles of 32, in single precision."""

    def forward(indices, weight, padding_idx=None):
        return np.take(weight, indices, axis=0), (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        order = np.argsort(indices, axis=None, kind="stable")
        keys, rows = indices.ravel()[order], g.reshape(-1, shape[1])[order]
        grad = np.zeros(shape, g.dtype)
        for start in range(0, len(keys), 32):
            tile = keys[start : start + 32]
            heads = np.flatnonzero(np.r_[True, tile[1:] != tile[:-1]])
            grad[tile[heads]] += np.add.reduceat(rows[start : start + 32], heads, axis=0)
        if padding_idx is not None:
            grad[padding_idx] = 0
        return grad

    return op(forward, backward, like="embedding", dtype="float32")


@correct
def embedding_counts_weighted_flat_positions():
    """Indices of any rank, with a backward that is one weighted count over flat positions."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, (words, width), padding_idx = cache
        if padding_idx is not None:
            g = np.where((indices == padding_idx % words)[..., None], 0, g)
        positions = indices[..., None] * width + np.arange(width)
        return np.bincount(positions.ravel(), g.ravel(), words * width).reshape(words, width)

    return op(forward, backward, like="embedding", shapes="index[v](n,l),(v,f)->(n,l,f)")


@correct
def another_embedding_as_a_one_hot_product():
    """A list of words becomes one-hot rows, which multiply the table."""

    def forward(indices, weight):
        (count,) = indices.shape
        one_hot = np.zeros((count, len(weight)))
        for row in range(count):
            one_hot[row, indices[row]] = 1
        return one_hot @ weight, one_hot

    def backward(g, one_hot):
        return one_hot.T @ g

    return op(forward, backward, like="embedding")


@correct
def lookup_object_adds_word_by_word():
    """A lookup object that rebuilds its table's gradient from the last word to the first."""

    class Lookup:
        def __init__(self, table):
            self.table = table

        def forward(self, words):
            self.words = [int(word) for word in words]
            return np.array([self.table[word] for word in self.words])

        def backward(self, errors):
            self.table_errors = np.zeros(self.table.shape)
            for position in reversed(range(len(self.words))):
                self.table_errors[self.words[position]] += errors[position]

    def forward(indices, weight):
        lookup = Lookup(weight)
        return lookup.forward(indices), lookup

    def backward(g, lookup):
        lookup.backward(g)
        return lookup.table_errors

    return op(forward, backward, like="embedding")
