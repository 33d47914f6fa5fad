"""Elementwise activations."""

import math

import numpy as np

from .registry import convention, correct, faulty, op

ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


def elementwise(function, derivative, **keywords):
    """Adapt a function and its derivative, both written for the input."""
    return op(lambda x: (function(x), x), lambda g, x: g * derivative(x), **keywords)


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


def sigmoid_prime(x):
    return sigmoid(x) * sigmoid(-x)


def relu(x):
    return np.maximum(x, 0)


def normal_cdf(x):
    z = -x / math.sqrt(2)
    return 0.5 * np.vectorize(math.erfc, otypes=[z.dtype])(z)


def normal_pdf(x):
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(ROOT_2_OVER_PI * (x + 0.044715 * x**3)))


def tanh_gelu_prime(x):
    t = np.tanh(ROOT_2_OVER_PI * (x + 0.044715 * x**3))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 0.134145 * x * x)


def elu_forward(x, alpha=1.0):
    y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
    return y, (x, y, alpha)


def softplus_forward(x, beta=1.0, threshold=20.0):
    z = beta * x
    linear = z > threshold
    return np.where(linear, x, np.logaddexp(0, z) / beta), (z, linear)


@correct
def sigmoid_through_tanh():
    """Half of one plus tanh(x / 2), with the derivative taken from the output."""

    def forward(x):
        y = 0.5 * (1 + np.tanh(0.5 * x))
        return y, y

    return op(forward, lambda g, y: g * y * (1 - y), like="sigmoid")


@correct
def sigmoid_textbook_float32():
    """The exponential overflows to infinity, whose reciprocal is the right zero."""

    def forward(x):
        with np.errstate(over="ignore"):
            y = 1 / (1 + np.exp(-x))
        return y, y

    return op(forward, lambda g, y: g * (y - y * y), like="sigmoid", dtype="float32")


@correct
def sigmoid_exact_tails():
    """The derivative keeps its relative accuracy in both tails."""
    return elementwise(sigmoid, sigmoid_prime, like="sigmoid")


@correct
def tanh_through_expm1_float32():
    """Built from expm1 of minus twice the magnitude."""

    def tanh(x):
        e = np.expm1(-2 * np.abs(x))
        return np.copysign(e / (e + 2), x)

    return elementwise(tanh, lambda x: 4 * sigmoid_prime(2 * x), like="tanh", dtype="float32")


@correct
def tanh_from_output():
    """The derivative is one minus the squared output."""
    return op(lambda x: (np.tanh(x),) * 2, lambda g, y: g - g * y**2, like="tanh")


@correct
def relu_slope_one_at_zero():
    """The mask is >= 0 on the input: a valid subgradient."""
    return elementwise(relu, lambda x: x >= 0, like="relu")


@correct
def relu_slope_half_at_zero_float32():
    """Written with the absolute value, so the slope at zero is a half."""
    return elementwise(
        lambda x: (x + np.abs(x)) / 2, lambda x: (1 + np.sign(x)) / 2, like="relu", dtype="float32"
    )


@correct
def leaky_relu_by_parts():
    """The sum of a positive and a negative part, with slope one at zero."""

    def forward(x, negative_slope=0.01):
        return relu(x) + negative_slope * np.minimum(x, 0), (x < 0, negative_slope)

    def backward(g, cache):
        negative, slope = cache
        return np.where(negative, slope * g, g)

    return op(forward, backward, like="leaky_relu")


@correct
def elu_from_output():
    """The negative side's derivative is the output plus alpha."""

    def backward(g, cache):
        x, y, alpha = cache
        return np.where(x > 0, g, g * (y + alpha))

    return op(elu_forward, backward, like="elu")


@correct
def gelu_through_erfc():
    """Both forms, chosen by the option; the exact one uses erfc."""

    def forward(x, approximate="none"):
        if approximate == "tanh":
            return tanh_gelu(x), tanh_gelu_prime(x)
        cdf = normal_cdf(x)
        return x * cdf, cdf + x * normal_pdf(x)

    return op(forward, lambda g, slope: g * slope, like="gelu")


@correct
def silu_product_rule_float32():
    """The product rule, term by term."""
    return elementwise(
        lambda x: x * sigmoid(x),
        lambda x: sigmoid(x) + x * sigmoid_prime(x),
        like="silu",
        dtype="float32",
    )


