"""Training loops, each with one fault."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.collection.registry import faulty, training


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


RATE = 0.1


def filled(net):
    rng = np.random.default_rng(21)
    with torch.no_grad():
        for p in net.parameters():
            p.copy_(torch.from_numpy(rng.normal(scale=0.6, size=tuple(p.shape))))
    return net


def two_layers(outputs=2):
    return filled(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)))


def regression(sizes=(8, 8, 8, 8, 8, 5), outputs=2):
    rng = np.random.default_rng(22)
    return [(rng.normal(size=(n, 3)), rng.normal(size=(n, outputs))) for n in sizes]


def sgd(params):
    return torch.optim.SGD(params, lr=RATE)


def squared_error(out, y):
    error = out - y
    return (error**2).mean(), 2 * error / error.size


def cross_entropy(out, y):
    log_p, rows = log_softmax(out), np.flatnonzero(y != -100)
    slope = np.zeros(out.shape)
    slope[rows] = np.exp(log_p[rows])
    slope[rows, y[rows]] -= 1
    return -log_p[rows, y[rows]].mean(), slope / len(rows)


def backprop(params, x, y, criterion=squared_error):
    h = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    value, d = criterion(h @ params["2.weight"].T + params["2.bias"], y)
    dz = d @ params["2.weight"] * (1 - h**2)
    grads = {"0.weight": dz.T @ x, "0.bias": dz.sum(0), "2.weight": d.T @ h, "2.bias": d.sum(0)}
    return value, grads


def descend(params, grads, rate=RATE):
    for name, g in grads.items():
        params[name] -= rate * g


def case(train, **changes):
    usual = {"like": two_layers(), "loss": F.mse_loss, "optimizer": sgd, "batches": regression()}
    return training(train, **(usual | changes))


@faulty("stale-weights")
def output_layer_moves_before_the_error_is_passed_back():
    """The hidden layer's error is computed through output weights that were already updated."""

    def train(params, batches):
        w1, b1, w2, b2 = (params[k] for k in ("0.weight", "0.bias", "2.weight", "2.bias"))
        for x, y in batches:
            h = np.tanh(x @ w1.T + b1)
            value, d = squared_error(h @ w2.T + b2, y)
            w2 -= RATE * d.T @ h
            b2 -= RATE * d.sum(0)
            dz = d @ w2 * (1 - h**2)
            w1 -= RATE * dz.T @ x
            b1 -= RATE * dz.sum(0)
            yield value, params

    return case(train)


@faulty("leftover-state", "accumulation")
def bias_gradients_are_never_cleared():
    """Only the weight gradients are reset between steps, so the bias gradients pile up."""

    def train(params, batches):
        grads = {name: np.zeros_like(p) for name, p in params.items()}
        for x, y in batches:
            for name in ("0.weight", "2.weight"):
                grads[name].fill(0)
            value, fresh = backprop(params, x, y)
            for name, g in fresh.items():
                grads[name] += g
            descend(params, grads)
            yield value, params, {name: g.copy() for name, g in grads.items()}

    return case(train)


@faulty("size-factor")
def short_last_batch_is_divided_by_the_usual_size():
    """Summed gradients are divided by the nominal batch size, even for a shorter batch."""

    def train(params, batches):
        for x, y in batches:
            each = [backprop(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
            grads = {name: sum(g[name] for _, g in each) / 8 for name in params}
            descend(params, grads)
            yield np.mean([value for value, _ in each]), params, grads

    return case(train)


@faulty("accumulation", "size-factor", "mask")
def micro_batches_are_weighted_by_rows_not_by_labels():
    """Two halves are averaged equally, though they hold different numbers of ignored labels."""

    def train(params, batches):
        for x, y in batches:
            value, grads = 0.0, dict.fromkeys(params, 0.0)
            for part, labels in zip(np.split(x, 2), np.split(y, 2), strict=True):
                share = len(labels) / len(y)
                piece, fresh = backprop(params, part, labels, cross_entropy)
                value += share * piece
                grads = {name: grads[name] + share * g for name, g in fresh.items()}
            descend(params, grads)
            yield value, params, grads

    rng = np.random.default_rng(23)
    batches = []
    for ignored in (0, 1, 3, 2, 1):
        labels = rng.integers(4, size=8)
        labels[8 - ignored :] = -100
        batches.append((rng.normal(size=(8, 3)), labels))
    return case(train, like=two_layers(4), loss=F.cross_entropy, batches=batches)


@faulty("clipping", "wrong-function")
def global_norm_is_a_sum_of_norms():
    """The global norm adds up the tensors' norms instead of their squares, and clips too hard."""

    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y)
            norm = sum([np.linalg.norm(g) for g in grads.values()])
            descend(params, grads, RATE * min(1.0, 1.0 / (norm + 1e-6)))
            yield value, params, grads

    return case(train, clip=1.0)


@faulty("clipping", "factor", "swapped", "other")
def another_gradients_are_clipped_before_the_loss_scale_is_removed():
    """The norm limit is applied to gradients that still carry the loss scale of 128."""

    def scaled_error(out, y):
        value, slope = squared_error(out, y)
        return value, 128 * slope

    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y, scaled_error)
            norm = math.sqrt(sum((g**2).sum() for g in grads.values()))
            shrink = min(1.0, 2.0 / (norm + 1e-6))
            descend(params, {name: g * shrink / 128 for name, g in grads.items()})
            yield value, params

    return case(train, clip=2.0)


