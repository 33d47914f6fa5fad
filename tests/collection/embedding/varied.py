"""Correct table look-ups, each adding up the gradients of repeated indices."""

import numpy as np
import torch

from tests.collection.registry import correct, op


@correct
def embedding_as_a_product_with_one_hot_rows():
    """A look-up written as a matrix of one-hot rows times the table."""

    def forward(indices, weight):
        (words,) = indices.shape
        one_hot = np.zeros((words, len(weight)))
        for position in range(words):
            one_hot[position, indices[position]] = 1
        return one_hot @ weight, one_hot

    def backward(g, one_hot):
        return one_hot.T @ g

    return op(forward, backward, like="embedding")


@correct
def embedding_gradient_by_sorted_segments():
    """The backward sorts the indices and sums each run, leaving the padding row at zero."""

    def forward(indices, weight, padding_idx=None):
        return weight[indices], (indices.ravel(), weight.shape, padding_idx)

    def backward(g, cache):
        indices, shape, padding_idx = cache
        order = np.argsort(indices, kind="stable")
        ranked = indices[order]
        starts = np.flatnonzero(np.diff(ranked, prepend=-1))
        dweight = np.zeros(shape, g.dtype)
        dweight[ranked[starts]] = np.add.reduceat(g.reshape(-1, shape[1])[order], starts)
        if padding_idx is not None:
            dweight[padding_idx] = 0
        return dweight

    return op(forward, backward, like="embedding", dtype="float32")


@correct
def embedding_of_sentences_by_weighted_counts():
    """A look-up for indices of any rank, whose backward is one weighted count of cells."""

    def forward(indices, weight, padding_idx=None):
        words, width = weight.shape
        live = np.ones(indices.shape, bool)
        if padding_idx is not None:
            live = indices != padding_idx % words
        cells = indices[..., None] * width + np.arange(width)
        return weight.take(indices, axis=0), (cells, live, weight.shape)

    def backward(g, cache):
        cells, live, shape = cache
        amounts = np.where(live[..., None], g, 0)
        return np.bincount(cells.ravel(), amounts.ravel(), shape[0] * shape[1]).reshape(shape)

    return op(forward, backward, like="embedding", shapes="index[v](n,t),(v,f)")


@correct
def bag_of_words_averages_its_vectors():
    """The mean vector of each sentence, with loops over the words in both directions."""

    def forward(sentences, table):
        count, length = sentences.shape
        out = np.zeros((count, table.shape[1]))
        for i in range(count):
            for word in sentences[i]:
                out[i] += table[word]
        return out / length, (sentences, table.shape)

    def backward(g, cache):
        sentences, shape = cache
        dtable = np.zeros(shape)
        for i, sentence in enumerate(sentences):
            for word in sentence:
                dtable[word] += g[i] / len(sentence)
        return dtable

    def reference(sentences, table):
        return torch.nn.functional.embedding(sentences, table).mean(1)

    return op(forward, backward, like=reference, shapes="index[v](n,t),(v,f)->(n,f)")
