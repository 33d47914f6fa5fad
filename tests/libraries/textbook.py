"""Notation from the blackboard: examples are columns, Z = W A + b, and dW sits beside W."""

import numpy as np


def sigma(Z):
    # exp only ever sees non-positive numbers, so it cannot overflow.
    E = np.exp(-np.abs(Z))
    return np.where(Z >= 0, 1, E) / (1 + E)


class Affine:
    def __init__(self, n_in, n_out):
        self.W = np.random.randn(n_out, n_in) / np.sqrt(n_in)
        self.b = np.zeros((n_out, 1))

    def forward(self, A):
        assert A.shape[0] == self.W.shape[1], "one example per column"
        self.A = A
        return self.W @ A + self.b

    def backward(self, dZ):
        self.dW = dZ @ self.A.T
        self.db = dZ.sum(axis=1, keepdims=True)
        return self.W.T @ dZ


class Sigmoid:
    def forward(self, Z):
        self.A = sigma(Z)
        return self.A

    def backward(self, dA):
        return dA * self.A * (1 - self.A)


def tanh(z):
    return np.tanh(z)


def tanh_prime(z):
    return 1 - np.tanh(z) ** 2


class Softmax:
    def forward(self, Z):
        E = np.exp(Z - Z.max(axis=0, keepdims=True))
        self.A = E / E.sum(axis=0, keepdims=True)
        return self.A

    def backward(self, dA):
        return self.A * (dA - (dA * self.A).sum(axis=0, keepdims=True))


class BatchNorm:
    def __init__(self, n):
        self.gamma = np.ones((n, 1))
        self.beta = np.zeros((n, 1))
        self.running_mu = np.zeros((n, 1))
        self.running_var = np.ones((n, 1))

    def forward(self, Z):
        mu, var = Z.mean(axis=1, keepdims=True), Z.var(axis=1, keepdims=True)
        self.running_mu = 0.9 * self.running_mu + 0.1 * mu
        self.running_var = 0.9 * self.running_var + 0.1 * var
        self.s = np.sqrt(var + 1e-8)
        self.Z_hat = (Z - mu) / self.s
        return self.gamma * self.Z_hat + self.beta

    def predict(self, Z):
        return self.gamma * (Z - self.running_mu) / np.sqrt(self.running_var + 1e-8) + self.beta

    def backward(self, dY):
        m = dY.shape[1]
        self.dgamma = (dY * self.Z_hat).sum(axis=1, keepdims=True)
        self.dbeta = dY.sum(axis=1, keepdims=True)
        return self.gamma / (m * self.s) * (m * dY - self.dbeta - self.Z_hat * self.dgamma)


class RNNCell:
    def __init__(self, n_x, n_h):
        self.Wx = np.random.randn(n_h, n_x) / np.sqrt(n_x)
        self.Wh = np.random.randn(n_h, n_h) / np.sqrt(n_h)
        self.b = np.zeros((n_h, 1))

    def forward(self, x, h_prev):
        self.x, self.h_prev = x, h_prev
        self.h = np.tanh(self.Wx @ x + self.Wh @ h_prev + self.b)
        return self.h

    def backward(self, dh):
        dz = dh * (1 - self.h**2)
        self.dWx = dz @ self.x.T
        self.dWh = dz @ self.h_prev.T
        self.db = dz.sum(axis=1, keepdims=True)
        return self.Wx.T @ dz, self.Wh.T @ dz


class QuadraticCost:
    @staticmethod
    def value(A, Y):
        return 0.5 * np.sum((A - Y) ** 2)

    @staticmethod
    def derivative(A, Y):
        return A - Y


class SoftmaxCost:
    """Cross-entropy of logits Z against one-hot columns Y."""

    def forward(self, Z, Y):
        assert Z.shape == Y.shape
        S = Z - Z.max(axis=0, keepdims=True)
        log_A = S - np.log(np.exp(S).sum(axis=0, keepdims=True))
        self.A, self.Y = np.exp(log_A), Y
        return -np.sum(Y * log_A) / Y.shape[1]

    def backward(self):
        return (self.A * self.Y.sum(axis=0, keepdims=True) - self.Y) / self.Y.shape[1]


def gradient_descent(theta, dtheta, eta):
    return theta - eta * dtheta


class Momentum:
    """One instance looks after one array."""

    def __init__(self, eta=0.1, mu=0.9):
        self.eta = eta
        self.mu = mu
        self.v = 0.0

    def update(self, theta, dtheta):
        self.v = self.mu * self.v - self.eta * dtheta
        return theta + self.v
