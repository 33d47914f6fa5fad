"""Slips that learners make in the training loop."""

import numpy as np
import torch
from torch import nn

from .further_training import (
    RELU,
    TANH,
    Counts,
    classify,
    data,
    descend,
    gradients,
    network,
    run,
    scalar_loop,
)
from .registry import faulty, training


def loop(compute):
    def train(params, batches):
        for x, y in batches:
            loss, grads = compute(params, x, y)
            params = descend(params, grads)
            yield loss, params, grads

    return train


@faulty("integer", "lost-precision")
def hidden_buffer_takes_the_input_dtype():
    """Activations are stored in an array of the batch's dtype, so integer batches truncate them."""

    def compute(params, x, y):
        def squash(z):
            out = np.empty(z.shape, x.dtype)
            out[:] = np.maximum(z, 0)
            return out

        return gradients(params, x, y, (squash, RELU[1]))

    return run(loop(compute), network(nn.ReLU, Counts), data(dtype="int64"))


@faulty("integer", "lost-precision", "missing-term")
def output_error_written_into_the_one_hot():
    """The error is stored in the integer one-hot array, which truncates it to zero."""

    def loss(z, y):
        value, dz = classify(z, y)
        error = np.eye(3, dtype=y.dtype)[y]
        error[:] = dz * len(z)
        return value, error / len(z)

    train = loop(lambda params, x, y: gradients(params, x, y, loss=loss))
    return run(train, network(nn.Tanh, Counts), data(dtype="int64"))


@faulty("missing-term", "repeated-indices", "factor", "other")
def scalar_graph_overwrites_gradients():
    """A node that is used twice keeps only the last gradient to arrive."""
    return training(scalar_loop(lambda old, new: new), like="xor")


@faulty("size-factor", "factor")
def short_batch_divided_by_the_full_size():
    """The gradient is divided by 8 even when the epoch's last batch has 3 rows."""

    def loss(z, y):
        value, dz = classify(z, y)
        return value, dz * len(z) / 8

    train = loop(lambda params, x, y: gradients(params, x, y, loss=loss))
    return run(train, network(nn.Tanh), data((8, 8, 8, 3) * 3))


@faulty("wrong-function", "wrong-argument")
def tanh_layer_keeps_the_sigmoid_slope():
    """The activation was changed to tanh and its derivative was not."""
    train = loop(lambda params, x, y: gradients(params, x, y, (TANH[0], lambda a: a * (1 - a))))
    return run(train, network(nn.Tanh))


@faulty("labels")
def batch_sorted_by_label_only():
    """The labels are sorted and the inputs stay where they were."""
    return run(loop(lambda params, x, y: gradients(params, x, np.sort(y))), network(nn.Tanh))


@faulty("stale-weights")
def output_layer_steps_during_backward():
    """The hidden error is taken through output weights that have already moved."""

    def train(params, batches):
        w1, b1, w2, b2 = (params[f"{k}.{name}"] for k in "02" for name in ("weight", "bias"))
        for x, y in batches:
            hidden = np.maximum(x @ w1.T + b1, 0)
            loss, delta = classify(hidden @ w2.T + b2, y)
            for w, b, a in (w2, b2, hidden), (w1, b1, x):
                w -= 0.1 * delta.T @ a
                b -= 0.1 * delta.sum(0)
                delta = delta @ w * (a > 0)
            yield loss, params

    return run(train, network(nn.ReLU))


@faulty("leftover-state", "momentum")
def bias_gradients_never_cleared():
    """Only the weight gradients are zeroed between batches."""

    def train(params, batches):
        held = dict.fromkeys(params, 0)
        for x, y in batches:
            loss, grads = gradients(params, x, y)
            held = {name: g + held[name] * name.endswith("bias") for name, g in grads.items()}
            params = descend(params, held)
            yield loss, params

    return run(train, network(nn.Tanh))


@faulty("momentum", "leftover-state", "step-count")
def velocity_rebuilt_each_epoch():
    """The velocity is created inside the epoch loop, so it resets every four batches."""

    def train(params, batches):
        for t, (x, y) in enumerate(batches):
            if t % 4 == 0:
                velocity = dict.fromkeys(params, 0)
            loss, grads = gradients(params, x, y)
            velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
            params = descend(params, velocity)
            yield loss, params, grads

    def rule(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9)

    return run(train, network(nn.Tanh), data((8,) * 4) * 3, rule=rule)
