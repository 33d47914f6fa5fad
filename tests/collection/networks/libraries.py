"""Correct small networks, held to torch modules."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from tests.collection.registry import correct, op


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(34)
        return build()


@correct
def two_layer_network_on_column_examples():
    """A two-layer tanh network that transposes its batch to keep one example in each column."""

    def forward(x, w_hidden, b_hidden, w_out, b_out):
        hidden = np.tanh(np.dot(w_hidden, x.T) + b_hidden.reshape(-1, 1))
        out = np.dot(w_out, hidden) + b_out.reshape(len(w_out), 1)
        return out.T, (x, hidden, w_hidden, w_out)

    def backward(g, cache):
        x, hidden, w_hidden, w_out = cache
        dz = np.dot(w_out.T, g.T) * (1 - hidden**2)
        return dz.T.dot(w_hidden), dz.dot(x), dz.sum(axis=1), hidden.dot(g).T, g.T.sum(axis=-1)

    module = seeded(lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)))
    return op(forward, backward, like=module, shapes="(n,3)->(n,2)")


@correct
def conv_relu_pool_sharing_ties_behind_layers():
    """A convolution, ReLU and max-pool chained from closures, with pooled ties shared evenly."""

    def conv(x, weight, bias):
        patches = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, axis=-1)

        def pull(g):
            flipped = sliding_window_view(np.pad(g, [(0, 0), (0, 0), (1, 1)]), 3, axis=-1)
            dx = np.einsum("nowk,oik->niw", flipped, weight[..., ::-1])
            return dx, np.einsum("now,niwk->oik", g, patches), g.sum((0, 2))

        return np.einsum("niwk,oik->now", patches, weight) + bias[:, None], pull

    def relu(x):
        return np.maximum(x, 0), lambda g: g * (x > 0)

    def pool(x):
        pairs = x.reshape(*x.shape[:-1], -1, 2)
        tied = pairs == pairs.max(-1, keepdims=True)
        return pairs.max(-1), lambda g: ((g / tied.sum(-1))[..., None] * tied).reshape(x.shape)

    def forward(x, weight, bias):
        y, pull = conv(x, weight, bias)
        tape = [pull]
        for stage in relu, pool:
            y, pull = stage(y)
            tape.append(pull)
        return y, tape

    def backward(g, tape):
        for pull in reversed(tape):
            g = pull(g)
        return g

    module = seeded(
        lambda: nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2))
    )
    return op(forward, backward, like=module, shapes="(n,2,2*w)->(n,3,w)")
