"""Small networks with a handwritten backward, each with one fault."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, op


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return torch.relu(x + self.down(torch.tanh(self.up(x))))


@faulty("wrong-argument", "wrong-function")
def hidden_slope_applies_the_sigmoid_twice():
    """The sigmoid's derivative is evaluated at the activation instead of the weighted sum."""

    def slope(z):
        return sigmoid(z) * sigmoid(-z)

    def forward(x, w1, b1, w2, b2):
        z = x @ w1.T + b1
        a = sigmoid(z)
        return a @ w2.T + b2, (x, z, a, w1, w2)

    def backward(g, cache):
        x, _, a, w1, w2 = cache
        dz = g @ w2 * slope(a)
        return dz @ w1, dz.T @ x, dz.sum(0), g.T @ a, g.sum(0)

    net = nn.Sequential(nn.Linear(3, 5), nn.Sigmoid(), nn.Linear(5, 2))
    return op(forward, backward, like=net, shapes="(n,3)->(n,2)")


@faulty("missing-term", "ignored-upstream", "wrong-argument", "mask")
def skip_path_bypasses_the_final_relu():
    """The skip connection takes the upstream gradient from before the closing ReLU's mask."""

    def forward(x, w1, b1, w2, b2):
        h = np.tanh(x @ w1.T + b1)
        y = np.maximum(x + (h @ w2.T + b2), 0)
        return y, (x, h, y > 0, w1, w2)

    def backward(g, cache):
        x, h, active, w1, w2 = cache
        ds = g * active
        dz = ds @ w2 * (1 - h**2)
        return g + dz @ w1, dz.T @ x, dz.sum(0), ds.T @ h, ds.sum(0)

    return op(forward, backward, like=Residual(), shapes="(n,4)->(n,4)")


@faulty("missing-term")
def tied_autoencoder_keeps_one_use_of_its_weight():
    """The encoder's weight gradient replaces the decoder's instead of adding to it."""

    def forward(x, w):
        code = np.tanh(x @ w.T)
        return code @ w, (x, w, code)

    def backward(g, cache):
        x, w, code = cache
        grads = {"w": code.T @ g}
        dz = g @ w.T * (1 - code**2)
        grads["w"] = dz.T @ x
        return dz @ w, grads["w"]

    def autoencoder(x, w):
        return torch.tanh(x @ w.T) @ w

    return op(forward, backward, like=autoencoder, shapes="(n,f),(h,f)->(n,f)")


@faulty("leftover-state", "wrong-argument")
def shared_activation_object_forgets_its_first_use():
    """One tanh object serves both hidden layers, so the first layer uses the second's output."""

    class Tanh:
        def forward(self, z):
            self.y = np.tanh(z)
            return self.y

        def backward(self, g):
            return g * (1 - self.y**2)

    def forward(x, w1, b1, w2, b2):
        first, second = [Tanh()] * 2
        h = first.forward(x @ w1.T + b1)
        return second.forward(h @ w2.T + b2), (x, h, w1, w2, first, second)

    def backward(g, cache):
        x, h, w1, w2, first, second = cache
        d2 = second.backward(g)
        d1 = first.backward(d2 @ w2)
        return d1 @ w1, d1.T @ x, d1.sum(0), d2.T @ h, d2.sum(0)

    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh())
    return op(forward, backward, like=net, shapes="(n,3)->(n,4)")
