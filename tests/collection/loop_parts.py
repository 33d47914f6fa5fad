"""A correct multilayer perceptron, and small problems, for the training loops to share."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from .registry import training


def sigmoid(z):
    e = np.exp(-np.abs(z))
    return np.where(z >= 0, 1, e) / (1 + e)


# Each activation comes with its slope, as a function of its output.
SIGMOID = (sigmoid, lambda a: a * (1 - a))
TANH = (np.tanh, lambda a: 1 - a * a)
RELU = (lambda z: np.maximum(z, 0), lambda a: a > 0)


# Each loss takes the last layer's z, and returns its value and its gradient for z.
def sigmoid_squared_error(z, y):
    p = sigmoid(z)
    return np.mean((p - y) ** 2), 2 * (p - y) * p * (1 - p) / p.size


def sigmoid_cross_entropy(z, y):
    losses = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
    return losses.mean(), (sigmoid(z) - y) / z.size


def log_softmax(z):
    shifted = z - z.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def cross_entropy(z, labels):
    log_p, rows = log_softmax(z), np.arange(len(z))
    dz = np.exp(log_p)
    dz[rows, labels] -= 1
    return -log_p[rows, labels].mean(), dz / len(z)


def layer_names(params):
    return sorted({name.partition(".")[0] for name in params}, key=int)


def run(params, x, activation):
    """Return the input of each layer, and the last layer's z."""
    inputs, z = [], None
    for layer in layer_names(params):
        inputs.append(x if z is None else activation[0](z))
        z = inputs[-1] @ params[f"{layer}.weight"].T + params[f"{layer}.bias"]
    return inputs, z


def backprop(params, x, y, activation=TANH, loss=cross_entropy):
    inputs, z = run(params, x, activation)
    value, dz = loss(z, y)
    grads = {}
    for layer, a in zip(layer_names(params)[::-1], inputs[::-1]):
        grads[f"{layer}.weight"], grads[f"{layer}.bias"] = dz.T @ a, dz.sum(axis=0)
        if a is not x:
            dz = dz @ params[f"{layer}.weight"] * activation[1](a)
    return value, grads


def descend(params, grads, lr):
    return {name: p - lr * grads[name] for name, p in params.items()}


def sgd_loop(lr, activation=TANH, loss=cross_entropy):
    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y, activation, loss)
            params = descend(params, grads, lr)
            yield value, params

    return train


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def labelled_batches():
    """Three epochs over 27 examples of 3 classes, in batches of 8, 8, 8 and 3."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(27, 4))
    y = (x @ rng.normal(size=(4, 3))).argmax(axis=1)
    return [(x[i : i + 8], y[i : i + 8]) for _ in range(3) for i in range(0, 27, 8)]


def problem(train, build, batches, loss=F.cross_entropy, optimizer="SGD", lr=0.1, **hyper):
    return training(
        train,
        like=seeded(build),
        loss=loss,
        optimizer=lambda params: getattr(torch.optim, optimizer)(params, lr=lr, **hyper),
        batches=batches,
    )


def classifier(train, **settings):
    """4-6-3 with tanh under cross-entropy; plain descent at rate 0.1 unless told otherwise."""

    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    return problem(train, build, labelled_batches(), **settings)


def regression(train, outputs):
    """3-5-outputs with tanh under mean squared error; plain descent at rate 0.1."""

    def build():
        return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs))

    xs = np.random.default_rng(1).normal(size=(8, 6, 3))
    return problem(train, build, [(x, np.sin(x[:, :outputs])) for x in xs], loss=F.mse_loss)


def bag_of_tokens(scatter):
    """Two tokens of 5 are embedded and classified; `scatter` makes the table's gradient."""

    def build():
        return nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 4))

    def train(params, batches):
        table, weight, bias = params["0.weight"], params["2.weight"], params["2.bias"]
        for tokens, y in batches:
            h = table[tokens].reshape(len(tokens), -1)
            loss, dz = cross_entropy(h @ weight.T + bias, y)
            dtable = np.zeros_like(table)
            scatter(dtable, tokens.ravel(), (dz @ weight).reshape(-1, 3))
            table -= 0.1 * dtable
            weight -= 0.1 * dz.T @ h
            bias -= 0.1 * dz.sum(axis=0)
            yield loss, params

    tokens = np.random.default_rng(2).integers(5, size=(10, 4, 2))
    return problem(train, build, [(t, t.sum(axis=1) % 4) for t in tokens])


def normalised_classifier(track):
    """Batch norm, then a linear layer; `track(params, x)` returns the new running statistics."""

    def train(params, batches):
        for x, y in batches:
            normed = (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5)
            h = normed * params["0.weight"] + params["0.bias"]
            loss, dz = cross_entropy(h @ params["1.weight"].T + params["1.bias"], y)
            dh = dz @ params["1.weight"]
            grads = {
                "0.weight": (dh * normed).sum(axis=0),
                "0.bias": dh.sum(axis=0),
                "1.weight": dz.T @ h,
                "1.bias": dz.sum(axis=0),
            }
            learned = {name: params[name] - 0.1 * g for name, g in grads.items()}
            counted = {"0.num_batches_tracked": np.asarray(params["0.num_batches_tracked"] + 1)}
            params = params | learned | counted | track(params, x)
            yield loss, params

    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))

    return problem(train, build, labelled_batches())
