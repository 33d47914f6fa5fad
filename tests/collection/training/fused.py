"""Correct training loops, as accelerator recipes, small libraries and plain lessons."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.collection.registry import correct, training


def _seeded(module, seed):
    """The module with parameters that depend on the seed alone."""
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        for p in module.parameters():
            p.copy_(torch.from_numpy(rng.uniform(-0.7, 0.7, tuple(p.shape))))
    return module


def _mlp(seed, inputs, hidden, outputs, activation=nn.Tanh):
    layers = nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs)
    return _seeded(nn.Sequential(*layers), seed)


def _regression(seed, sizes, inputs, outputs, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [tuple(rng.normal(size=(n, f)).astype(dtype) for f in (inputs, outputs)) for n in sizes]


def _classification(seed, sizes, inputs, classes):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, inputs)), rng.integers(classes, size=n)) for n in sizes]


def _copy(params):
    return {name: np.array(value) for name, value in params.items()}


def _summed_cross_entropy(logits, labels):
    """The loss summed over rows whose label is not -100, and its gradient."""
    shifted = logits - logits.max(-1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    hit = labels[..., None] == np.arange(logits.shape[-1])
    return -log_p[hit].sum(), np.exp(log_p) * (labels != -100)[..., None] - hit


def _summed_squares(out, y):
    return ((out - y) ** 2).sum(), 2 * (out - y)


def _tanh_pass(params, x, y, criterion):
    """The summed loss of a two-layer tanh network, and its gradients."""
    hidden = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    total, d_out = criterion(hidden @ params["2.weight"].T + params["2.bias"], y)
    dz = d_out @ params["2.weight"] * (1 - hidden * hidden)
    return total, {
        "0.weight": dz.T @ x,
        "0.bias": dz.sum(0),
        "2.weight": d_out.T @ hidden,
        "2.bias": d_out.sum(0),
    }


@correct
def micro_batches_weighted_by_live_labels():
    """Micro-batches of four add their sums, which are divided once by the labels that count."""
    batches = _classification(1, (11, 9, 13, 4, 10, 3), 4, 3)
    for _, labels in batches:
        labels[1::3] = -100

    def train(params, batches):
        params = _copy(params)
        for x, y in batches:
            total, sums = 0.0, dict.fromkeys(params, 0.0)
            for start in range(0, len(x), 4):
                rows = slice(start, start + 4)
                part, grads = _tanh_pass(params, x[rows], y[rows], _summed_cross_entropy)
                total, sums = total + part, {name: sums[name] + grads[name] for name in sums}
            count = np.count_nonzero(y != -100)
            grads = {name: value / count for name, value in sums.items()}
            params = {name: params[name] - 0.3 * grads[name] for name in params}
            yield total / count, params, grads

    return training(
        train,
        like=_mlp(1, 4, 6, 3),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.3),
        batches=batches,
    )


@correct
def flat_adamw_with_fused_clipping_and_cosine():
    """Parameters are views of one buffer, and a single pass clips, decays and takes the step."""

    def train(params, batches):
        flat = np.concatenate([p.ravel() for p in params.values()])
        parts = np.split(flat, np.cumsum([p.size for p in params.values()])[:-1])
        views = {k: part.reshape(params[k].shape) for k, part in zip(params, parts, strict=True)}
        m, v = np.zeros_like(flat), np.zeros_like(flat)
        for t, (x, y) in enumerate(batches, 1):
            total, sums = _tanh_pass(views, x, y, _summed_squares)
            grads = {name: sums[name] / y.size for name in views}
            g = np.concatenate([grad.ravel() for grad in grads.values()])
            norm = math.sqrt(sum(g[s : s + 16] @ g[s : s + 16] for s in range(0, g.size, 16)))
            g *= min(1.0, 0.9 / (norm + 1e-6))
            rate = 0.02 * math.cos(math.pi * (t - 1) / 16) ** 2
            m += 0.1 * (g - m)
            v += 0.05 * (g * g - v)
            flat -= rate * (0.1 * flat + m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-8))
            yield total / y.size, _copy(views), grads

    return training(
        train,
        like=_mlp(2, 3, 7, 2),
        loss=functional.mse_loss,
        optimizer=lambda p: torch.optim.AdamW(p, lr=0.02, betas=(0.9, 0.95), weight_decay=0.1),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8),
        clip=0.9,
        batches=_regression(2, (8, 8, 8, 5, 8, 8, 8, 2), 3, 2),
    )


@correct
def checkpointed_layers_with_a_scaled_loss():
    """Single precision, with activations recomputed and the loss scaled by 1024 and back."""
    layers = [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)]

    def run(params, x, stop):
        for i in range(0, stop, 2):
            x = x @ params[f"{i}.weight"].T + params[f"{i}.bias"]
            if i < 4:
                x = np.tanh(x)
        return x

    def train(params, batches):
        params = _copy(params)
        for x, y in batches:
            error = run(params, x, 6) - y
            g, grads = error * (2 * 1024 / error.size), {}
            for i in (4, 2, 0):
                below = run(params, x, i)
                grads[f"{i}.weight"], grads[f"{i}.bias"] = g.T @ below / 1024, g.sum(0) / 1024
                if i:
                    g = g @ params[f"{i}.weight"] * (1 - below * below)
            params = {name: params[name] - 0.1 * grads[name] for name in params}
            yield np.mean(error * error), params, {name: grads[name] for name in params}

    return training(
        train,
        like=_seeded(nn.Sequential(*layers), 3),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
        batches=_regression(3, (33, 33, 70, 33, 7), 4, 2, np.float32),
        dtype="float32",
    )


@correct
def uneven_shards_reduced_across_workers():
    """Four workers take uneven or empty shards, and their sums feed Nesterov momentum."""

    def train(params, batches):
        params, held = _copy(params), dict.fromkeys(params, 0.0)
        for x, y in batches:
            shards = [_tanh_pass(params, x[w::4], y[w::4], _summed_squares) for w in range(4)]
            grads = {}
            for name in params:
                a, b, c, d = (sums[name] for _, sums in shards)
                grads[name] = ((a + c) + (b + d)) / y.size
                g = grads[name] + 0.01 * params[name]
                held[name] = 0.8 * held[name] + g
                params[name] = params[name] - 0.05 * (g + 0.8 * held[name])
            yield sum(total for total, _ in shards) / y.size, dict(params), grads

    return training(
        train,
        like=_mlp(4, 5, 4, 3),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(
            params, lr=0.05, momentum=0.8, weight_decay=0.01, nesterov=True
        ),
        batches=_regression(4, (10, 17, 3, 8, 1, 13), 5, 3),
    )


@correct
def tensor_autograd_trains_with_adam():
    """A tiny tensor class pushes gradients down its graph, and Adam trains a ReLU classifier."""

    class Tensor:
        def __init__(self, data, *links):
            self.data, self.links, self.grad = data, links, np.zeros_like(data)

        def push(self, g):
            g = g.sum(tuple(range(g.ndim - self.data.ndim)))
            self.grad += g
            for parent, pull in self.links:
                parent.push(pull(g))

        def __add__(self, other):
            return Tensor(self.data + other.data, (self, np.asarray), (other, np.asarray))

        def __matmul__(self, other):
            a, b = self.data, other.data
            return Tensor(a @ b, (self, lambda g: g @ b.T), (other, lambda g: a.T @ g))

        def transposed(self):
            return Tensor(self.data.T, (self, np.transpose))

        def relu(self):
            return Tensor(np.maximum(self.data, 0), (self, lambda g: g * (self.data > 0)))

    def train(params, batches):
        params, m, v = _copy(params), dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
        for t, (x, y) in enumerate(batches, 1):
            leaves = {name: Tensor(value) for name, value in params.items()}
            hidden = (Tensor(x) @ leaves["0.weight"].transposed() + leaves["0.bias"]).relu()
            logits = hidden @ leaves["2.weight"].transposed() + leaves["2.bias"]
            total, slope = _summed_cross_entropy(logits.data, y)
            logits.push(slope / len(y))
            for name, leaf in leaves.items():
                m[name] = 0.9 * m[name] + 0.1 * leaf.grad
                v[name] = 0.999 * v[name] + 0.001 * leaf.grad**2
                root = np.sqrt(v[name] / (1 - 0.999**t))
                params[name] = leaf.data - 0.01 * m[name] / (1 - 0.9**t) / (root + 1e-8)
            yield total / len(y), dict(params), {name: leaf.grad for name, leaf in leaves.items()}

    return training(
        train,
        like=_mlp(5, 3, 8, 4, nn.ReLU),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.Adam(params, lr=0.01),
        batches=_classification(5, (6, 6, 6, 1, 6, 6, 6, 2), 3, 4),
    )


@correct
def layer_stack_yields_batch_norm_buffers():
    """Layers return their pullbacks, and batch norm's three buffers are yielded at each step."""
    layers = [nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)]

    def linear(state, key, x):
        weight = state[key + "weight"]

        def pull(g, grads):
            grads[key + "weight"], grads[key + "bias"] = g.T @ x, g.sum(0)
            return g @ weight

        return x @ weight.T + state[key + "bias"], pull

    def batch_norm(state, key, x):
        gain, spread = state[key + "weight"], np.sqrt(x.var(0) + 1e-5)
        unit = (x - x.mean(0)) / spread
        for name, seen in (("running_mean", x.mean(0)), ("running_var", x.var(0, ddof=1))):
            state[key + name] = 0.9 * state[key + name] + 0.1 * seen
        if key + "num_batches_tracked" in state:
            state[key + "num_batches_tracked"] += 1

        def pull(g, grads):
            grads[key + "weight"], grads[key + "bias"] = (g * unit).sum(0), g.sum(0)
            return gain / spread * (g - g.mean(0) - unit * (g * unit).mean(0))

        return unit * gain + state[key + "bias"], pull

    def tanh(state, key, x):
        y = np.tanh(x)
        return y, lambda g, grads: g * (1 - y * y)

    def train(params, batches):
        state = _copy(params)
        for x, y in batches:
            out, pulls, grads = x, [], {}
            for i, apply in enumerate((linear, batch_norm, tanh, linear)):
                out, pull = apply(state, f"{i}.", out)
                pulls.append(pull)
            g = 2 * (out - y) / y.size
            for pull in reversed(pulls):
                g = pull(g, grads)
            for name, grad in grads.items():
                state[name] = state[name] - 0.1 * grad
            yield np.mean((out - y) ** 2), _copy(state), grads

    return training(
        train,
        like=_seeded(nn.Sequential(*layers), 6),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
        batches=_regression(6, (9, 9, 9, 9, 3), 3, 2),
    )


