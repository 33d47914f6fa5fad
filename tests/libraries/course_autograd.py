"""A small reverse-mode tensor, as built in a course, and ten functions on top of it."""

import numpy as np


def unbroadcast(grad, shape):
    grad = grad.sum(axis=tuple(range(grad.ndim - len(shape))))
    return grad.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def lift(value):
    return value if isinstance(value, Tensor) else Tensor(value)


class Tensor:
    def __init__(self, data, requires_grad=False, parents=()):
        self.data = np.array(data, dtype=np.float64)
        self.parents = [(t, rule) for t, rule in parents if t.requires_grad]
        self.requires_grad = requires_grad or bool(self.parents)
        self.grad = None

    @property
    def shape(self):
        return self.data.shape

    def zero_grad(self):
        self.grad = None

    def backward(self, grad=None):
        assert self.requires_grad, "this tensor is not part of a graph"
        if grad is None:
            assert self.data.size == 1, "only a scalar has an implicit gradient"
            grad = np.ones(self.shape)
        order, seen = [], set()

        def visit(node):
            if id(node) not in seen:
                seen.add(id(node))
                for parent, _ in node.parents:
                    visit(parent)
                order.append(node)

        visit(self)
        pending = {id(self): lift(grad).data.copy()}
        for node in reversed(order):
            g = pending.pop(id(node))
            if not node.parents:
                node.grad = g if node.grad is None else node.grad + g
            for parent, rule in node.parents:
                part = unbroadcast(np.asarray(rule(g)), parent.shape)
                pending[id(parent)] = pending.get(id(parent), 0.0) + part

    def __add__(self, other):
        other = lift(other)
        return Tensor(self.data + other.data, parents=[(self, lambda g: g), (other, lambda g: g)])

    def __mul__(self, other):
        other = lift(other)
        rules = [(self, lambda g: g * other.data), (other, lambda g: g * self.data)]
        return Tensor(self.data * other.data, parents=rules)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self):
        return self * -1.0

    def __sub__(self, other):
        return self + -lift(other)

    def __pow__(self, power):
        rule = (self, lambda g: g * power * self.data ** (power - 1))
        return Tensor(self.data**power, parents=[rule])

    def __matmul__(self, other):
        assert self.data.ndim >= 2 and other.data.ndim >= 2, "matmul takes matrices"
        rules = [
            (self, lambda g: g @ other.data.swapaxes(-1, -2)),
            (other, lambda g: self.data.swapaxes(-1, -2) @ g),
        ]
        return Tensor(self.data @ other.data, parents=rules)

    def exp(self):
        out = np.exp(self.data)
        return Tensor(out, parents=[(self, lambda g: g * out)])

    def log(self):
        return Tensor(np.log(self.data), parents=[(self, lambda g: g / self.data)])

    def sigmoid(self):
        out = np.exp(-np.logaddexp(0, -self.data))
        return Tensor(out, parents=[(self, lambda g: g * out * (1 - out))])

    def sum(self, axis=None, keepdims=False):
        def rule(g):
            if axis is not None and not keepdims:
                g = np.expand_dims(g, axis)
            return np.broadcast_to(g, self.shape)

        return Tensor(self.data.sum(axis=axis, keepdims=keepdims), parents=[(self, rule)])

    def mean(self, axis=None, keepdims=False):
        total = self.sum(axis, keepdims)
        return total * (total.data.size / self.data.size)


def add(a, b):
    return a + b


def multiply(a, b):
    return a * b


def matmul(a, b):
    return a @ b


def square(x):
    return x * x


def swish(x):
    return x * x.sigmoid()


def linear(x, weight, bias):
    return x @ weight + bias


def log_softmax(x, axis=-1):
    # The shift cancels, so it can stay outside the graph.
    shifted = x - x.data.max(axis=axis, keepdims=True)
    return shifted - shifted.exp().sum(axis, keepdims=True).log()


def layer_norm(x, gain, bias, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * (variance + eps) ** -0.5 * gain + bias


def softmax_loss(logits, y_one_hot):
    assert logits.shape == y_one_hot.shape, "targets must be one-hot"
    return -(log_softmax(logits) * y_one_hot).sum(-1).mean()


def mse_loss(prediction, target):
    error = prediction - target
    return (error * error).mean()
