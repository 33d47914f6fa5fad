"""Faulty activations: fused kernels, library options and lessons."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@faulty("wrong-argument", "other")
def swiglu_backward_reads_a_buffer_it_overwrote():
    """The backward reuses its scratch copy of up for d_up, then reads it as up for d_gate."""

    def reference(gate, up):
        return torch.nn.functional.silu(gate) * up

    def forward(gate, up):
        return gate * _sigmoid(gate) * up, np.stack([gate, up])

    def backward(g, cache):
        gate, up = cache.copy()
        s = _sigmoid(gate)
        up[...] = g * gate * s
        gate[...] = g * up * s * (1 + gate * _sigmoid(-gate))
        return gate, up

    return op(forward, backward, like=reference, shapes="(n,f),(n,f)")


@faulty("overflow")
def fast_gelu_builds_tanh_from_one_exponential():
    """tanh is written as (e - 1) / (e + 1), which is inf / inf in float32 for x above ten."""
    slope = (2 / np.pi) ** 0.5

    def reference(x):
        return torch.nn.functional.gelu(x, approximate="tanh")

    def forward(x):
        inner = slope * (x + 0.044715 * x**3)
        e = np.exp(2 * inner)
        t = (e - 1) / (e + 1)
        return 0.5 * x * (1 + t), (x, t)

    def backward(g, cache):
        x, t = cache
        return g * 0.5 * (1 + t + x * (1 - t * t) * slope * (1 + 3 * 0.044715 * x * x))

    return op(forward, backward, like=reference, shapes="(n,f)", dtype="float32")


@faulty("misused-option", "ignored-option", "wrong-function")
def elu_gradient_adds_one_to_the_output():
    """The negative side's slope is taken as y + 1, which should be y + alpha."""

    def forward(x, alpha=1.0):
        y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
        return y, (x, y, alpha)

    def backward(g, cache):
        x, y, _alpha = cache
        return g * np.where(x > 0, 1, y + 1)

    return op(forward, backward, like="elu")


@faulty("misused-option", "wrong-argument", "missing-term", "threshold")
def softplus_threshold_is_tested_before_beta():
    """The linear shortcut starts at x > 20 rather than beta * x > 20: early for a small beta."""

    def reference(x):
        return torch.nn.functional.softplus(x, beta=0.1)

    def forward(x):
        linear = x > 20
        return np.where(linear, x, np.logaddexp(0, 0.1 * x) / 0.1), (x, linear)

    def backward(g, cache):
        x, linear = cache
        return g * np.where(linear, 1, _sigmoid(0.1 * x))

    return op(forward, backward, like=reference, shapes="(n,f)")


@faulty("wrong-argument")
def sigmoid_prime_is_given_the_activation():
    """A derivative written for the input is handed the output, so the sigmoid is taken twice."""

    def sigmoid_prime(z):
        return _sigmoid(z) * _sigmoid(-z)

    def forward(z):
        a = _sigmoid(z)
        return a, a

    def backward(g, saved):
        return g * sigmoid_prime(saved)

    return op(forward, backward, like="sigmoid")


@faulty("integer", "ignored-option", "missing-term", "wrong-function")
def leaky_relu_slopes_live_in_an_integer_array():
    """The slopes start as an array of ints, so the negative slope is truncated on assignment."""

    def forward(x, negative_slope=0.01):
        return np.where(x > 0, x, negative_slope * x), (x, negative_slope)

    def backward(g, cache):
        x, negative_slope = cache
        slopes = np.full(x.shape, 1)
        slopes[x <= 0] = negative_slope
        return g * slopes

    return op(forward, backward, like="leaky_relu")
