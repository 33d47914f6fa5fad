"""Linear layers: what the samples share."""

import numpy as np

from ..registry import op


def linear_forward(x, weight, bias):
    return x @ weight.T + bias, (x, weight)


def linear_backward(g, cache):
    x, weight = cache
    return g @ weight, g.T @ x, g.sum(axis=0)


def with_bias_gradient(reduce):
    def backward(g, cache):
        return *linear_backward(g, cache)[:2], reduce(g)

    return op(linear_forward, backward, like="linear")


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
