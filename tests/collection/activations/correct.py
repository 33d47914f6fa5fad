"""Elementwise activations: correct samples."""

import math

import numpy as np
from torch.nn import functional as F

from ..parts import logistic, sigmoid
from ..registry import correct, op
from .parts import (
    Activation,
    FromOutput,
    activation_op,
    elementwise,
    elu,
    elu_forward,
    expit,
    expit_prime,
    normal_cdf,
    prelu,
    relu,
    run,
    run_back,
    tanh_gelu,
    tanh_gelu_prime,
)


def sigmoid_prime(x):
    return sigmoid(x) * sigmoid(-x)


def normal_pdf(x):
    return np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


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


@correct
def mish_as_a_rational_function():
    """tanh(softplus(x)) is written in the two sigmoids, with no tanh."""

    def forward(x):
        s, c = logistic(x), logistic(-x)
        gate = s * (1 + c) / (1 + c * c)
        return x * gate, gate + x * s * (2 * c / (1 + c * c)) ** 2

    return op(forward, lambda g, slope: g * slope, like=F.mish, shapes="(n,f)->(n,f)")


@correct
def hardtanh_passes_gradient_at_its_corners():
    """At exactly 1 or -1 the slope is 1, where torch picks 0."""

    def forward(x):
        y = np.clip(x, -1, 1)
        return y, y == x

    return op(forward, lambda g, inside: g * inside, like=F.hardtanh, shapes="(n,f)->(n,f)")


@correct
def sigmoid_in_log_space():
    """The value and the slope are both exponentials of log-sigmoids."""

    def backward(g, x):
        return g * np.exp(-np.logaddexp(0, x) - np.logaddexp(0, -x))

    return op(lambda x: (logistic(x), x), backward, like="sigmoid")


@correct
def tanh_from_expm1():
    """A ratio of expm1 terms in float32, with a slope that keeps its tails."""

    def forward(x):
        e = np.expm1(-2 * np.abs(x))
        return np.copysign(e / (2 + e), x), x

    def backward(g, x):
        e = np.exp(-2 * np.abs(x))
        return g * (4 * e / (1 + e) ** 2)

    return op(forward, backward, like="tanh", dtype="float32")


@correct
def softplus_with_no_threshold():
    """Exact everywhere, where torch switches to the identity above 20."""

    def forward(x, beta=1.0):
        return np.maximum(x, 0) + np.log1p(np.exp(-beta * np.abs(x))) / beta, beta * x

    return op(forward, lambda g, z: g * logistic(z), like="softplus")


@correct
def gelu_from_erfc():
    """math.erfc, one number at a time, so the left tail does not cancel."""

    def forward(x):
        cdf = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.flat]).reshape(x.shape)
        return x * cdf, (x, cdf)

    def backward(g, cache):
        x, cdf = cache
        return g * cdf + g * x * np.exp(-x * x / 2) / math.sqrt(math.tau)

    return op(forward, backward, like="gelu")


@correct
def leaky_relu_from_heaviside():
    """One slope array serves both passes; at zero it is halfway between the two sides."""

    def forward(x, negative_slope=0.01):
        slope = np.heaviside(x, 0.5) + negative_slope * np.heaviside(-x, 0.5)
        return slope * x, slope

    return op(forward, lambda g, slope: slope * g, like="leaky_relu")


@correct
def prelu_from_two_halves():
    """A sum of the positive and negative parts, with slope 1 at zero."""
    return prelu(lambda g, x: np.einsum("nc,nc->c", g, np.minimum(x, 0)))


@correct
def sigmoid_object():
    """The derivative is the product of the two tails."""
    return activation_op(expit, expit_prime, "sigmoid")


@correct
def tanh_object_float32():
    """The derivative is taken from the output, in float32."""
    return activation_op(np.tanh, lambda a: 1 - a * a, "tanh", FromOutput, dtype="float32")


@correct
def relu_object_heaviside():
    """The slope at zero is one half."""
    return activation_op(relu, lambda z: np.heaviside(z, 0.5), "relu")


@correct
def swish_object():
    """SiLU by the product rule."""
    return activation_op(lambda z: z * expit(z), lambda z: expit(z) + z * expit_prime(z), "silu")


@correct
def elu_object():
    """Alpha reaches the layer through its constructor."""

    def forward(x, alpha=1.0):
        def prime(z):
            return np.where(z > 0, 1, alpha * np.exp(np.minimum(z, 0)))

        return run(Activation(lambda z: elu(z, alpha), prime), x)

    return op(forward, run_back, like="elu")
