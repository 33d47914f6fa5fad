"""Linear layers: sound samples that depart from torch's defaults."""

import numpy as np

from ..registry import convention, op
from .parts import Dense, with_bias_gradient


@convention
def linear_weights_in_out():
    """Weights are (in, out)."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight.T, x.T @ g, g.sum(0)

    return op(lambda x, w, b: (x @ w + b, (x, w)), backward, like="linear")


@convention
def linear_bias_row():
    """The bias is (1, out)."""
    return with_bias_gradient(lambda g: g.sum(axis=0, keepdims=True))


@convention
def linear_examples_as_columns():
    """Inputs are (in, batch) and outputs (out, batch)."""

    def backward(g, cache):
        x, weight = cache
        return weight.T @ g, g @ x.T, g.sum(1)

    return op(lambda x, w, b: (w @ x + b[:, None], (x, w)), backward, like="linear")


@convention
def linear_in_out_with_bias_row():
    """Weights are (in, out) and the bias is (1, out)."""

    def backward(g, cache):
        x, weight = cache
        return np.dot(g, weight.T), np.dot(x.T, g), np.sum(g, axis=0, keepdims=True)

    return op(lambda x, w, b: (np.dot(x, w) + b, (x, w)), backward, like="linear")


@convention
def linear_in_out_with_a_row_bias():
    """Weights are (in, out) and the bias is (1, out)."""

    def backward(g, cache):
        x, weight = cache
        return g @ weight.T, x.T @ g, g.sum(0, keepdims=True)

    return op(lambda x, w, b: (x @ w + b[0, :][None], (x, w)), backward, like="linear")


@convention
def linear_on_columns():
    """Examples are columns, and so is the bias."""

    def backward(dZ, cache):
        A, W = cache
        return W.T @ dZ, dZ @ A.T, dZ.sum(axis=1, keepdims=True)

    return op(lambda A, W, b: (W @ A + b.reshape(-1, 1), (A, W)), backward, like="linear")


@convention
def dense_in_out_with_row_bias():
    """Weights are (in, out) and the bias is (1, out)."""

    def forward(x, weight, bias):
        layer = Dense(weight, bias.reshape(1, -1))
        return layer.forward(x), layer

    def backward(g, layer):
        layer.zero_grad()
        return layer.backward(g), layer.dW, layer.db

    return op(forward, backward, like="linear")
