"""Elementwise activations: faulty samples."""

import numpy as np
from torch.nn import functional as F

from ..parts import logistic, sigmoid
from ..registry import faulty, op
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
    tanh_gelu_prime,
)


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


@faulty("mask", "missing-term", "wrong-function")
def relu6_gradient_ignores_the_ceiling():
    """The mask is ReLU's, so gradient flows above 6."""

    def forward(x):
        return np.clip(x, 0, 6), x > 0

    return op(forward, lambda g, mask: g * mask, like=F.relu6, shapes="(n,f)->(n,f)")


@faulty("mask", "missing-term")
def prelu_slope_learns_from_every_input():
    """The slope's gradient also counts the positive inputs."""
    return prelu(lambda g, x: (g * x).sum(0))


@faulty("overflow")
def sigmoid_slope_from_raw_exponentials():
    """Forward is stable, but the textbook slope is inf over inf far to the left."""

    def backward(g, x):
        return g * np.exp(-x) / (1 + np.exp(-x)) ** 2

    return op(lambda x: (logistic(x), x), backward, like="sigmoid")


@faulty("wrong-function", "other")
def tanh_slope_with_a_misplaced_bracket():
    """(1 - y) squared in place of 1 - y squared."""
    return op(lambda x: (np.tanh(x),) * 2, lambda g, y: g * (1 - y) ** 2, like="tanh")


@faulty("wrong-argument")
def softplus_slope_of_the_output():
    """The sigmoid is taken of the output, not the input."""
    return op(lambda x: (np.logaddexp(0, x),) * 2, lambda g, y: g * logistic(y), like="softplus")


@faulty("mask", "wrong-argument", "clipping")
def relu_masks_by_the_upstream_sign():
    """ReLU is applied to the gradient itself."""
    return op(lambda x: (np.maximum(x, 0), x), lambda g, x: np.maximum(g, 0), like="relu")


@faulty("overflow")
def elu_blends_with_masks():
    """Both branches are multiplied by masks, so a large input gives zero times inf."""

    def forward(x):
        return (x > 0) * x + (x <= 0) * np.expm1(x), x

    return op(forward, lambda g, x: g * ((x > 0) + (x <= 0) * np.exp(x)), like="elu")


@faulty("mask", "wrong-argument", "wrong-function", "missing-term")
def relu_object_tests_its_output():
    """The mask is `output >= 0`, which holds everywhere."""
    return activation_op(relu, lambda a: a >= 0, "relu", FromOutput)


@faulty("wrong-argument")
def sigmoid_prime_gets_the_activation():
    """A derivative written for the input is handed the output."""
    return activation_op(expit, expit_prime, "sigmoid", FromOutput)


@faulty("misused-option", "factor")
def elu_object_alpha_twice():
    """The negative slope is alpha * (output + alpha)."""

    def forward(x, alpha=1.0):
        def prime(a):
            return np.where(a > 0, 1, alpha * (a + alpha))

        return run(FromOutput(lambda z: elu(z, alpha), prime), x)

    return op(forward, run_back, like="elu")


@faulty("overflow")
def tanh_as_a_ratio():
    """Infinity over infinity for large positive inputs only."""

    def tanh(z):
        return np.expm1(2 * z) / (np.exp(2 * z) + 1)

    return activation_op(tanh, lambda a: 1 - a * a, "tanh", FromOutput)


@faulty("mutation")
def relu_object_zeroes_dvalues():
    """Backward masks the upstream gradient without copying it."""

    class Layer(Activation):
        def backward(self, dvalues):
            self.dinputs = dvalues
            self.dinputs[self.inputs <= 0] = 0

    return activation_op(relu, None, "relu", Layer)


@faulty("lost-precision", "factor", "wrong-function", "other")
def sigmoid_with_typed_e():
    """Euler's number is typed to seven decimals."""

    def sigmoid(z):
        small = 2.7182818 ** -np.abs(z)
        return np.where(z < 0, small, 1) / (1 + small)

    return activation_op(sigmoid, lambda a: a * (1 - a), "sigmoid", FromOutput)


@faulty("lost-precision", "factor", "misused-option")
def leaky_slopes_in_float32():
    """The array of slopes is float32, so negative inputs are off by parts in 1e8."""

    def forward(x, negative_slope=0.01):
        def prime(z):
            slopes = np.ones(z.shape, dtype=np.float32)
            slopes[z <= 0] = negative_slope
            return slopes

        return run(Activation(lambda z: np.where(z > 0, z, negative_slope * z), prime), x)

    return op(forward, run_back, like="leaky_relu")


@faulty("overflow")
def softplus_guard_sized_for_float64():
    """The linear branch starts at 500, but float32 overflows at 89."""

    def softplus(z):
        return np.where(z > 500, z, np.log1p(np.exp(np.minimum(z, 500))))

    return activation_op(softplus, expit, "softplus", dtype="float32")
