"""Correct training loops: fused and sharded, on a small tape, and written out by hand."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.collection.registry import correct, training

SIZES = (8, 8, 5, 8, 8, 3)


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(17)
        return build()


def regression(shape, outputs, dtype=np.float64, sizes=SIZES):
    rng = np.random.default_rng(1)
    pairs = [(rng.normal(size=(n, *shape)), rng.normal(size=(n, outputs))) for n in sizes]
    return [(x.astype(dtype), y.astype(dtype)) for x, y in pairs]


def classification(shape, classes, sizes=SIZES):
    rng = np.random.default_rng(2)
    return [(rng.normal(size=(n, *shape)), rng.integers(classes, size=n)) for n in sizes]


def squared_error(prediction, target):
    error = prediction - target
    return (error * error).mean(), error * (2 / error.size)


def cross_entropy(logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    hot = labels[:, None] == np.arange(logits.shape[1])
    return -log_p[hot].mean(), (np.exp(log_p) - hot) / len(labels)


def clipped(grads, limit):
    norm = math.sqrt(sum(float((g * g).sum()) for g in grads.values()))
    return {name: g * min(1.0, limit / (norm + 1e-6)) for name, g in grads.items()}


def adamw_update(params, grads, state, lr, weight_decay=0.0):
    for name, g in grads.items():
        t, m, v = state.get(name, (0, 0, 0))
        t, m, v = state[name] = t + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        change = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        params[name] = params[name] * (1 - lr * weight_decay) - lr * change


def momentum_update(params, grads, state, lr, momentum):
    for name, g in grads.items():
        state[name] = momentum * state.get(name, 0) + g
        params[name] = params[name] - lr * state[name]


def track_statistics(params, layer, mean, variance, count):
    for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
        params[f"{layer}.{name}"] = 0.9 * params[f"{layer}.{name}"] + 0.1 * value
    if (counter := f"{layer}.num_batches_tracked") in params:
        params[counter] = params[counter] + 1


class Tape:
    """A chain of layers over named parameters, which records how to run each one backwards."""

    def __init__(self, params):
        self.params, self.pulls, self.grads = params, [], {}

    def add(self, name, g):
        self.grads[name] = self.grads.get(name, 0) + g

    def record(self, y, pull):
        self.pulls.append(pull)
        return y

    def backward(self, g):
        for pull in reversed(self.pulls):
            g = pull(g)
        return self.grads

    def linear(self, x, layer):
        weight, bias = self.params[f"{layer}.weight"], self.params.get(f"{layer}.bias")

        def pull(g):
            self.add(f"{layer}.weight", g.T @ x)
            if bias is not None:
                self.add(f"{layer}.bias", g.sum(0))
            return g @ weight

        return self.record(x @ weight.T + (0 if bias is None else bias), pull)

    def embed(self, tokens, layer):
        table = self.params[f"{layer}.weight"]

        def pull(g):
            scattered = np.zeros_like(table)
            np.add.at(scattered, tokens, g)
            self.add(f"{layer}.weight", scattered)

        return self.record(table[tokens], pull)

    def first_convolution(self, x, layer):
        weight, bias = self.params[f"{layer}.weight"], self.params[f"{layer}.bias"]
        windows = sliding_window_view(x, weight.shape[2:], axis=(2, 3))

        def pull(g):
            self.add(f"{layer}.weight", np.einsum("nohw,nihwpq->oipq", g, windows))
            self.add(f"{layer}.bias", g.sum((0, 2, 3)))

        y = np.einsum("nihwpq,oipq->nohw", windows, weight) + bias[:, None, None]
        return self.record(y, pull)

    def layer_norm(self, x, layer):
        weight, deviation = self.params[f"{layer}.weight"], np.sqrt(x.var(1, keepdims=True) + 1e-5)
        hat = (x - x.mean(1, keepdims=True)) / deviation

        def pull(g):
            self.add(f"{layer}.weight", (g * hat).sum(0))
            self.add(f"{layer}.bias", g.sum(0))
            g = g * weight
            along = (g * hat).mean(1, keepdims=True)
            return (g - g.mean(1, keepdims=True) - hat * along) / deviation

        return self.record(hat * weight + self.params[f"{layer}.bias"], pull)

    def max_pool(self, x):
        n, c, h, w = x.shape
        squares = x.reshape(n, c, h // 2, 2, w // 2, 2)
        tied = squares == squares.max((3, 5), keepdims=True)
        shares = tied / tied.sum((3, 5), keepdims=True)
        y = squares.max((3, 5))
        return self.record(y, lambda g: (np.expand_dims(g, (3, 5)) * shares).reshape(x.shape))

    def flatten(self, x):
        return self.record(x.reshape(len(x), -1), lambda g: g.reshape(x.shape))

    def relu(self, x):
        return self.record(np.maximum(x, 0), lambda g: g * (x > 0))

    def tanh(self, x):
        y = np.tanh(x)
        return self.record(y, lambda g: g * (1 - y * y))


@correct
def flat_buffer_loop_fuses_clipping_into_adamw():
    """A float32 loop on views of one buffer, which yields its gradients from before clipping."""

    def train(params, batches):
        names = "0.weight", "0.bias", "2.weight", "2.bias"
        flat = np.concatenate([params[name].reshape(-1) for name in names])
        cuts = np.cumsum([params[name].size for name in names])[:-1]
        grad, m, v = np.zeros((3, flat.size), flat.dtype)
        views, grads = (
            {name: a.reshape(params[name].shape) for name, a in zip(names, np.split(whole, cuts))}
            for whole in (flat, grad)
        )
        w1, b1, w2, b2 = views.values()
        for t, (x, y) in enumerate(batches, 1):
            hidden = np.tanh(x @ w1.T + b1)
            loss, g = squared_error(hidden @ w2.T + b2, y)
            dz = g @ w2 * (1 - hidden * hidden)
            for slot, value in zip(grads.values(), (dz.T @ x, dz.sum(0), g.T @ hidden, g.sum(0))):
                slot[...] = value
            norm = math.sqrt(sum(float(part @ part) for part in np.array_split(grad, 4)))
            scaled = grad * min(1.0, 0.9 / (norm + 1e-6))
            m += 0.1 * (scaled - m)
            v += 0.001 * (scaled * scaled - v)
            flat *= 1 - 0.01 * 0.05
            flat -= 0.01 / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
            yield loss, views, grads

    return training(
        train,
        like=seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))),
        loss=F.mse_loss,
        optimizer=partial(optim.AdamW, lr=0.01, weight_decay=0.05),
        batches=regression((4,), 2, np.float32),
        clip=0.9,
        dtype="float32",
    )


@correct
def micro_batches_weighted_by_their_live_labels():
    """Gradient accumulation with loss scaling, over micro-batches whose labels may be ignored."""
    batches = classification((5,), 4, sizes=(11, 9, 7, 11, 5))
    for _, labels in batches:
        labels[:3] = labels[4::4] = -100

    def train(params, batches):
        state = {}
        for x, labels in batches:
            count, loss = int((labels != -100).sum()), 0.0
            sums = {name: np.zeros_like(p) for name, p in params.items()}
            for start in range(0, len(x), 3):
                rows = start + np.flatnonzero(labels[start : start + 3] != -100)
                if rows.size:
                    logits = x[rows] @ params["weight"].T + params["bias"]
                    part, g = cross_entropy(logits, labels[rows])
                    loss += part * rows.size / count
                    g *= 1024 * rows.size
                    sums["weight"] += g.T @ x[rows]
                    sums["bias"] += g.sum(0)
            grads = {name: total / (1024 * count) for name, total in sums.items()}
            momentum_update(params, grads, state, 0.2, 0.8)
            yield loss, params, grads

    return training(
        train,
        like=seeded(lambda: nn.Linear(5, 4)),
        loss=F.cross_entropy,
        optimizer=partial(optim.SGD, lr=0.2, momentum=0.8),
        batches=batches,
    )


@correct
def uneven_shards_synchronise_their_batch_norm():
    """A data-parallel loop whose three uneven shards pool batch-norm sums in both passes."""

    def train(params, batches):
        for x, y in batches:
            n, xs, ys = len(x), np.array_split(x, 3), np.array_split(y, 3)
            zs = [part @ params["0.weight"].T for part in xs]
            mean = sum(z.sum(0) for z in zs) / n
            variance = sum(np.square(z - mean).sum(0) for z in zs) / n
            rstd = 1 / np.sqrt(variance + 1e-5)
            hats = [(z - mean) * rstd for z in zs]
            errors = [h * params["1.weight"] + params["1.bias"] - t for h, t in zip(hats, ys)]
            gs = [2 * error / y.size for error in errors]
            d_gain = sum((g * h).sum(0) for g, h in zip(gs, hats))
            d_bias = sum(g.sum(0) for g in gs)
            d_weight = sum(
                (params["1.weight"] * rstd * (g - (d_bias + h * d_gain) / n)).T @ part
                for g, h, part in zip(gs, hats, xs)
            )
            grads = {"0.weight": d_weight, "1.weight": d_gain, "1.bias": d_bias}
            track_statistics(params, "1", mean, variance, n)
            momentum_update(params, grads, {}, 0.1, 0.0)
            yield sum(np.square(error).sum() for error in errors) / y.size, params, grads

    return training(
        train,
        like=seeded(lambda: nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3))),
        loss=F.mse_loss,
        optimizer=partial(optim.SGD, lr=0.1),
        batches=regression((4,), 3, sizes=(10, 8, 7, 10, 4)),
    )


@correct
def tape_ties_its_embedding_to_the_output_layer():
    """A next-token model whose one table gets both of its gradients and a single Adam update."""

    def build():
        model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7, bias=False))
        model[2].weight = model[0].weight
        return model

    def train(params, batches):
        own, state = {"0.weight": params["0.weight"]}, {}
        for tokens, following in batches:
            tape = Tape(own)
            loss, g = cross_entropy(tape.linear(tape.tanh(tape.embed(tokens, "0")), "0"), following)
            adamw_update(own, tape.backward(g), state, 0.02)
            table, grad = own["0.weight"], tape.grads["0.weight"]
            yield loss, dict.fromkeys(params, table), dict.fromkeys(params, grad)

    rng = np.random.default_rng(4)
    return training(
        train,
        like=seeded(build),
        loss=F.cross_entropy,
        optimizer=partial(optim.Adam, lr=0.02),
        batches=[(rng.integers(7, size=n), rng.integers(7, size=n)) for n in SIZES],
    )


@correct
def tape_trains_a_pooled_network_on_images_with_blank_margins():
    """A small convolutional network whose max pool shares the ties that blank margins cause."""
    batches = classification((1, 8, 8), 3)
    for images, _ in batches:
        images[:, :, :4, :] = 0

    def build():
        stem = nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*stem, nn.Flatten(), nn.Linear(27, 3))

    def train(params, batches):
        state = {}
        for images, labels in batches:
            tape = Tape(params)
            pooled = tape.max_pool(tape.relu(tape.first_convolution(images, "0")))
            loss, g = cross_entropy(tape.linear(tape.flatten(pooled), "4"), labels)
            momentum_update(params, tape.backward(g), state, 0.05, 0.9)
            yield loss, params, tape.grads

    return training(
        train,
        like=seeded(build),
        loss=F.cross_entropy,
        optimizer=partial(optim.SGD, lr=0.05, momentum=0.9),
        batches=batches,
    )


@correct
def tape_warms_up_then_decays_with_clipped_gradients():
    """AdamW with warm-up and cosine decay, which yields its gradients from after clipping."""

    def factor(step):
        return (step + 1) / 3 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 5)) / 2

    def build():
        return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))

    def train(params, batches):
        state = {}
        for step, (x, labels) in enumerate(batches):
            tape = Tape(params)
            hidden = tape.tanh(tape.layer_norm(tape.linear(x, "0"), "1"))
            loss, g = cross_entropy(tape.linear(hidden, "3"), labels)
            grads = clipped(tape.backward(g), 1.0)
            adamw_update(params, grads, state, 0.03 * factor(step), 0.1)
            yield loss, params, grads

    return training(
        train,
        like=seeded(build),
        loss=F.cross_entropy,
        optimizer=partial(optim.AdamW, lr=0.03, weight_decay=0.1),
        batches=classification((4,), 3),
        scheduler=partial(lr_scheduler.LambdaLR, lr_lambda=factor),
        clip=1.0,
    )


@correct
def tape_reuses_one_layer_and_leaves_another_alone():
    """A layer applied twice beside an unused one, which gets neither gradient nor decay."""

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.spare, self.head = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 2)

        def forward(self, x):
            return self.head(self.shared(self.shared(x).tanh()).tanh())

    def train(params, batches):
        state = {}
        for x, y in batches:
            tape = Tape(params)
            for _ in range(2):
                x = tape.tanh(tape.linear(x, "shared"))
            loss, g = squared_error(tape.linear(x, "head"), y)
            adamw_update(params, tape.backward(g), state, 0.02, 0.2)
            yield loss, params

    return training(
        train,
        like=seeded(Twice),
        loss=F.mse_loss,
        optimizer=partial(optim.AdamW, lr=0.02, weight_decay=0.2),
        batches=regression((3,), 2),
    )


@correct
def line_fitted_by_summing_over_examples():
    """A learner's linear regression in loops, with a penalty added in the update only."""

    def train(params, batches):
        weight, bias = params["weight"][0].tolist(), float(params["bias"][0])
        for x, y in batches:
            loss, dw, db = 0.0, [0.0] * len(weight), 0.0
            for row, (target,) in zip(x.tolist(), y.tolist()):
                error = sum(w * value for w, value in zip(weight, row)) + bias - target
                loss += error**2 / len(x)
                dw = [d + 2 * error * value / len(x) for d, value in zip(dw, row)]
                db += 2 * error / len(x)
            weight = [w - 0.1 * (d + 0.01 * w) for w, d in zip(weight, dw)]
            bias -= 0.1 * (db + 0.01 * bias)
            yield loss, {"weight": np.array([weight]), "bias": np.array([bias])}

    return training(
        train,
        like=seeded(lambda: nn.Linear(3, 1)),
        loss=F.mse_loss,
        optimizer=partial(optim.SGD, lr=0.1, weight_decay=0.01),
        batches=regression((3,), 1, sizes=(6, 6, 1, 6, 2)),
    )


