"""Faulty backward passes through the small networks of lessons."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


class _Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(4, 4)

    def forward(self, x):
        return x + torch.tanh(self.inner(x))


@faulty("missing-term")
def residual_block_forgets_its_skip_path():
    """The input's gradient goes through the branch only."""

    def forward(x, weight, bias):
        h = np.tanh(x @ weight.T + bias)
        return x + h, (x, weight, h)

    def backward(g, cache):
        x, weight, h = cache
        dz = g * (1 - h**2)
        return dz @ weight, dz.T @ x, dz.sum(0)

    return op(forward, backward, like=_seeded(_Residual), shapes="(n,4)")


@faulty("wrong-argument", "missing-term", "mask")
def hidden_bias_gradient_is_taken_before_the_relu_mask():
    """The first bias sums the hidden gradient before dead units have been masked out."""

    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))

    def forward(x, w1, b1, w2, b2):
        h = np.maximum(x @ w1.T + b1, 0)
        return h @ w2.T + b2, (x, w1, w2, h)

    def backward(g, cache):
        x, w1, w2, h = cache
        dh = g @ w2
        dz = dh * (h > 0)
        return dz @ w1, dz.T @ x, dh.sum(0), g.T @ h, g.sum(0)

    return op(forward, backward, like=_seeded(build), shapes="(n,3)", dtype="float32")


@faulty("missing-term")
def tied_autoencoder_counts_only_the_decoder():
    """A weight used to encode and to decode has its first gradient replaced by its second."""

    def reference(x, weight):
        return torch.tanh(x @ weight.T) @ weight

    def forward(x, weight):
        code = np.tanh(x @ weight.T)
        return code @ weight, (x, weight, code)

    def backward(g, cache):
        x, weight, code = cache
        dz = g @ weight.T * (1 - code**2)
        grads = {"x": dz @ weight, "weight": dz.T @ x}
        grads["weight"] = code.T @ g
        return grads["x"], grads["weight"]

    return op(forward, backward, like=reference, shapes="(n,f),(h,f)")
