"""Activations with one bug each, from fused kernels, small libraries and lessons."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@faulty("swapped")
def fused_swiglu_stores_its_gradient_halves_in_reverse():
    """SwiGLU on a packed (gate, up) row, whose backward writes (d_up, d_gate)."""

    def reference(x):
        gate, up = x.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up

    def forward(x):
        gate, up = np.split(x, 2, axis=-1)
        return gate * sigmoid(gate) * up, (gate, up)

    def backward(g, cache):
        gate, up = cache
        s = sigmoid(gate)
        d_up = g * gate * s
        d_gate = g * up * s * (1 + gate * sigmoid(-gate))
        return np.concatenate([d_up, d_gate], axis=-1)

    return op(forward, backward, like=reference, shapes="(n,2*f)->(n,f)")


@faulty("overflow")
def another_fast_gelu_builds_tanh_from_one_exponential():
    """Tanh GELU in float32 with tanh as (e - 1) / (e + 1), which is NaN above about x = 10."""
    root, cubic = 0.7978845608028654, 0.044715

    def forward(x):
        e = np.exp(2 * root * (x + cubic * x**3))
        t = (e - 1) / (e + 1)
        return 0.5 * x * (1 + t), (x, t)

    def backward(g, cache):
        x, t = cache
        return g * 0.5 * (1 + t + x * (1 - t * t) * root * (1 + 3 * cubic * x * x))

    return op(forward, backward, like="gelu", options={"approximate": "tanh"}, dtype="float32")


@faulty("threshold", "wrong-argument", "ignored-option", "misused-option")
def softplus_tests_its_threshold_before_scaling_by_beta():
    """Softplus turns linear where x > 20, not where beta * x > 20, too early for a small beta."""

    def forward(x, beta=1.0):
        linear = x > 20
        return np.where(linear, x, np.logaddexp(0, beta * x) / beta), (x, beta, linear)

    def backward(g, cache):
        x, beta, linear = cache
        return np.where(linear, g, g * sigmoid(beta * x))

    return op(forward, backward, like="softplus")


@faulty("wrong-argument", "wrong-function")
def sigmoid_prime_is_handed_the_activation():
    """The derivative is written for the input but is given the output, so it squashes twice."""

    def sigmoid_prime(z):
        return sigmoid(z) * sigmoid(-z)

    def forward(x):
        activation = sigmoid(x)
        return activation, activation

    def backward(g, activation):
        return g * sigmoid_prime(activation)

    return op(forward, backward, like="sigmoid")


@faulty("integer", "missing-term", "lost-precision")
def leaky_slope_is_written_into_an_integer_array():
    """The derivative starts as ones_like(x), so for whole-number inputs the slope becomes 0."""

    def forward(x, negative_slope=0.01):
        return np.where(x > 0, x, negative_slope * x), (x, negative_slope)

    def backward(g, cache):
        x, negative_slope = cache
        slope = np.ones_like(x)
        slope[x <= 0] = negative_slope
        return g * slope

    return op(forward, backward, like="leaky_relu", shapes="integer(n,f)->(n,f)")


@faulty("ignored-option", "missing-term", "wrong-function")
def elu_derivative_adds_one_instead_of_alpha():
    """ELU whose slope on the negative side is y + 1, which holds only for alpha = 1."""

    def forward(x, alpha=1.0):
        y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
        return y, (x, y, alpha)

    def backward(g, cache):
        x, y, _alpha = cache
        return g * np.where(x > 0, 1, y + 1)

    return op(forward, backward, like="elu")


@faulty("mutation")
def relu_backward_zeroes_the_callers_gradient():
    """ReLU whose backward masks the upstream gradient in place, without copying it."""

    def forward(x):
        return np.maximum(x, 0), x <= 0

    def backward(g, off):
        dx = np.asarray(g)
        dx[off] = 0
        return dx

    return op(forward, backward, like="relu")
