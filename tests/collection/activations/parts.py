"""Elementwise activations: what the samples share."""

import math

import numpy as np
from torch import nn

from ..registry import op

ROOT_2_OVER_PI = math.sqrt(2 / math.pi)


def elementwise(function, derivative, **keywords):
    """Adapt a function and its derivative, both written for the input."""
    return op(lambda x: (function(x), x), lambda g, x: g * derivative(x), **keywords)


def relu(x):
    return np.maximum(x, 0)


def normal_cdf(x):
    z = -x / math.sqrt(2)
    return 0.5 * np.vectorize(math.erfc, otypes=[z.dtype])(z)


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(ROOT_2_OVER_PI * (x + 0.044715 * x**3)))


def tanh_gelu_prime(x):
    t = np.tanh(ROOT_2_OVER_PI * (x + 0.044715 * x**3))
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * ROOT_2_OVER_PI * (1 + 0.134145 * x * x)


def elu_forward(x, alpha=1.0):
    y = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
    return y, (x, y, alpha)


def prelu(slope_gradient):
    def forward(x, slope):
        return np.maximum(x, 0) + slope * np.minimum(x, 0), (x, slope)

    def backward(g, cache):
        x, slope = cache
        return np.where(x >= 0, g, g * slope), slope_gradient(g, x)

    return op(forward, backward, like=nn.PReLU(4), shapes="(n,4)")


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


def elu(z, alpha):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))
