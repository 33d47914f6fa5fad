"""The layers, each a pure pair.

forward(x, *parameters) -> (output, cache) keeps what the derivative needs.
backward(upstream, cache) turns dL/d(output) into dL/d(each input) by the chain rule.
To save work, a network may tell it that dx is not needed, and where to write the rest (`out`).

Arrays are (batch, features). Any axes before those hold independent copies of a network.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Op(NamedTuple):
    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., Any]


class LinearCache(NamedTuple):
    x: Array  # (batch, in)
    weight: Array  # (out, in)
    has_bias: bool


class OutputCache(NamedTuple):
    y: Array  # these derivatives are simplest in terms of the output


def linear(x: Array, weight: Array, bias: Array | None = None) -> tuple[Array, LinearCache]:
    """y = x Wᵀ + b"""
    y = x @ weight.mT
    if bias is not None:
        y += bias[..., None, :]
    return y, LinearCache(x, weight, bias is not None)


def linear_backward(
    upstream: Array, cache: LinearCache, needs_x: bool = True, out: Sequence[Any] = (None, None)
) -> tuple[Any, ...]:
    """dx = g W, dW = gᵀ x, db = Σ g: all examples use the same parameters, so their shares add."""
    grad_x = upstream @ cache.weight if needs_x else None
    grad_weight = np.matmul(upstream.mT, cache.x, out=out[0])
    if not cache.has_bias:
        return grad_x, grad_weight
    return grad_x, grad_weight, np.add.reduce(upstream, axis=-2, out=out[1])


def identity(x: Array) -> tuple[Array, OutputCache]:
    return x, OutputCache(x)


def identity_backward(upstream: Array, cache: OutputCache) -> Array:
    return upstream


def step(x: Array) -> tuple[Array, OutputCache]:
    """y = 1 where x > 0, else 0"""
    y = (x > 0).astype(x.dtype)
    return y, OutputCache(y)


def step_backward(upstream: Array, cache: OutputCache) -> Array:
    """Flat on both sides, so nothing flows back: this is why the perceptron needs its own rule."""
    return np.zeros_like(upstream)


def sigmoid(x: Array) -> tuple[Array, OutputCache]:
    """y = 1 / (1 + e⁻ˣ) = eˣ / (eˣ + 1)"""
    # y rounds to 1 from x = 37 on, so the cap changes no result and eˣ cannot overflow.
    exp = np.exp(np.minimum(x, 40.0))
    y = exp / (exp + 1.0)
    return y, OutputCache(y)


def sigmoid_backward(upstream: Array, cache: OutputCache) -> Array:
    """dy/dx = y (1 - y)"""
    slope: Array = cache.y * (1.0 - cache.y)
    return upstream * slope


def tanh(x: Array) -> tuple[Array, OutputCache]:
    y = np.tanh(x)
    return y, OutputCache(y)


def tanh_backward(upstream: Array, cache: OutputCache) -> Array:
    """dy/dx = 1 - y²"""
    slope: Array = 1.0 - cache.y * cache.y
    return upstream * slope


def relu(x: Array) -> tuple[Array, OutputCache]:
    """y = max(x, 0)"""
    y = np.maximum(x, 0.0)
    return y, OutputCache(y)


def relu_backward(upstream: Array, cache: OutputCache) -> Array:
    """dy/dx = 1 where the unit fired, else 0. At the kink torch takes 0, and so do we."""
    return upstream * (cache.y > 0.0)


def log_softmax(x: Array) -> tuple[Array, OutputCache]:
    """yᵢ = xᵢ - log Σⱼ exp(xⱼ)"""
    # Shifting a row changes nothing, and with its maximum at 0 exp cannot overflow.
    shifted = x - x.max(axis=-1, keepdims=True)
    y = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return y, OutputCache(y)


def log_softmax_backward(upstream: Array, cache: OutputCache) -> Array:
    """dxᵢ = gᵢ - exp(yᵢ) Σⱼ gⱼ"""
    gradient: Array = upstream - np.exp(cache.y) * upstream.sum(axis=-1, keepdims=True)
    return gradient


def softmax(x: Array) -> tuple[Array, OutputCache]:
    """yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ)"""
    y = np.exp(log_softmax(x)[0])
    return y, OutputCache(y)


def softmax_backward(upstream: Array, cache: OutputCache) -> Array:
    """dxᵢ = yᵢ (gᵢ - Σⱼ gⱼ yⱼ): each input moves every output of its row."""
    gradient: Array = cache.y * (upstream - (upstream * cache.y).sum(axis=-1, keepdims=True))
    return gradient


LINEAR = Op(linear, linear_backward)
ACTIVATIONS = {
    "identity": Op(identity, identity_backward),
    "step": Op(step, step_backward),
    "sigmoid": Op(sigmoid, sigmoid_backward),
    "tanh": Op(tanh, tanh_backward),
    "relu": Op(relu, relu_backward),
    "softmax": Op(softmax, softmax_backward),
    "log-softmax": Op(log_softmax, log_softmax_backward),
}
