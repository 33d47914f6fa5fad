"""Training loops, each with one fault."""

import math

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, training

RATE = 0.1


def _batches(sizes=(8, 8, 8, 8, 8, 5), spread=1.0):
    rng = np.random.default_rng(5)
    return [(rng.normal(size=(n, 3)), spread * rng.normal(size=(n, 2))) for n in sizes]


def _setup(**changes):
    """Give the arguments for a small tanh network under squared error and plain descent."""
    usual = {
        "like": nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)),
        "loss": nn.functional.mse_loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=RATE),
        "batches": _batches(),
    }
    return usual | changes


def _forward(params, x):
    h = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    return h, h @ params["2.weight"].T + params["2.bias"]


def _backward(params, x, h, d):
    dz = (d @ params["2.weight"]) * (1 - h * h)
    return {"0.weight": dz.T @ x, "0.bias": dz.sum(0), "2.weight": d.T @ h, "2.bias": d.sum(0)}


def _gradients(params, x, y, scale=1.0):
    h, out = _forward(params, x)
    error = out - y
    return (error**2).mean(), _backward(params, x, h, scale * 2 * error / error.size)


def _descend(params, grads, rate=RATE):
    for name, g in grads.items():
        params[name] -= rate * g


def _norm(grads):
    return math.sqrt(sum((g * g).sum() for g in grads))


@faulty("clipping", "factor")
def scaled_gradients_are_clipped_before_unscaling():
    """The norm is measured while the gradients still carry the loss scale."""

    def train(params, batches):
        loss_scale = 128.0
        for x, y in batches:
            value, scaled = _gradients(params, x, y, scale=loss_scale)
            shrink = min(1.0, 1.0 / (_norm(scaled.values()) + 1e-6))
            grads = {name: g * shrink / loss_scale for name, g in scaled.items()}
            _descend(params, grads)
            yield value, params, grads

    return training(train, **_setup(clip=1.0))