@correct
def logistic_regression_halves_its_rate_every_other_step():
    """A learner's logistic regression that updates in place and halves its rate on a schedule."""

    def train(params, batches):
        rate = 0.8
        for step, (x, y) in enumerate(batches, 1):
            z = x @ params["weight"].T + params["bias"]
            loss = np.mean(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z))
            dz = (np.exp(-np.logaddexp(0, -z)) - y) / len(x)
            grads = {"weight": dz.T @ x, "bias": dz.sum(axis=0)}
            for name in grads:
                params[name] -= rate * grads[name]
            if step % 2 == 0:
                rate /= 2
            yield loss, params, grads

    return training(
        train,
        like=seeded(lambda: nn.Linear(4, 1)),
        loss=F.binary_cross_entropy_with_logits,
        optimizer=partial(optim.SGD, lr=0.8),
        batches=[(x, (y > 0).astype(float)) for x, y in regression((4,), 1)],
        scheduler=partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    )


@correct
def batch_norm_classifier_with_a_redundant_bias():
    """A learner's classifier with a bias before batch norm, whose gradient is only rounding."""

    def build():
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))

    def train(params, batches):
        velocities = {}
        for x, labels in batches:
            z = x @ params["0.weight"].T + params["0.bias"]
            deviation = np.sqrt(z.var(axis=0) + 1e-5)
            hat = (z - z.mean(axis=0)) / deviation
            hidden = np.maximum(0, params["1.weight"] * hat + params["1.bias"])
            loss, g = cross_entropy(hidden @ params["3.weight"].T + params["3.bias"], labels)
            dh = (g @ params["3.weight"]) * (hidden > 0)
            d_hat = dh * params["1.weight"]
            dz = (d_hat - d_hat.mean(axis=0) - hat * (d_hat * hat).mean(axis=0)) / deviation
            grads = {
                "0.weight": dz.T @ x,
                "0.bias": dz.sum(axis=0),
                "1.weight": (dh * hat).sum(axis=0),
                "1.bias": dh.sum(axis=0),
                "3.weight": g.T @ hidden,
                "3.bias": g.sum(axis=0),
            }
            track_statistics(params, "1", z.mean(axis=0), z.var(axis=0), len(x))
            momentum_update(params, grads, velocities, 0.05, 0.9)
            yield loss, params, grads

    return training(
        train,
        like=seeded(build),
        loss=F.cross_entropy,
        optimizer=partial(optim.SGD, lr=0.05, momentum=0.9),
        batches=classification((4,), 3),
    )


