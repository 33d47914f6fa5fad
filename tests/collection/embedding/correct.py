"""Embeddings: correct samples."""

import numpy as np

from ..registry import correct, op
from .parts import scatter, word_embedding_forward


@correct
def embedding_with_padding():
    """np.add.at, with the padding row left at zero."""

    def forward(indices, weight, padding_idx=None):
        return np.take(weight, indices, axis=0), (indices, weight.shape, padding_idx)

    def backward(g, cache):
        *lookup_cache, padding_idx = cache
        grad = scatter(g, lookup_cache)
        if padding_idx is not None:
            grad[padding_idx] = 0
        return grad

    return op(forward, backward, like="embedding")


@correct
def embedding_one_hot_product_float32():
    """The lookup is a product with one-hot rows."""

    def forward(indices, weight):
        hot = np.eye(len(weight), dtype=weight.dtype)[indices]
        return hot @ weight, hot.reshape(-1, len(weight))

    return op(
        forward, lambda g, hot: hot.T @ g.reshape(len(hot), -1), like="embedding", dtype="float32"
    )


@correct
def embedding_by_bincount():
    """Repeated rows are added by a weighted count over flat positions."""

    def backward(g, cache):
        indices, (rows, width) = cache
        flat = (indices[..., None] * width + np.arange(width)).ravel()
        return np.bincount(flat, g.ravel(), rows * width).reshape(rows, width)

    return op(lambda i, w: (w.take(i, axis=0), (i, w.shape)), backward, like="embedding")


@correct
def word_embedding_loop():
    """Backward adds one position at a time."""

    def backward(dout, cache):
        words, W = cache
        dW = np.zeros_like(W)
        for position, word in np.ndenumerate(words):
            dW[word] += dout[position]
        return dW

    return op(word_embedding_forward, backward, like="embedding")
