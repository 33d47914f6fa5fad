"""Layer objects that keep their state in attributes, behind hand-written adapters."""

import numpy as np

from .registry import convention, correct, faulty, op


class Dense:
    """Weights are (in, out), and gradients accumulate until `zero_grad`."""

    def __init__(self, W, b):
        self.W, self.b = W, b
        self.zero_grad()

    def zero_grad(self):
        self.dW, self.db = np.zeros_like(self.W), np.zeros_like(self.b)

    def forward(self, inputs):
        self.inputs = inputs
        return inputs.dot(self.W) + self.b

    def backward(self, grad):
        self.dW = self.dW + self.weight_gradient(grad)
        self.db = self.db + self.bias_gradient(grad)
        return self.input_gradient(grad)

    def weight_gradient(self, grad):
        return self.inputs.T.dot(grad)

    def bias_gradient(self, grad):
        return grad.sum(axis=0)

    def input_gradient(self, grad):
        return grad.dot(self.W.T)


def dense_op(cls, **keywords):
    def forward(x, weight, bias):
        layer = cls(weight.T, bias)
        return layer.forward(x), layer

    def backward(g, layer):
        layer.zero_grad()
        return layer.backward(g), layer.dW.T, layer.db

    return op(forward, backward, like="linear", **keywords)


@correct
def dense_object():
    """The adapter transposes the weights both ways."""
    return dense_op(Dense)


@correct
def dense_object_float32_wide():
    """A float32 layer with 784 inputs."""
    return dense_op(Dense, dtype="float32", shapes="(n,784),(o,784),(o)")


@correct
def dense_backward_also_updates():
    """Backward takes a descent step, from which the adapter recovers the gradients."""

    class Learner(Dense):
        def backward(self, grad, rate):
            below = self.input_gradient(grad)
            self.W_change = -rate * self.weight_gradient(grad)
            self.b_change = -rate * self.bias_gradient(grad)
            self.W, self.b = self.W + self.W_change, self.b + self.b_change
            return below

    def forward(x, weight, bias):
        return Learner(weight.T, bias).forward(x), (x, weight, bias)

    def backward(g, cache):
        layer = Learner(cache[1].T, cache[2])
        layer.forward(cache[0])
        return layer.backward(g, 1.0), -layer.W_change.T, -layer.b_change

    return op(forward, backward, like="linear")


@faulty("shape", "missing-term")
def dense_bias_gradient_per_row():
    """The bias gradient keeps one row per example."""

    class Layer(Dense):
        def bias_gradient(self, grad):
            return grad

    return dense_op(Layer)


@faulty("transpose")
def dense_square_without_transpose():
    """The input gradient lacks its transpose, which square weights let through."""

    class Layer(Dense):
        def input_gradient(self, grad):
            return grad.dot(self.W)

    return dense_op(Layer, shapes="(n,f),(f,f),(f)")


@faulty("leftover-state")
def dense_zero_grad_forgets_bias():
    """Clearing the gradients leaves the bias gradient of the last call."""

    class Layer(Dense):
        db = 0

        def zero_grad(self):
            self.dW = np.zeros_like(self.W)

    return dense_op(Layer)


@faulty("lost-precision")
def dense_saves_inputs_as_float32():
    """Inputs are kept for backward in float32."""

    class Layer(Dense):
        def forward(self, inputs):
            out = super().forward(inputs)
            self.inputs = inputs.astype(np.float32)
            return out

    return dense_op(Layer)


@faulty("missing-term", "dropped-batch", "other")
def dense_blocks_lose_the_tail():
    """Above 64 rows the weight gradient is summed in blocks, without the last partial one."""

    class Layer(Dense):
        def weight_gradient(self, grad):
            starts = [64 * k for k in range(max(1, len(grad) // 64))]
            return sum(self.inputs[s : s + 64].T.dot(grad[s : s + 64]) for s in starts)

    return dense_op(Layer)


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


class Activation:
    """A function and its derivative of the input; methods set attributes and return nothing."""

    def __init__(self, function, prime):
        self.function, self.prime = function, prime

    def forward(self, inputs):
        self.inputs, self.output = inputs, self.function(inputs)

    def backward(self, dvalues):
        self.dinputs = dvalues * self.prime(self.inputs)


def run(layer, x):
    layer.forward(x)
    return layer.output, layer


def run_back(g, layer):
    layer.backward(g)
    return layer.dinputs


def activation_op(function, prime, like, cls=Activation, **keywords):
    return op(lambda x: run(cls(function, prime), x), run_back, like=like, **keywords)


class FromOutput(Activation):
    def backward(self, dvalues):
        self.dinputs = dvalues * self.prime(self.output)


def expit(z):
    small = np.exp(-np.abs(z))
    return np.where(z < 0, small, 1) / (1 + small)


def expit_prime(z):
    return expit(z) * expit(-z)


def relu(z):
    return np.maximum(z, 0)


def elu(z, alpha):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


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