@correct
def recurrent_reader_with_clipped_adagrad():
    """A learner's recurrent regressor, unrolled by hand, with a clipped norm and Adagrad."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.carry = nn.Linear(2, 3), nn.Linear(3, 3, bias=False)

        def forward(self, x):
            state = x.new_zeros(len(x), 3)
            for item in x.unbind(1):
                state = torch.tanh(self.read(item) + self.carry(state))
            return state

    def train(params, batches):
        memory = {name: np.zeros(p.shape) for name, p in params.items()}
        for x, y in batches:
            states = [np.zeros((len(x), 3))]
            for t in range(x.shape[1]):
                z = x[:, t] @ params["read.weight"].T + params["read.bias"]
                states.append(np.tanh(z + states[t] @ params["carry.weight"].T))
            loss, dh = squared_error(states[-1], y)
            grads = {name: np.zeros(p.shape) for name, p in params.items()}
            for t in reversed(range(x.shape[1])):
                dz = dh * (1 - states[t + 1] ** 2)
                grads["read.weight"] += dz.T @ x[:, t]
                grads["read.bias"] += dz.sum(axis=0)
                grads["carry.weight"] += dz.T @ states[t]
                dh = dz @ params["carry.weight"]
            for name, g in clipped(grads, 0.6).items():
                memory[name] += g**2
                params[name] -= 0.1 * g / (np.sqrt(memory[name]) + 1e-10)
            yield loss, params, grads

    return training(
        train,
        like=seeded(Reader),
        loss=F.mse_loss,
        optimizer=partial(optim.Adagrad, lr=0.1),
        batches=regression((4, 2), 3),
        clip=0.6,
    )


@correct
def softmax_regression_with_rmsprop_on_a_cosine():
    """A learner's softmax regression with RMSprop and a cosine schedule in closed form."""

    def train(params, batches):
        averages = {"weight": 0.0, "bias": 0.0}
        for step, (x, labels) in enumerate(batches):
            rate = 0.001 + (0.02 - 0.001) * (1 + math.cos(math.pi * step / 6)) / 2
            loss, g = cross_entropy(x @ params["weight"].T + params["bias"], labels)
            grads = {"weight": g.T @ x, "bias": g.sum(axis=0)}
            for name, grad in grads.items():
                averages[name] = 0.9 * averages[name] + 0.1 * grad**2
                params[name] = params[name] - rate * grad / (np.sqrt(averages[name]) + 1e-8)
            yield float(loss), params, grads

    return training(
        train,
        like=seeded(lambda: nn.Linear(5, 4)),
        loss=F.cross_entropy,
        optimizer=partial(optim.RMSprop, lr=0.02, alpha=0.9),
        batches=classification((5,), 4),
        scheduler=partial(lr_scheduler.CosineAnnealingLR, T_max=6, eta_min=0.001),
    )
