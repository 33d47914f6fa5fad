"""Correct embedding look-ups, each with its own way of adding up repeated indices."""

import numpy as np

from tests.collection.registry import correct, op


@correct
def embedding_sorts_and_sums_segments():
    """A float32 embedding whose backward sorts the indices and reduces each run, without races."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices, weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        order = np.argsort(indices, axis=None, kind="stable")
        keys = indices.reshape(-1)[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        dw = np.zeros(shape, g.dtype)
        dw[keys[starts]] = np.add.reduceat(g.reshape(-1, shape[1])[order], starts, axis=0)
        if padding_idx is not None:
            dw[padding_idx] = 0
        return dw

    return op(forward, backward, like="embedding", dtype="float32")


@correct
def embedding_scatters_indices_of_any_rank():
    """Library embedding for indices of any rank, which leaves padding out of the scatter."""

    def forward(indices, weight, padding_idx=None):
        live = np.ones(indices.shape, bool)
        if padding_idx is not None:
            live = indices != padding_idx % len(weight)
        return np.take(weight, indices, axis=0), (indices, live, weight)

    def backward(g, cache):
        indices, live, weight = cache
        dw = np.zeros_like(weight)
        np.add.at(dw, indices[live], g[live])
        return (dw,)

    return op(forward, backward, like="embedding", shapes="index[v](n,t),(v,f)")


@correct
def embedding_copies_one_word_at_a_time():
    """A learner's embedding that looks rows up, and adds their gradients, in a loop."""

    def forward(indices, weight):
        words = indices.tolist()
        return np.array([weight[int(word)] for word in words]), (words, weight.shape)

    def backward(g, cache):
        words, shape = cache
        dw = np.zeros(shape)
        for position, word in enumerate(words):
            dw[word] += g[position]
        return dw

    return op(forward, backward, like="embedding")