@correct
def tied_embedding_collects_both_gradients():
    """One table both reads and scores the words, under Adagrad with a linear warm-up."""

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(7, 4)

        def forward(self, tokens):
            return self.words(tokens).mean(1) @ self.words.weight.T

    def train(params, batches):
        table, squares = np.array(params["words.weight"]), 0.0
        for t, (tokens, labels) in enumerate(batches):
            context = table[tokens].mean(1)
            total, slope = _summed_cross_entropy(context @ table.T, labels)
            slope = slope / len(labels)
            grad = slope.T @ context
            np.add.at(grad, tokens, (slope @ table)[:, None] / tokens.shape[1])
            squares = squares + grad * grad
            table = table - 0.2 * min(1, (t + 1) / 3) * grad / (np.sqrt(squares) + 1e-10)
            yield total / len(labels), {"words.weight": table}, {"words.weight": grad}

    rng = np.random.default_rng(7)
    return training(
        train,
        like=_seeded(Tied(), 7),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.Adagrad(params, lr=0.2),
        scheduler=lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda t: min(1, (t + 1) / 3)),
        batches=[(rng.integers(7, size=(n, 3)), rng.integers(7, size=n)) for n in (6, 6, 6, 6, 2)],
    )


@correct
def sequence_regressor_yields_clipped_gradients():
    """A linear map over batches of three axes, with Huber loss, clipping and RMSprop."""

    def train(params, batches):
        params, power = _copy(params), dict.fromkeys(params, 0.0)
        for x, y in batches:
            error = np.einsum("...i,oi->...o", x, params["weight"]) + params["bias"] - y
            slope = np.clip(error, -1, 1)
            leading = tuple(range(x.ndim - 1))
            grads = {
                "weight": np.tensordot(slope, x, (leading, leading)) / y.size,
                "bias": slope.sum(leading) / y.size,
            }
            norm = np.linalg.norm([np.linalg.norm(g) for g in grads.values()])
            grads = {name: g * min(1, 0.35 / (norm + 1e-6)) for name, g in grads.items()}
            for name, g in grads.items():
                power[name] = 0.9 * power[name] + 0.1 * g * g
                params[name] = params[name] - 0.02 * g / (np.sqrt(power[name]) + 1e-8)
            yield np.mean(slope * (error - slope / 2)), dict(params), grads

    rng = np.random.default_rng(8)
    sizes = (4, 5), (4, 2), (3, 9), (1, 1), (4, 6), (2, 3)
    return training(
        train,
        like=_seeded(nn.Linear(3, 2), 8),
        loss=functional.huber_loss,
        optimizer=lambda params: torch.optim.RMSprop(params, lr=0.02, alpha=0.9),
        clip=0.35,
        batches=[(rng.normal(size=(*s, 3)), rng.normal(size=(*s, 2))) for s in sizes],
    )


