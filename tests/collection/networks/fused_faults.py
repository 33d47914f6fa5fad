"""Small networks checked against torch modules, each with one bug."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, op


def _sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@faulty("wrong-argument", "wrong-function")
def perceptron_feeds_activations_to_a_derivative_of_inputs():
    """The tanh derivative expects the pre-activation and is handed the activation."""

    def tanh_slope(z):
        return 1 - np.tanh(z) ** 2

    def forward(x, w1, b1, w2, b2):
        z = x @ w1.T + b1
        hidden = np.tanh(z)
        return hidden @ w2.T + b2, (x, w1, w2, z, hidden)

    def backward(g, cache):
        x, w1, w2, _z, hidden = cache
        dz = g @ w2 * tanh_slope(hidden)
        return dz @ w1, dz.T @ x, dz.sum(0), g.T @ hidden, g.sum(0)

    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    return op(forward, backward, like=net, shapes="(n,3)->(n,2)")


@faulty("missing-term", "accumulation")
def layer_used_twice_keeps_one_of_its_weight_gradients():
    """The tape assigns the shared weight's gradient at each use instead of adding to it."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = nn.Linear(4, 4)

        def forward(self, x):
            return torch.tanh(self.shared(torch.tanh(self.shared(x))))

    def forward(x, weight, bias):
        tape = []
        for _ in range(2):
            y = np.tanh(x @ weight.T + bias)
            tape.append((x, y))
            x = y
        return x, (tape, weight)

    def backward(g, cache):
        tape, weight = cache
        dw, db = 0, 0
        for x, y in reversed(tape):
            dz = g * (1 - y**2)
            dw = dz.T @ x
            db = db + dz.sum(0)
            g = dz @ weight
        return g, dw, db

    return op(forward, backward, like=Twice(), shapes="(n,4)->(n,4)")


@faulty("missing-term", "wrong-argument", "wrong-function")
def fused_feed_forward_recomputes_without_its_bias():
    """The backward rebuilds the pre-activation for the SiLU slope and forgets the bias."""

    def forward(x, w1, b1, w2, b2):
        z = x @ w1.T + b1
        hidden = z * _sigmoid(z)
        return hidden @ w2.T + b2, (x, w1, b1, w2, hidden)

    def backward(g, cache):
        x, w1, _b1, w2, hidden = cache
        again = x @ w1.T
        dz = g @ w2 * _sigmoid(again) * (1 + again * _sigmoid(-again))
        return dz @ w1, dz.T @ x, dz.sum(0), g.T @ hidden, g.sum(0)

    net = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 4))
    return op(forward, backward, like=net, shapes="(n,4)->(n,4)")


@faulty("missing-term", "wrong-argument", "ignored-upstream", "wrong-function")
def residual_skip_bypasses_the_closing_activation():
    """In tanh(x + f(x)), the skip path gets the upstream gradient without the tanh slope."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(4, 6), nn.Linear(6, 4)

        def forward(self, x):
            return torch.tanh(x + self.outer(torch.tanh(self.inner(x))))

    def forward(x, w1, b1, w2, b2):
        hidden = np.tanh(x @ w1.T + b1)
        y = np.tanh(x + hidden @ w2.T + b2)
        return y, (x, w1, w2, hidden, y)

    def backward(g, cache):
        x, w1, w2, hidden, y = cache
        dsum = g * (1 - y**2)
        dz = dsum @ w2 * (1 - hidden**2)
        return g + dz @ w1, dz.T @ x, dz.sum(0), dsum.T @ hidden, dsum.sum(0)

    return op(forward, backward, like=Block(), shapes="(n,4)->(n,4)")
