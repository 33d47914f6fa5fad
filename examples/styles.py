"""Correct code in the styles that people write, knowing nothing of the checker.

docs/checking.md fits each to a check.
"""

import math

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


class Dense:
    def __init__(self, inputs, outputs):
        self.W, self.b = np.random.randn(inputs, outputs), np.zeros((1, outputs))
        self.dW, self.db = np.zeros_like(self.W), np.zeros_like(self.b)

    def forward(self, x):
        self.x = x
        return x @ self.W + self.b

    def backward(self, g):
        self.dW += self.x.T @ g
        self.db += g.sum(0, keepdims=True)
        return g @ self.W.T


class ReLU:
    def forward(self, inputs):
        self.output = np.maximum(inputs, 0)

    def backward(self, dvalues):
        self.dinputs = np.where(self.output > 0, dvalues, 0)


class SelfUpdating:
    def __init__(self, weight, bias):
        self.weight, self.bias = weight, bias

    def forward(self, x):
        self.x, self.y = x, sigmoid(x @ self.weight.T + self.bias)
        return self.y

    def backward(self, g, lr):
        g = g * self.y * (1 - self.y)
        passed_back = g @ self.weight
        self.weight -= lr * g.T @ self.x
        self.bias -= lr * g.sum(0)
        return passed_back

    def learn(self, x, target, lr):
        error = self.forward(x) - target
        self.backward(2 * error / error.size, lr)
        return np.mean(error**2)


class Adagrad:
    def __init__(self, lr=0.01, eps=1e-10):
        self.lr, self.eps, self.total = lr, eps, 0

    def update(self, w, g):
        self.total = self.total + g**2
        return w - self.lr * g / (np.sqrt(self.total) + self.eps)


def descend(params, grads, lr):
    for key in params:
        params[key] -= lr * grads[key]


class ColumnNetwork:
    def __init__(self, weights, biases):
        self.weights, self.biases = weights, biases

    def backprop(self, x, y):
        columns = [x]
        for w, b in zip(self.weights, self.biases):
            columns.append(sigmoid(w @ columns[-1] + b))
        error, shares = columns[-1] - y, []
        signal = 2 * error / len(y)
        for w, below, above in zip(self.weights[::-1], columns[-2::-1], columns[::-1]):
            delta = signal * above * (1 - above)
            shares.insert(0, (delta @ below.T, delta))
            signal = w.T @ delta
        return np.mean(error**2), shares

    def update(self, examples, rate):
        results = [self.backprop(x, y) for x, y in examples]
        for index, shares in enumerate(zip(*(shares for _, shares in results))):
            self.weights[index] -= rate * sum(dw for dw, _ in shares) / len(examples)
            self.biases[index] -= rate * sum(db for _, db in shares) / len(examples)
        return np.mean([loss for loss, _ in results])


class Value:
    def __init__(self, data, slopes=()):
        self.data, self.grad, self.slopes = data, 0.0, slopes

    def __add__(self, other):
        return Value(self.data + other.data, [(self, 1.0), (other, 1.0)])

    def __mul__(self, other):
        return Value(self.data * other.data, [(self, other.data), (other, self.data)])

    def tanh(self):
        y = math.tanh(self.data)
        return Value(y, [(self, 1 - y * y)])

    def backward(self):
        order = {}

        def visit(node):
            if node not in order:
                for parent, _ in node.slopes:
                    visit(parent)
                order[node] = None

        visit(self)
        self.grad = 1.0
        for node in reversed(order):
            for parent, slope in node.slopes:
                parent.grad += node.grad * slope


class Tensor:
    """An autograd of whole arrays, as a course would have you build it."""

    def __init__(self, data, parents=()):
        self.data, self.parents, self.grad = np.asarray(data), parents, None

    def receive(self, g):
        """Adds a share of the gradient, summed over the axes along which it was broadcast."""
        g = g.sum(tuple(range(g.ndim - self.data.ndim)))
        g = g.sum(tuple(i for i, n in enumerate(self.data.shape) if n == 1), keepdims=True)
        self.grad = g if self.grad is None else self.grad + g

    def __add__(self, other):
        return type(self)(self.data + other.data, [(self, lambda g: g), (other, lambda g: g)])

    def __mul__(self, other):
        rules = [(self, lambda g: g * other.data), (other, lambda g: g * self.data)]
        return type(self)(self.data * other.data, rules)

    def __matmul__(self, other):
        rules = [(self, lambda g: g @ other.data.T), (other, lambda g: self.data.T @ g)]
        return type(self)(self.data @ other.data, rules)

    def backward(self):
        order = {}

        def visit(node):
            for parent, _ in node.parents:
                if parent not in order:
                    visit(parent)
            order[node] = None

        visit(self)
        self.grad = np.ones_like(self.data)
        for node in reversed(order):
            for parent, rule in node.parents:
                parent.receive(rule(node.grad))
