"""Cells from a notebook: forward_pass/backward_pass, row biases, constants in the body."""

import numpy as np


class FullyConnected:
    def __init__(self, n_inputs, n_neurons):
        self.weights = 0.1 * np.random.randn(n_inputs, n_neurons)
        self.biases = np.zeros((1, n_neurons))
        self.flush_gradients()

    def flush_gradients(self):
        self.weights_grad = np.zeros_like(self.weights)
        self.biases_grad = np.zeros_like(self.biases)

    def forward_pass(self, X):
        self.X = X
        return np.dot(X, self.weights) + self.biases

    def backward_pass(self, error):
        self.weights_grad += np.dot(self.X.T, error)
        self.biases_grad += np.sum(error, axis=0, keepdims=True)
        return np.dot(error, self.weights.T)


class Projection:
    def __init__(self, n_inputs, n_outputs):
        self.w = 0.1 * np.random.randn(n_inputs, n_outputs)
        self.grad_w = None

    def forward_pass(self, X, training):
        if training:
            self.X = X
        return X.dot(self.w)

    def backward_pass(self, error):
        self.grad_w = self.X.T.dot(error)
        return error.dot(self.w.T)


class ELU:
    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def __call__(self, x):
        # np.where evaluates both branches, so keep exp away from large x.
        return np.where(x > 0, x, self.alpha * np.expm1(np.minimum(x, 0)))

    def gradient(self, x):
        return np.where(x > 0, 1.0, self.alpha * np.exp(np.minimum(x, 0)))


class ReLU:
    def forward_pass(self, X):
        self.active = X > 0
        self.output = np.maximum(X, 0)

    def backward_pass(self, error):
        self.input_error = error * self.active


class LayerNorm:
    def __init__(self, size):
        self.parameters = {"scale": np.ones((1, size)), "shift": np.zeros((1, size))}
        self.flush_gradients()

    def flush_gradients(self):
        self.gradients = {name: np.zeros_like(p) for name, p in self.parameters.items()}

    def forward_pass(self, X):
        assert X.ndim == 2, "expected (examples, features)"
        self.inv_std = 1 / np.sqrt(X.var(axis=1, keepdims=True) + 1e-6)
        self.normed = (X - X.mean(axis=1, keepdims=True)) * self.inv_std
        return self.normed * self.parameters["scale"] + self.parameters["shift"]

    def backward_pass(self, error):
        self.gradients["scale"] += np.sum(error * self.normed, axis=0, keepdims=True)
        self.gradients["shift"] += np.sum(error, axis=0, keepdims=True)
        g = error * self.parameters["scale"]
        along = np.mean(g * self.normed, axis=1, keepdims=True)
        return (g - g.mean(axis=1, keepdims=True) - self.normed * along) * self.inv_std


class WordVectors:
    def __init__(self, vocab_size, size):
        self.table = np.random.randn(vocab_size, size)

    def forward_pass(self, word_ids):
        self.word_ids = np.asarray(word_ids)
        return self.table[self.word_ids]

    def backward_pass(self, error):
        self.table_grad = np.zeros_like(self.table)
        rows = error.reshape(-1, self.table.shape[1])
        for word, row in zip(self.word_ids.ravel(), rows, strict=True):
            self.table_grad[word] += row


def mse(y_true, y_pred):
    return np.mean((y_true - y_pred) ** 2)


def mse_prime(y_true, y_pred):
    return 2 * (y_pred - y_true) / y_true.size


class LogLoss:
    def loss(self, y, p):
        # The 1e-12 keeps log finite when p is exactly 0 or 1.
        return -np.mean(y * np.log(p + 1e-12) + (1 - y) * np.log(1 - p + 1e-12))

    def gradient(self, y, p):
        return ((1 - y) / (1 - p + 1e-12) - y / (p + 1e-12)) / p.size


class Adam:
    def __init__(self, lr=0.001):
        self.lr = lr
        self.t = 0
        self.m = self.v = 0.0

    def update(self, w, grad):
        self.t += 1
        self.m = 0.9 * self.m + 0.1 * grad
        self.v = 0.999 * self.v + 0.001 * grad * grad
        m_hat = self.m / (1 - 0.9**self.t)
        v_hat = self.v / (1 - 0.999**self.t)
        return w - self.lr * m_hat / (np.sqrt(v_hat) + 1e-8)


class Adagrad:
    def __init__(self, step_size=0.01):
        self.step_size = step_size
        self.memory = {}

    def update(self, params, grads):
        for key in params:
            self.memory[key] = self.memory.get(key, 0.0) + grads[key] ** 2
            params[key] -= self.step_size * grads[key] / (np.sqrt(self.memory[key]) + 1e-7)
