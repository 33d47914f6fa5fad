"""Correct small networks, each held to a torch module."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import correct, op


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(30)
        return build()


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@correct
def feed_forward_block_recomputes_its_hidden_tiles():
    """A fused float32 SiLU block that works in tiles and never stores its hidden layer."""
    module = seeded(lambda: nn.Sequential(nn.Linear(4, 10), nn.SiLU(), nn.Linear(10, 3)))

    def hidden_tiles(x, up, up_bias):
        for row in range(0, len(x), 32):
            for unit in range(0, len(up), 4):
                rows, units = slice(row, row + 32), slice(unit, unit + 4)
                yield rows, units, x[rows] @ up[units].T + up_bias[units]

    def forward(x, up, up_bias, down, down_bias):
        y = np.tile(down_bias, (len(x), 1))
        for rows, units, z in hidden_tiles(x, up, up_bias):
            y[rows] += (z * logistic(z)) @ down[:, units].T
        return y, (x, up, up_bias, down)

    def backward(g, cache):
        x, up, up_bias, down = cache
        dx, d_up, d_up_bias, d_down = (np.zeros_like(a) for a in cache)
        for rows, units, z in hidden_tiles(x, up, up_bias):
            dz = (g[rows] @ down[:, units]) * logistic(z) * (1 + z * logistic(-z))
            dx[rows] += dz @ up[units]
            d_up[units] += dz.T @ x[rows]
            d_up_bias[units] += dz.sum(0)
            d_down[:, units] += g[rows].T @ (z * logistic(z))
        return dx, d_up, d_up_bias, d_down, g.sum(0)

    return op(forward, backward, like=module, shapes="(n,4)", dtype="float32")


@correct
def maxout_network_shares_ties_behind_a_linear_layer():
    """Library layers chained into a maxout network that divides a gradient among tied pieces."""

    class Maxout(nn.Module):
        def __init__(self):
            super().__init__()
            self.pieces = nn.Linear(4, 6, bias=False)
            self.head = nn.Linear(2, 3, bias=False)

        def forward(self, x):
            return self.head(self.pieces(x).unflatten(-1, (2, 3)).max(dim=-1).values)

    def project(x, weight):
        def pull(g):
            return g @ weight, g.reshape(-1, g.shape[-1]).T @ x.reshape(-1, x.shape[-1])

        return x @ weight.T, pull

    def best_of_three(x):
        groups = x.reshape(*x.shape[:-1], -1, 3)
        tied = groups == groups.max(-1, keepdims=True)
        shares = tied / tied.sum(-1, keepdims=True)
        return groups.max(-1), lambda g: ((g[..., None] * shares).reshape(x.shape),)

    def forward(x, pieces, head):
        pulls = []
        for function, *params in ((project, pieces), (best_of_three,), (project, head)):
            x, pull = function(x, *params)
            pulls.append(pull)
        return x, pulls

    def backward(g, pulls):
        grads = []
        for pull in reversed(pulls):
            g, *own = pull(g)
            grads = own + grads
        return g, *grads

    return op(forward, backward, like=seeded(Maxout), shapes="(...,n,4)")


@correct
def two_layer_network_on_column_vectors():
    """A learner's ReLU network that turns its examples into columns and back again."""
    module = seeded(lambda: nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2)))

    def forward(x, w1, b1, w2, b2):
        z1 = np.dot(w1, x.T) + b1.reshape(5, 1)
        a1 = np.maximum(0, z1)
        z2 = np.dot(w2, a1) + b2.reshape(2, 1)
        return z2.T, (x, w1, w2, z1, a1)

    def backward(g, cache):
        x, w1, w2, z1, a1 = cache
        dz2 = g.T
        dz1 = np.dot(w2.T, dz2)
        dz1[z1 <= 0] = 0
        return np.dot(w1.T, dz1).T, np.dot(dz1, x), dz1.sum(1), np.dot(dz2, a1.T), dz2.sum(1)

    return op(forward, backward, like=module, shapes="(n,3)")
