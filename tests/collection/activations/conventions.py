"""Elementwise activations: sound samples that depart from torch's defaults."""

import numpy as np

from ..parts import sigmoid
from ..registry import convention, op
from .parts import activation_op, elementwise, tanh_gelu, tanh_gelu_prime


@convention
def leaky_relu_slope_one_fifth():
    """The negative slope is 0.2."""
    return elementwise(
        lambda x: np.where(x > 0, x, 0.2 * x),
        lambda x: np.where(x > 0, 1.0, 0.2),
        like="leaky_relu",
    )


@convention
def gelu_tanh_form():
    """The tanh approximation, with its own derivative."""
    return elementwise(tanh_gelu, tanh_gelu_prime, like="gelu")


@convention
def sigmoid_promoted():
    """A float32 input is computed and returned in float64."""

    def forward(x):
        y = sigmoid(np.asarray(x, dtype=float))
        return y, y

    return op(forward, lambda g, y: g * y * (1 - y), like="sigmoid", dtype="float32")


@convention
def leaky_relu_with_slope_three_tenths():
    """The slope is fixed at 0.3."""

    def forward(x):
        return np.maximum(x, 0.3 * x), x > 0

    return op(forward, lambda g, up: np.where(up, g, 0.3 * g), like="leaky_relu")


@convention
def leaky_fifth_promoted():
    """The slope is 0.2, and float32 is promoted to float64."""

    def slopes(z):
        return np.where(z > 0, 1.0, 0.2)

    return activation_op(lambda z: z * slopes(z), slopes, "leaky_relu", dtype="float32")


@convention
def gelu_object_tanh_form():
    """GELU's tanh form with its exact derivative."""
    c = (2 / np.pi) ** 0.5

    def gate(z):
        return np.tanh(c * (z + 0.044715 * z**3))

    def prime(z):
        return (1 + gate(z) + z * (1 - gate(z) ** 2) * c * (1 + 3 * 0.044715 * z**2)) / 2

    return activation_op(lambda z: z * (1 + gate(z)) / 2, prime, "gelu")