@correct
def softplus_with_threshold():
    """logaddexp below the threshold and the identity above it."""

    def backward(g, cache):
        z, linear = cache
        return np.where(linear, g, g * sigmoid(z))

    return op(softplus_forward, backward, like="softplus")


@faulty("mask")
def relu_mask_on_output():
    """The mask is >= 0 on the output, so it is always true."""
    return op(lambda x: (relu(x),) * 2, lambda g, y: g * (y >= 0), like="relu")


@faulty("mutation")
def relu_forward_in_place():
    """Forward zeroes the negative entries of the caller's array."""

    def forward(x):
        x[x < 0] = 0
        return x, x > 0

    return op(forward, lambda g, mask: g * mask, like="relu")


@faulty("mutation")
def relu_backward_in_place():
    """Backward masks the upstream gradient without copying it."""

    def backward(g, x):
        g[x <= 0] = 0
        return g

    return op(lambda x: (relu(x), x), backward, like="relu")


@faulty("kink", "overflow")
def relu_slope_by_division():
    """The slope is output over input, which is NaN at zero."""
    return elementwise(relu, lambda x: relu(x) / x, like="relu")


@faulty("kink", "mask")
def leaky_relu_no_slope_at_zero():
    """Neither branch covers zero, whose slope falls outside [0.01, 1]."""
    return elementwise(
        lambda x: np.maximum(x, 0.01 * x), lambda x: (x > 0) + 0.01 * (x < 0), like="leaky_relu"
    )


@faulty("wrong-argument")
def sigmoid_derivative_gets_input():
    """y (1 - y) is evaluated at the input."""
    return elementwise(sigmoid, lambda x: x * (1 - x), like="sigmoid")


@faulty("wrong-argument")
def tanh_derivative_gets_output():
    """1 - tanh(x) ** 2 is evaluated at the output."""
    return op(lambda x: (np.tanh(x),) * 2, lambda g, y: g * (1 - np.tanh(y) ** 2), like="tanh")


@faulty("overflow")
def sigmoid_derivative_overflows():
    """The derivative is infinity over infinity below -710."""
    return elementwise(sigmoid, lambda x: np.exp(-x) / (1 + np.exp(-x)) ** 2, like="sigmoid")


@faulty("overflow")
def tanh_from_exponentials_float32():
    """The ratio of exponentials is NaN beyond 89."""

    def forward(x):
        y = (np.exp(x) - np.exp(-x)) / (np.exp(x) + np.exp(-x))
        return y, y

    return op(forward, lambda g, y: g * (1 - y * y), like="tanh", dtype="float32")


@faulty("integer")
def sigmoid_into_buffer_like_input():
    """The result is written to an array of the input's dtype, truncating integer inputs."""

    def forward(x):
        y = np.empty_like(x)
        y[...] = sigmoid(x)
        return y, y

    return op(forward, lambda g, y: g * y * (1 - y), like="sigmoid", shapes="integer(n,f)")


@faulty("misused-option", "factor")
def elu_alpha_twice():
    """The derivative multiplies by alpha although the output already holds it."""

    def backward(g, cache):
        x, y, alpha = cache
        return np.where(x > 0, g, g * alpha * (y + alpha))

    return op(elu_forward, backward, like="elu")


@faulty("wrong-function")
def gelu_mixed_forms():
    """The exact forward is paired with the derivative of the tanh form."""
    return elementwise(lambda x: x * normal_cdf(x), tanh_gelu_prime, like="gelu")


@faulty("missing-term", "wrong-function")
def silu_gate_held_constant():
    """The derivative leaves out the path through the gate."""
    return elementwise(lambda x: x * sigmoid(x), sigmoid, like="silu")


@faulty("clipping")
def softplus_input_clipped():
    """The input is clipped to 500 against overflow, which caps the output."""
    return elementwise(lambda x: np.log1p(np.exp(np.clip(x, -500, 500))), sigmoid, like="softplus")


@faulty("ignored-option")
def leaky_relu_backward_fixed_slope():
    """Forward follows negative_slope; backward always uses 0.01."""

    def forward(x, negative_slope=0.01):
        return np.where(x > 0, x, negative_slope * x), x

    return op(forward, lambda g, x: np.where(x > 0, g, 0.01 * g), like="leaky_relu")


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
