"""Embeddings: faulty samples."""

import numpy as np

from ..registry import faulty, op
from .parts import scatter, word_embedding_forward


def lookup(indices, weight):
    return weight[indices], (indices, weight.shape)


@faulty("repeated-indices")
def embedding_indexed_add():
    """grad[indices] += g keeps one of each repeated index."""

    def backward(g, cache):
        indices, shape = cache
        grad = np.zeros(shape, g.dtype)
        grad[indices] += g
        return grad

    return op(lookup, backward, like="embedding")


@faulty("ignored-option")
def embedding_trains_padding_row():
    """padding_idx is accepted, yet its row still gets a gradient."""

    def forward(indices, weight, padding_idx=None):
        return lookup(indices, weight)

    return op(forward, scatter, like="embedding", options={"padding_idx": 0})


@faulty("lost-precision")
def embedding_gradient_in_a_float32_buffer():
    """The float64 gradient is gathered in float32 and cast back."""

    def backward(g, cache):
        indices, shape = cache
        buffer = np.zeros(shape, np.float32)
        np.add.at(buffer, indices, g)
        return buffer.astype(g.dtype)

    return op(lambda i, w: (w[i], (i, w.shape)), backward, like="embedding")


@faulty("repeated-indices")
def word_embedding_fancy_add():
    """A word that occurs twice is counted once."""

    def backward(dout, cache):
        dW = np.zeros_like(cache[1])
        dW[cache[0]] += dout
        return dW

    return op(word_embedding_forward, backward, like="embedding")
