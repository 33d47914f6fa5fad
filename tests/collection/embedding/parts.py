"""Embeddings: what the samples share."""

import numpy as np


def scatter(g, cache):
    indices, shape = cache
    grad = np.zeros(shape, g.dtype)
    np.add.at(grad, indices, g)
    return grad


def word_embedding_forward(words, W):
    return W[words], (words, W)