@faulty("schedule", "step-count")
def rate_is_halved_one_step_early():
    """The step counter advances before the rate is read, so each drop comes a step early."""

    def train(params, batches):
        for step, (x, y) in enumerate(batches, start=1):
            value, grads = backprop(params, x, y)
            descend(params, grads, RATE * 0.5 ** (step // 3))
            yield value, params, grads

    return case(train, scheduler=lambda opt: torch.optim.lr_scheduler.StepLR(opt, 3, 0.5))


@faulty("momentum", "leftover-state", "other")
def velocity_is_rebuilt_at_every_epoch():
    """The optimiser's state is made anew every four batches, which throws away the momentum."""

    def train(params, batches):
        batches = list(batches)
        for first in range(0, len(batches), 4):
            velocity = dict.fromkeys(params, 0.0)
            for x, y in batches[first : first + 4]:
                value, grads = backprop(params, x, y)
                velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
                descend(params, velocity)
                yield value, params, grads

    return case(
        train,
        optimizer=lambda params: torch.optim.SGD(params, lr=RATE, momentum=0.9),
        batches=regression((8, 8, 8, 5)) * 2,
    )


@faulty("labels", "indexing")
def inputs_are_shuffled_without_their_targets():
    """The rows of each batch are shuffled, but the targets stay in their old order."""

    def train(params, batches):
        rng = np.random.default_rng(24)
        for x, y in batches:
            order = rng.permutation(len(x))
            value, grads = backprop(params, x[order], y)
            descend(params, grads)
            yield value, params, grads

    return case(train)


@faulty("broadcasting", "shape", "labels", "rank")
def flat_targets_broadcast_against_a_column():
    """A column of predictions minus flat targets compares every row with every target."""

    def criterion(out, y):
        error = out - y.ravel()
        return (error**2).mean(), 2 * error.sum(1, keepdims=True) / error.size

    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y, criterion)
            descend(params, grads)
            yield value, params, grads

    return case(train, like=two_layers(1), batches=regression(outputs=1))


@faulty("decay", "factor")
def weight_decay_pushes_the_weights_outward():
    """The decay term has the wrong sign in the update, so it grows the parameters."""

    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y)
            for name, g in grads.items():
                params[name] -= RATE * (g - 1e-3 * params[name])
            yield value, params, grads

    return case(train, optimizer=lambda params: torch.optim.SGD(params, RATE, weight_decay=1e-3))


@faulty("dropped-batch", "accumulation", "block", "missing-term")
def workers_drop_the_rows_left_after_sharding():
    """A batch is cut into four equal shards, and the rows left over are never trained on."""

    def train(params, batches):
        for x, y in batches:
            size = len(x) // 4
            shards = [slice(i * size, (i + 1) * size) for i in range(4)]
            results = [backprop(params, x[rows], y[rows]) for rows in shards]
            grads = {name: sum(g[name] for _, g in results) / 4 for name in params}
            descend(params, grads)
            yield sum(value for value, _ in results) / 4, params, grads

    return case(train, batches=regression((16, 16, 16, 16, 10)))