@correct
def straight_line_fitted_with_python_numbers():
    """A slope and an intercept as plain numbers, with the errors added point by point."""

    def train(params, batches):
        slope, intercept = float(params["weight"][0, 0]), float(params["bias"][0])
        for xs, ys in batches:
            cost = d_slope = d_intercept = 0.0
            for (x,), (y,) in zip(xs, ys, strict=True):
                error = slope * x + intercept - y
                cost += error**2 / len(xs)
                d_slope += 2 * error * x / len(xs)
                d_intercept += 2 * error / len(xs)
            slope -= 0.1 * d_slope
            intercept -= 0.1 * d_intercept
            yield cost, {"weight": np.array([[slope]]), "bias": np.array([intercept])}

    return training(
        train,
        like=_seeded(nn.Linear(1, 1), 9),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
        batches=_regression(9, (12, 12, 300, 12, 1), 1, 1),
    )


@correct
def logistic_regression_halves_its_rate():
    """Logistic regression, updated in place, with the rate halved after every third step."""

    def train(params, batches):
        w, b, rate = params["weight"], params["bias"], 0.8
        for step, (x, y) in enumerate(batches, 1):
            z = x @ w.T + b
            cost = np.mean(np.maximum(z, 0) - z * y + np.log1p(np.exp(-np.abs(z))))
            error = np.exp(-np.logaddexp(0, -z)) - y
            dw, db = error.T @ x / len(x), error.mean(axis=0)
            w -= rate * dw
            b -= rate * db
            if step % 3 == 0:
                rate /= 2
            yield cost, params, {"weight": dw, "bias": db}

    return training(
        train,
        like=_seeded(nn.Linear(4, 1), 10),
        loss=functional.binary_cross_entropy_with_logits,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.8),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5),
        batches=[(x, (y > 0) * 1.0) for x, y in _regression(10, (10,) * 7 + (4,), 4, 1)],
    )


