"""Layers that select: embedding and dropout."""

import numpy as np

from .registry import convention, correct, faulty, op


def lookup(indices, weight):
    return weight[indices], (indices, weight.shape)


def scatter(g, cache):
    indices, shape = cache
    grad = np.zeros(shape, g.dtype)
    np.add.at(grad, indices, g)
    return grad


def inverted_dropout():
    """Return a right forward with a generator of its own; the cache is (mask, scale)."""
    rng = np.random.default_rng(0)

    def forward(x, p=0.5, training=True):
        if not training:
            return x.copy(), (True, 1.0)
        keep = rng.random(x.shape) >= p
        scale = 1 / (1 - p) if p < 1 else 0.0
        return x * keep * scale, (keep, scale)

    return forward


def dropout_backward(g, cache):
    keep, scale = cache
    return g * keep * scale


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
def dropout_inverted():
    """A uniform draw, with the survivors scaled up in training."""
    return op(inverted_dropout(), dropout_backward, like="dropout")


@correct
def dropout_binomial_float32():
    """A binomial mask, divided by the keep probability."""
    rng = np.random.default_rng(1)

    def forward(x, p=0.5, training=True):
        keep = 1 - p if training else 1.0
        mask = rng.binomial(1, keep, x.shape).astype(np.float32) / (keep or 1.0)
        return x * mask, mask

    return op(forward, lambda g, mask: g * mask, like="dropout", dtype="float32")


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


@faulty("mask")
def dropout_backward_unmasked():
    """Backward scales the gradient but does not mask it."""
    return op(inverted_dropout(), lambda g, cache: g * cache[1], like="dropout")


@faulty("factor", "ignored-option", "mask")
def dropout_backward_unscaled():
    """Backward masks the gradient but does not scale it."""
    return op(inverted_dropout(), lambda g, cache: g * cache[0], like="dropout")


@faulty("misused-option", "factor")
def dropout_rescaled_by_one_over_p():
    """Survivors are divided by the probability of dropping."""
    rng = np.random.default_rng(2)

    def forward(x, p=0.5, training=True):
        cache = (rng.random(x.shape) >= p, 1 / p) if training and p else (True, 1.0)
        return x * cache[0] * cache[1], cache

    return op(forward, dropout_backward, like="dropout")


@faulty("misused-option", "mask")
def dropout_keeps_with_probability_p():
    """The comparison is reversed, so a share p survives."""
    rng = np.random.default_rng(3)

    def forward(x, p=0.5, training=True):
        mask = (rng.random(x.shape) < p) / (1 - p) if training and 0 < p < 1 else 1.0
        return x * mask, mask

    return op(forward, lambda g, mask: g * mask, like="dropout")


@faulty("mask", "shape")
def dropout_mask_shared_by_rows():
    """One mask over the features serves the whole batch."""
    draw = inverted_dropout()

    def forward(x, p=0.5, training=True):
        _, (keep, scale) = draw(x[0], p, training)
        return x * keep * scale, (keep, scale)

    return op(forward, dropout_backward, like="dropout")


@convention
def dropout_scaled_at_test_time():
    """Training only masks; evaluation multiplies by the keep probability."""
    rng = np.random.default_rng(4)

    def forward(x, p=0.5, training=True):
        factor = rng.random(x.shape) >= p if training else 1 - p
        return x * factor, factor

    return op(forward, lambda g, factor: g * factor, like="dropout")
