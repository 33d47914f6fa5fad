"""Correct training loops, as fused kernels, on a small autograd tape and as exercises."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from tests.collection.registry import correct, training

SIZES = (8, 8, 11, 8, 8, 3)


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(55)
        return build()


def regression(inputs, outputs, dtype=np.float64):
    rng = np.random.default_rng(1)
    return [tuple(rng.normal(size=(n, f)).astype(dtype) for f in (inputs, outputs)) for n in SIZES]


def labelled(shape, classes):
    rng = np.random.default_rng(2)
    return [(rng.normal(size=(n, *shape)), rng.integers(classes, size=n)) for n in SIZES]


def copied(params):
    return {name: np.array(value) for name, value in params.items()}


def summed_cross_entropy(logits, y):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    d = np.exp(log_p)
    d[np.arange(len(y)), y] -= 1
    return -log_p[np.arange(len(y)), y].sum(), d


def clipped(grads, limit):
    norm = math.sqrt(sum(float(np.vdot(g, g)) for g in grads.values()))
    return {name: g * min(1.0, limit / (norm + 1e-6)) for name, g in grads.items()}


def adam(params, grads, state, lr, decay=0.0):
    for name, g in grads.items():
        count, m, v = state.get(name, (0, 0, 0))
        count, m, v = state[name] = count + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        move = m / (1 - 0.9**count) / (np.sqrt(v / (1 - 0.999**count)) + 1e-8)
        params[name] = params[name] * (1 - lr * decay) - lr * move


def descend(params, grads, state, lr, momentum):
    for name, g in grads.items():
        state[name] = momentum * state.get(name, 0) + g
        params[name] = params[name] - lr * state[name]


class Tape:
    """Records a chain of layers, and adds up the gradients of the parameters that they name."""

    def __init__(self, params):
        self.params, self.pulls, self.grads = params, [], {}

    def add(self, name, g):
        self.grads[name] = self.grads.get(name, 0) + g

    def backward(self, g):
        for pull in reversed(self.pulls):
            g = pull(g)
        return self.grads

    def linear(self, x, name):
        weight = self.params[f"{name}.weight"]

        def pull(g):
            rows = g.reshape(-1, g.shape[-1])
            self.add(f"{name}.weight", rows.T @ x.reshape(-1, x.shape[-1]))
            self.add(f"{name}.bias", rows.sum(0))
            return g @ weight

        self.pulls.append(pull)
        return x @ weight.T + self.params[f"{name}.bias"]

    def tanh(self, x):
        y = np.tanh(x)
        self.pulls.append(lambda g: g * (1 - y * y))
        return y

    def relu(self, x):
        self.pulls.append(lambda g: g * (x > 0))
        return np.maximum(x, 0)

    def reshape(self, x, *shape):
        self.pulls.append(lambda g: g.reshape(x.shape))
        return x.reshape(shape)

    def transpose(self, x, *axes):
        self.pulls.append(lambda g: g.transpose(np.argsort(axes)))
        return x.transpose(axes)

    def amax(self, x, axes):
        tied = x == x.max(axes, keepdims=True)
        self.pulls.append(lambda g: np.expand_dims(g, axes) * tied / tied.sum(axes, keepdims=True))
        return x.max(axes)

    def batch_norm(self, x, name):
        p, scale = self.params, 1 / np.sqrt(x.var(0) + 1e-5)
        unit, weight = (x - x.mean(0)) * scale, p[f"{name}.weight"]
        for buffer, fresh in ("running_mean", x.mean(0)), ("running_var", x.var(0, ddof=1)):
            p[f"{name}.{buffer}"] = 0.9 * p[f"{name}.{buffer}"] + 0.1 * fresh
        counter = f"{name}.num_batches_tracked"
        p[counter] = np.asarray(p.get(counter, 0) + 1)

        def pull(g):
            self.add(f"{name}.weight", (g * unit).sum(0))
            self.add(f"{name}.bias", g.sum(0))
            return weight * scale * (g - g.mean(0) - unit * (g * unit).mean(0))

        self.pulls.append(pull)
        return unit * weight + p[f"{name}.bias"]


@correct
def uneven_micro_batches_clipped_once():
    """Softmax regression over uneven micro-batches with ignored labels, clipped after summing."""
    batches = labelled((4,), 3)
    for _, y in batches:
        y[1::4] = -100

    def train(params, batches):
        params, state = copied(params), {}
        for x, y in batches:
            loss, count = 0.0, np.count_nonzero(y != -100)
            grads = {name: np.zeros_like(p) for name, p in params.items()}
            for start in range(0, len(y), 3):
                rows = start + np.flatnonzero(y[start : start + 3] != -100)
                z = x[rows] @ params["weight"].T + params["bias"]
                part, d = summed_cross_entropy(z, y[rows])
                loss += part / count
                grads["weight"] += d.T @ x[rows] / count
                grads["bias"] += d.sum(0) / count
            grads = clipped(grads, 0.7)
            descend(params, grads, state, 0.1, 0.9)
            yield loss, dict(params), grads

    return training(
        train,
        like=seeded(lambda: nn.Linear(4, 3)),
        loss=cross_entropy,
        optimizer=lambda params: SGD(params, lr=0.1, momentum=0.9),
        batches=batches,
        clip=0.7,
    )


@correct
def tied_language_model_with_a_fused_head():
    """An embedding tied to a chunked output head, trained by AdamW under cosine decay."""

    def build():
        model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7, bias=False))
        model[2].weight = model[0].weight
        return model

    def train(params, batches):
        own, state = {"table": params["0.weight"].copy()}, {}
        names = "0.weight", "2.weight"
        for step, (x, y) in enumerate(batches):
            table, loss, grad = own["table"], 0.0, np.zeros_like(own["table"])
            for start in range(0, len(x), 4):
                words = x[start : start + 4]
                hidden = np.tanh(table[words])
                part, d = summed_cross_entropy(hidden @ table.T, y[start : start + 4])
                loss += part
                grad += d.T @ hidden
                np.add.at(grad, words, d @ table * (1 - hidden * hidden))
            grad /= len(x)
            adam(own, {"table": grad}, state, 0.01 * (1 + math.cos(math.pi * step / 6)), decay=0.1)
            yield loss / len(x), dict.fromkeys(names, own["table"]), dict.fromkeys(names, grad)

    rng = np.random.default_rng(3)
    return training(
        train,
        like=seeded(build),
        loss=cross_entropy,
        optimizer=lambda params: AdamW(params, lr=0.02, weight_decay=0.1),
        batches=[(rng.integers(7, size=n), rng.integers(7, size=n)) for n in SIZES],
        scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=6),
    )


@correct
def flat_buffers_with_loss_scaling_and_warmup():
    """A float32 network living in flat buffers that it reuses, with a scaled loss and warm-up."""

    def train(params, batches):
        flat = np.concatenate([p.ravel() for p in params.values()])
        grad, velocity = np.zeros_like(flat), np.zeros_like(flat)
        cuts = np.cumsum([p.size for p in params.values()])[:-1]
        p, d = (
            {name: v.reshape(params[name].shape) for name, v in zip(params, np.split(whole, cuts))}
            for whole in (flat, grad)
        )
        for step, (x, y) in enumerate(batches):
            hidden = np.tanh(x @ p["0.weight"].T + p["0.bias"])
            error = hidden @ p["2.weight"].T + p["2.bias"] - y
            outer = error * (2 * 1024 / error.size)
            inner = outer @ p["2.weight"] * (1 - hidden * hidden)
            d["2.weight"][:], d["2.bias"][:] = outer.T @ hidden, outer.sum(0)
            d["0.weight"][:], d["0.bias"][:] = inner.T @ x, inner.sum(0)
            grad /= 1024
            velocity *= 0.8
            velocity += grad
            flat -= 0.1 * min(1.0, (step + 1) / 4) * velocity
            yield np.mean(error * error), p, d

    return training(
        train,
        like=seeded(lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))),
        loss=mse_loss,
        optimizer=lambda params: SGD(params, lr=0.1, momentum=0.8),
        batches=regression(3, 2, np.float32),
        scheduler=lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda s: min(1, (s + 1) / 4)),
        dtype="float32",
    )


@correct
def hidden_units_sharded_and_recomputed():
    """A ReLU network whose hidden shards are recomputed going back, yielding before the clip."""
    shards = slice(0, 3), slice(3, 6), slice(6, 7)

    def train(params, batches):
        p, state = copied(params), {}

        def hidden(x, shard):
            return np.maximum(x @ p["0.weight"][shard].T + p["0.bias"][shard], 0)

        for x, y in batches:
            error = sum(hidden(x, s) @ p["2.weight"][:, s].T for s in shards) + p["2.bias"] - y
            outer = 2 * error / error.size
            grads = {name: np.empty_like(value) for name, value in p.items()}
            grads["2.bias"] = outer.sum(0)
            for s in shards:
                h = hidden(x, s)
                inner = np.where(h > 0, outer @ p["2.weight"][:, s], 0)
                grads["2.weight"][:, s] = outer.T @ h
                grads["0.weight"][s], grads["0.bias"][s] = inner.T @ x, inner.sum(0)
            adam(p, clipped(grads, 1.0), state, 0.01)
            yield np.mean(error**2), dict(p), grads

    return training(
        train,
        like=seeded(lambda: nn.Sequential(nn.Linear(3, 7), nn.ReLU(), nn.Linear(7, 2))),
        loss=mse_loss,
        optimizer=lambda params: Adam(params, lr=0.01),
        batches=regression(3, 2),
        clip=1.0,
    )


@correct
def taped_batch_norm_after_a_redundant_bias():
    """Adam on a batch-normed network whose first bias has a gradient of pure rounding noise."""

    def train(params, batches):
        params, state = copied(params), {}
        for x, y in batches:
            tape = Tape(params)
            hidden = tape.tanh(tape.batch_norm(tape.linear(x, "0"), "1"))
            loss, d = summed_cross_entropy(tape.linear(hidden, "3"), y)
            grads = tape.backward(d / len(y))
            adam(params, grads, state, 0.01)
            yield loss / len(y), dict(params), grads

    return training(
        train,
        like=seeded(
            lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
        ),
        loss=cross_entropy,
        optimizer=lambda params: Adam(params, lr=0.01),
        batches=labelled((4,), 3),
    )


@correct
def taped_convnet_sharing_ties_on_blank_margins():
    """A convnet on images with blank margins, whose max-pool shares the ties that they cause."""
    batches = labelled((1, 6, 6), 3)
    for x, _ in batches:
        x[::2, :, :4] = 0

    def train(params, batches):
        shapes = {name: p.shape for name, p in params.items()}
        own, state = copied(params), {}
        own["0.weight"] = own["0.weight"].reshape(4, 9)

        def public(arrays):
            return {name: arrays[name].reshape(shape) for name, shape in shapes.items()}

        for x, y in batches:
            tape, n = Tape(own), len(x)
            patches = sliding_window_view(x[:, 0], (3, 3), axis=(1, 2)).reshape(n, 4, 4, 9)
            maps = tape.transpose(tape.relu(tape.linear(patches, "0")), 0, 3, 1, 2)
            pooled = tape.amax(tape.reshape(maps, n, 4, 2, 2, 2, 2), (3, 5))
            loss, d = summed_cross_entropy(tape.linear(tape.reshape(pooled, n, 16), "4"), y)
            grads = tape.backward(d / n)
            descend(own, grads, state, 0.05, 0.9)
            yield loss / n, public(own), public(grads)

    def build():
        features = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2)
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 3))

    return training(
        train,
        like=seeded(build),
        loss=cross_entropy,
        optimizer=lambda params: SGD(params, lr=0.05, momentum=0.9),
        batches=batches,
    )


@correct
def taped_layer_applied_twice():
    """One layer used twice under two sets of names, with its gradient counted once in the clip."""

    def build():
        shared = nn.Linear(3, 3)
        return nn.Sequential(shared, nn.Tanh(), shared)

    def train(params, batches):
        own, state = {name: params[name].copy() for name in ("0.weight", "0.bias")}, {}
        for step, (x, y) in enumerate(batches):
            tape = Tape(own)
            error = tape.linear(tape.tanh(tape.linear(x, "0")), "0") - y
            grads = clipped(tape.backward(2 * error / error.size), 0.5)
            descend(own, grads, state, 0.2 * 0.8**step, 0.5)
            yield np.mean(error**2), {**own, "2.weight": own["0.weight"], "2.bias": own["0.bias"]}

    return training(
        train,
        like=seeded(build),
        loss=mse_loss,
        optimizer=lambda params: SGD(params, lr=0.2, momentum=0.5),
        batches=regression(3, 3),
        scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
        clip=0.5,
    )


@correct
def taped_model_leaving_a_spare_head_alone():
    """AdamW on sequences with an unused head, which gets no gradient and so no decay."""

    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.spare, self.head = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(self.body(x).tanh().amax(1))

    def train(params, batches):
        params, state = copied(params), {}
        for x, y in batches:
            tape = Tape(params)
            pooled = tape.amax(tape.tanh(tape.linear(x, "body")), 1)
            loss, d = summed_cross_entropy(tape.linear(pooled, "head"), y)
            adam(params, tape.backward(d / len(y)), state, 0.02, decay=0.2)
            yield loss / len(y), dict(params)

    return training(
        train,
        like=seeded(TwoHeads),
        loss=cross_entropy,
        optimizer=lambda params: AdamW(params, lr=0.02, weight_decay=0.2),
        batches=labelled((5, 3), 2),
    )


@correct
def least_squares_halving_its_rate():
    """Linear regression that updates in place and halves its rate after every second batch."""

    def train(params, batches):
        w, b, lr = params["weight"], params["bias"], 0.2
        for step, (x, y) in enumerate(batches, start=1):
            error = np.dot(x, w.T) + b - y
            count = len(x) * y.shape[1]
            w -= lr * 2 / count * np.dot(x.T, error).T
            b -= lr * 2 / count * error.T.sum(axis=-1)
            if step % 2 == 0:
                lr /= 2
            yield float(np.sum(error**2) / count), params

    return training(
        train,
        like=seeded(lambda: nn.Linear(3, 2)),
        loss=mse_loss,
        optimizer=lambda params: SGD(params, lr=0.2),
        batches=regression(3, 2),
        scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    )


@correct
def logistic_regression_example_by_example():
    """Logistic regression summed one example at a time, with decay written as shrinking."""

    def train(params, batches):
        w, b = params["weight"][0], params["bias"][0]
        for x, y in batches:
            loss, dw, db = 0.0, np.zeros(x.shape[1]), 0.0
            for i in range(len(x)):
                z = np.dot(w, x[i]) + b
                loss += (np.logaddexp(0, z) - y[i, 0] * z) / len(x)
                miss = np.exp(-np.logaddexp(0, -z)) - y[i, 0]
                dw, db = dw + miss * x[i] / len(x), db + miss / len(x)
            w, b = (1 - 0.3 * 0.05) * w - 0.3 * dw, (1 - 0.3 * 0.05) * b - 0.3 * db
            grads = {"weight": dw.reshape(1, -1), "bias": np.array([db])}
            yield loss, {"weight": w.reshape(1, -1), "bias": np.array([b])}, grads

    return training(
        train,
        like=seeded(lambda: nn.Linear(4, 1)),
        loss=binary_cross_entropy_with_logits,
        optimizer=lambda params: SGD(params, lr=0.3, weight_decay=0.05),
        batches=[(x, (y > 0).astype(float)) for x, y in regression(4, 1)],
    )


@correct
def batch_normed_inputs_written_out_by_hand():
    """Batch norm of the inputs before a linear layer, with its buffers and a clip written out."""

    def train(params, batches):
        p = copied(params)
        for step, (x, y) in enumerate(batches):
            mean = x.mean(axis=0)
            var = ((x - mean) ** 2).T.mean(axis=1)
            x_hat = (x - mean) / np.sqrt(var + 1e-5)
            p["0.running_mean"] += 0.3 * (mean - p["0.running_mean"])
            p["0.running_var"] += 0.3 * (var * len(x) / (len(x) - 1) - p["0.running_var"])
            p["0.num_batches_tracked"] = np.array(step + 1)
            hidden = p["0.weight"] * x_hat + p["0.bias"]
            error = hidden.dot(p["1.weight"].T) + p["1.bias"] - y
            d_out = 2 * error / len(y) / y.shape[1]
            d_hidden = d_out.dot(p["1.weight"])
            grads = {
                "0.weight": (d_hidden * x_hat).sum(axis=0),
                "0.bias": d_hidden.sum(axis=0),
                "1.weight": d_out.T.dot(hidden),
                "1.bias": d_out.sum(axis=0),
            }
            norm = np.linalg.norm([np.linalg.norm(g) for g in grads.values()])
            for name in grads:
                p[name] -= 0.1 * grads[name] * min(1, 1.2 / (norm + 1e-6))
            yield (error**2).mean(axis=-1).mean(), p, grads

    return training(
        train,
        like=seeded(lambda: nn.Sequential(nn.BatchNorm1d(3, momentum=0.3), nn.Linear(3, 2))),
        loss=mse_loss,
        optimizer=lambda params: SGD(params, lr=0.1),
        batches=[(3 * x + 5, y) for x, y in regression(3, 2)],
        clip=1.2,
    )


@correct
def signal_classifier_pooled_in_loops():
    """A convolution, a max-pool that drops its odd last sample and a classifier, all in loops."""

    def train(params, batches):
        p = copied(params)
        for x, y in batches:
            pooled, starts = np.zeros((len(x), 2, 3)), np.zeros((len(x), 2, 3), dtype=int)
            for n, f, i in np.ndindex(pooled.shape):
                line = np.correlate(x[n, 0], p["0.weight"][f, 0], "valid") + p["0.bias"][f]
                starts[n, f, i] = 2 * i if line[2 * i] >= line[2 * i + 1] else 2 * i + 1
                pooled[n, f, i] = line[starts[n, f, i]]
            flat = pooled.reshape(len(x), -1)
            loss, d = summed_cross_entropy(flat.dot(p["3.weight"].T) + p["3.bias"], y)
            d = d / len(x)
            d_pooled = d.dot(p["3.weight"]).reshape(pooled.shape)
            grads = {"0.weight": np.zeros((2, 1, 3)), "0.bias": d_pooled.sum(axis=-1).sum(axis=0)}
            for (n, f, i), start in np.ndenumerate(starts):
                grads["0.weight"][f] += d_pooled[n, f, i] * x[n, :, start : start + 3]
            grads["3.weight"], grads["3.bias"] = d.T.dot(flat), d.sum(axis=0)
            p = {name: p[name] - 0.1 * grads[name] for name in p}
            yield loss / len(x), p, grads

    def build():
        return nn.Sequential(nn.Conv1d(1, 2, 3), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(6, 3))

    return training(
        train,
        like=seeded(build),
        loss=cross_entropy,
        optimizer=lambda params: SGD(params, lr=0.1),
        batches=labelled((1, 9), 3),
    )