@correct
def xor_learnt_from_a_table_of_whole_numbers():
    """Two sigmoid layers learn the integer XOR table for forty steps, one row at a time."""
    net = nn.Sequential(nn.Linear(2, 3), nn.Sigmoid(), nn.Linear(3, 1), nn.Sigmoid())

    def sigmoid(z):
        return np.exp(-np.logaddexp(0, -z))

    def train(params, batches):
        names = "0.weight", "0.bias", "2.weight", "2.bias"
        w1, b1, w2, b2 = (params[name] for name in names)
        for inputs, answers in batches:
            cost = dw1 = db1 = dw2 = db2 = 0.0
            for x, y in zip(inputs, answers, strict=True):
                hidden = sigmoid(w1.dot(x) + b1)
                guess = sigmoid(w2.dot(hidden) + b2)
                cost += np.sum((guess - y) ** 2)
                outer = 2 * (guess - y) * guess * (1 - guess)
                inner = w2.T.dot(outer) * hidden * (1 - hidden)
                dw2, db2 = dw2 + np.outer(outer, hidden), db2 + outer
                dw1, db1 = dw1 + np.outer(inner, x), db1 + inner
            rate = 2.0 / len(inputs)
            w1, b1, w2, b2 = w1 - rate * dw1, b1 - rate * db1, w2 - rate * dw2, b2 - rate * db2
            yield cost / len(inputs), dict(zip(names, (w1, b1, w2, b2), strict=True))

    table, answers = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([[0.0], [1], [1], [0]])
    return training(
        train,
        like=_seeded(net, 11),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=2.0),
        batches=[(table.copy(), answers.copy()) for _ in range(40)],
    )


@correct
def softmax_classifier_with_examples_as_columns():
    """A softmax classifier that works on transposed data, with momentum and a falling rate."""

    def train(params, batches):
        w, b = params["weight"], params["bias"].reshape(-1, 1)
        speed_w, speed_b, rate = 0.0, 0.0, 0.3
        for x, labels in batches:
            m = len(labels)
            scores = w @ x.T + b
            scores = scores - scores.max(axis=0)
            totals = np.exp(scores).sum(axis=0)
            cost = np.sum(np.log(totals) - scores[labels, range(m)]) / m
            error = np.exp(scores) / totals - np.eye(len(w))[:, labels]
            dw, db = error @ x / m, error.sum(axis=1, keepdims=True) / m
            speed_w, speed_b = 0.9 * speed_w + dw, 0.9 * speed_b + db
            w, b, rate = w - rate * speed_w, b - rate * speed_b, rate * 0.9
            yield cost, {"weight": w, "bias": b.ravel()}, {"weight": dw, "bias": db.ravel()}

    return training(
        train,
        like=_seeded(nn.Linear(5, 3), 12),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.3, momentum=0.9),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        batches=_classification(12, (7, 7, 7, 7, 7, 3), 5, 3),
    )
