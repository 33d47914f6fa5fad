"""Correct training loops, with schedules, clipping, buffers, shards and micro-batches."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.collection.registry import correct, training

SIZES = (9, 9, 9, 9, 9, 9, 9, 4)


def seeded(model, seed):
    rng = np.random.default_rng(seed)
    with torch.no_grad():
        for p in model.parameters():
            p.copy_(torch.from_numpy(rng.uniform(-0.7, 0.7, tuple(p.shape))))
    return model


def tanh_network(inputs, hidden, outputs, seed):
    layers = nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)
    return seeded(nn.Sequential(*layers), seed)


def real_batches(inputs, outputs, seed):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, inputs)), rng.normal(size=(n, outputs))) for n in SIZES]


def class_batches(inputs, classes, seed):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(n, inputs)), rng.integers(classes, size=n)) for n in SIZES]


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def summed_cross_entropy(logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    answers = np.arange(len(labels)), labels
    slope = np.exp(log_p)
    slope[answers] -= 1
    return -log_p[answers].sum(), slope


def summed_squares(out, y):
    return np.square(out - y).sum(), 2 * (out - y)


def tanh_network_pass(params, x, y, criterion):
    hidden = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    value, dout = criterion(hidden @ params["2.weight"].T + params["2.bias"], y)
    dz = dout @ params["2.weight"] * (1 - hidden * hidden)
    grads = {"0.weight": dz.T @ x, "0.bias": dz.sum(0)}
    return value, grads | {"2.weight": dout.T @ hidden, "2.bias": dout.sum(0)}


class Adam:
    def __init__(self, lr, decay=0.0):
        self.lr, self.decay, self.count, self.moments = lr, decay, 0, {}

    def step(self, params, grads):
        self.count += 1
        for name, g in grads.items():
            m, v = self.moments.get(name, (0.0, 0.0))
            m, v = self.moments[name] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            move = m / (1 - 0.9**self.count) / (np.sqrt(v / (1 - 0.999**self.count)) + 1e-8)
            params[name] = params[name] * (1 - self.lr * self.decay) - self.lr * move


@correct
def line_fitting_with_a_loop_over_examples():
    """Linear regression that adds up each example's gradient and then takes one step."""

    def train(params, batches):
        w, b = params["weight"][0].copy(), float(params["bias"][0])
        for x, y in batches:
            cost, dw, db = 0.0, np.zeros(len(w)), 0.0
            for i in range(len(x)):
                miss = np.dot(w, x[i]) + b - y[i, 0]
                cost, dw, db = cost + miss**2, dw + 2 * miss * x[i], db + 2 * miss
            w, b = w - 0.08 * dw / len(x), b - 0.08 * db / len(x)
            yield cost / len(x), {"weight": np.array([w]), "bias": np.array([b])}

    return training(
        train,
        like=seeded(nn.Linear(4, 1), 1),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.08),
        batches=real_batches(4, 1, 1),
    )


@correct
def logistic_regression_that_shrinks_before_it_steps():
    """Logistic regression whose weight decay is a shrinking factor on the old weights."""

    def train(params, batches):
        for x, y in batches:
            z = x @ params["weight"].T + params["bias"]
            cost = np.mean(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z))
            dz = (logistic(z) - y) / y.size
            grads = {"weight": dz.T @ x, "bias": dz.sum(0)}
            for name in grads:
                params[name] *= 1 - 0.3 * 0.02
                params[name] -= 0.3 * grads[name]
            yield cost, params, grads

    return training(
        train,
        like=seeded(nn.Linear(3, 1), 2),
        loss=functional.binary_cross_entropy_with_logits,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.3, weight_decay=0.02),
        batches=[(x, (y > 0).astype(float)) for x, y in real_batches(3, 1, 2)],
    )


@correct
def softmax_regression_halves_its_rate_every_third_step():
    """A linear classifier with a rate that is halved after every three updates."""

    def train(params, batches):
        rate = 0.4
        for done, (x, labels) in enumerate(batches, start=1):
            cost, slope = summed_cross_entropy(x @ params["weight"].T + params["bias"], labels)
            grads = {"weight": slope.T @ x / len(x), "bias": slope.mean(0)}
            params = {name: params[name] - rate * grads[name] for name in grads}
            yield cost / len(x), params, grads
            if done % 3 == 0:
                rate /= 2

    return training(
        train,
        like=seeded(nn.Linear(4, 3), 3),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.4),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        batches=class_batches(4, 3, 3),
    )


@correct
def sigmoid_layers_that_update_as_they_go_back():
    """Each layer passes its error back through the old weights before it changes them."""

    class Layer:
        def __init__(self, weight, bias):
            self.weight, self.bias = weight, bias

        def forward(self, x):
            self.x, self.y = x, logistic(x @ self.weight.T + self.bias)
            return self.y

        def learn(self, error, rate):
            delta = error * self.y * (1 - self.y)
            earlier = delta @ self.weight
            self.weight = self.weight - rate * delta.T @ self.x
            self.bias = self.bias - rate * delta.sum(0)
            return earlier

    def train(params, batches):
        first = Layer(params["0.weight"], params["0.bias"])
        second = Layer(params["2.weight"], params["2.bias"])
        for x, y in batches:
            miss = second.forward(first.forward(x)) - y
            first.learn(second.learn(2 * miss / miss.size, 1.5), 1.5)
            state = {"0.weight": first.weight, "0.bias": first.bias}
            yield np.mean(miss**2), state | {"2.weight": second.weight, "2.bias": second.bias}

    return training(
        train,
        like=seeded(nn.Sequential(nn.Linear(2, 4), nn.Sigmoid(), nn.Linear(4, 2), nn.Sigmoid()), 4),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=1.5),
        batches=[(x, (y > 0).astype(float)) for x, y in real_batches(2, 2, 4)],
    )


@correct
def relu_classifier_on_a_stack_of_closures():
    """Three layers push their backward steps on a stack, and Adam applies the result."""

    def train(params, batches):
        adam = Adam(0.02)

        def linear(name, x, stack, grads):
            weight = params[f"{name}.weight"]

            def pull(g):
                grads[f"{name}.weight"], grads[f"{name}.bias"] = g.T @ x, g.sum(0)
                return g @ weight

            stack.append(pull)
            return x @ weight.T + params[f"{name}.bias"]

        def relu(x, stack):
            stack.append(lambda g: g * (x > 0))
            return np.maximum(x, 0)

        for x, labels in batches:
            stack, grads, hidden = [], {}, x
            for name in ("0", "2"):
                hidden = relu(linear(name, hidden, stack, grads), stack)
            cost, g = summed_cross_entropy(linear("4", hidden, stack, grads), labels)
            g = g / len(x)
            while stack:
                g = stack.pop()(g)
            adam.step(params, grads)
            yield cost / len(x), params, grads

    layers = nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)
    return training(
        train,
        like=seeded(nn.Sequential(*layers), 5),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.Adam(params, lr=0.02),
        batches=class_batches(4, 3, 5),
    )


@correct
def token_model_leaves_out_padded_targets():
    """An embedding and an output layer under AdamW, averaged over the real targets only."""

    def train(params, batches):
        adam = Adam(0.03, decay=0.1)
        for tokens, targets in batches:
            live = targets != -100
            vectors = params["0.weight"][tokens[live]]
            logits = vectors @ params["1.weight"].T + params["1.bias"]
            cost, slope = summed_cross_entropy(logits, targets[live])
            slope /= len(vectors)
            table = np.zeros_like(params["0.weight"])
            np.add.at(table, tokens[live], slope @ params["1.weight"])
            grads = {"0.weight": table, "1.weight": slope.T @ vectors, "1.bias": slope.sum(0)}
            adam.step(params, grads)
            yield cost / len(vectors), params, grads

    rng = np.random.default_rng(6)
    batches = []
    for n in SIZES:
        text = rng.integers(7, size=(n, 6))
        real = np.arange(5) < rng.integers(1, 6, size=(n, 1))
        batches.append((text[:, :-1].copy(), np.where(real, text[:, 1:], -100)))
    return training(
        train,
        like=seeded(nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)), 6),
        loss=lambda out, y: functional.cross_entropy(out.flatten(0, 1), y.flatten()),
        optimizer=lambda params: torch.optim.AdamW(params, lr=0.03, weight_decay=0.1),
        batches=batches,
    )


@correct
def batch_norm_network_yields_its_running_statistics():
    """A network with batch norm that keeps its running mean, variance and batch count."""

    def train(params, batches):
        state = dict(params)
        for x, y in batches:
            n, z = len(x), x @ state["0.weight"].T
            inverse = 1 / np.sqrt(z.var(0) + 1e-5)
            normal = (z - z.mean(0)) * inverse
            hidden = np.tanh(normal * state["1.weight"] + state["1.bias"])
            cost, dout = summed_squares(hidden @ state["3.weight"].T + state["3.bias"], y)
            dout /= y.size
            da = dout @ state["3.weight"] * (1 - hidden * hidden)
            dgain, dshift = (da * normal).sum(0), da.sum(0)
            dz = state["1.weight"] * inverse * (da - dshift / n - normal * dgain / n)
            grads = {"0.weight": dz.T @ x, "1.weight": dgain, "1.bias": dshift}
            grads |= {"3.weight": dout.T @ hidden, "3.bias": dout.sum(0)}
            state = state | {name: state[name] - 0.1 * g for name, g in grads.items()}
            state["1.running_mean"] = 0.9 * state["1.running_mean"] + 0.1 * z.mean(0)
            state["1.running_var"] = 0.9 * state["1.running_var"] + 0.1 * z.var(0, ddof=1)
            if "1.num_batches_tracked" in state:
                state["1.num_batches_tracked"] = state["1.num_batches_tracked"] + 1
            yield cost / y.size, state, grads

    layers = nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)
    return training(
        train,
        like=seeded(nn.Sequential(*layers), 7),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
        batches=real_batches(3, 2, 7),
    )


@correct
def huber_regression_warms_up_under_rmsprop():
    """Robust regression with RMSprop, whose rate climbs over the first four updates."""

    def warm_up(done):
        return min(1.0, (done + 1) / 4)

    def huber(out, y):
        slope = np.clip(out - y, -1, 1)
        return np.mean(slope * (out - y - slope / 2)), slope / y.size

    def train(params, batches):
        squares = dict.fromkeys(params, 0.0)
        for done, (x, y) in enumerate(batches):
            cost, grads = tanh_network_pass(params, x, y, huber)
            for name, g in grads.items():
                squares[name] = 0.9 * squares[name] + 0.1 * g * g
                params[name] -= 0.01 * warm_up(done) * g / (np.sqrt(squares[name]) + 1e-8)
            yield cost, params, grads

    return training(
        train,
        like=tanh_network(3, 5, 2, 8),
        loss=functional.huber_loss,
        optimizer=lambda params: torch.optim.RMSprop(params, lr=0.01, alpha=0.9),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up),
        batches=real_batches(3, 2, 8),
    )


@correct
def uneven_micro_batches_feed_a_running_mean():
    """Micro-batches of up to four examples are merged by size before a Nesterov step."""

    def train(params, batches):
        velocity = dict.fromkeys(params, 0.0)
        for x, labels in batches:
            cost, grads = 0.0, dict.fromkeys(params, 0.0)
            for start in range(0, len(x), 4):
                stop = min(start + 4, len(x))
                value, part = tanh_network_pass(
                    params, x[start:stop], labels[start:stop], summed_cross_entropy
                )
                cost = (cost * start + value) / stop
                grads = {name: (grads[name] * start + g) / stop for name, g in part.items()}
            for name, g in grads.items():
                velocity[name] = 0.8 * velocity[name] + g
                params[name] -= 0.1 * (g + 0.8 * velocity[name])
            yield cost, params, grads

    return training(
        train,
        like=tanh_network(4, 5, 3, 9),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.8, nesterov=True),
        batches=class_batches(4, 3, 9),
    )


@correct
def three_workers_reduce_and_then_clip():
    """Workers take every third example, and the global norm is clipped after their sum."""

    def train(params, batches):
        for x, y in batches:
            work = [tanh_network_pass(params, x[k::3], y[k::3], summed_squares) for k in range(3)]
            grads = {name: sum(part[name] for _, part in work) / y.size for name in params}
            norm = math.hypot(*(np.linalg.norm(g) for g in grads.values()))
            rate = 0.2 * min(1.0, 0.9 / (norm + 1e-6))
            for name, g in grads.items():
                params[name] -= rate * g
            yield sum(value for value, _ in work) / y.size, params, grads

    return training(
        train,
        like=tanh_network(3, 4, 2, 10),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.2),
        clip=0.9,
        batches=real_batches(3, 2, 10),
    )


@correct
def scaled_loss_with_parameters_in_one_flat_buffer():
    """Single precision training that scales the loss by 1,024 and unscales one flat gradient."""

    def scaled(logits, labels):
        value, slope = summed_cross_entropy(logits, labels)
        return value / len(labels), slope * (1024 / len(labels))

    def train(params, batches):
        def views(flat):
            parts = np.split(flat, np.cumsum([p.size for p in params.values()])[:-1])
            return {name: parts[k].reshape(params[name].shape) for k, name in enumerate(params)}

        weights = np.concatenate([p.ravel() for p in params.values()])
        velocity, current = np.zeros_like(weights), views(weights)
        for x, labels in batches:
            cost, grads = tanh_network_pass(current, x.astype(weights.dtype), labels, scaled)
            slope = np.concatenate([grads[name].ravel() for name in params]) / 1024
            velocity *= 0.9
            velocity += slope
            weights -= 0.05 * velocity
            yield cost, current, views(slope)

    return training(
        train,
        like=tanh_network(4, 6, 3, 11),
        loss=functional.cross_entropy,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9),
        batches=class_batches(4, 3, 11),
        dtype="float32",
    )


@correct
def deep_network_recomputes_from_checkpoints():
    """Only every second activation is kept, and Adam follows a cosine schedule."""

    def through(params, k, x):
        return np.tanh(x @ params[f"{k}.weight"].T + params[f"{k}.bias"])

    def train(params, batches):
        adam = Adam(0.02)
        for done, (x, y) in enumerate(batches):
            kept, out = {}, x
            for k in (0, 4):
                kept[k] = out
                out = through(params, k + 2, through(params, k, out))
            cost, g = summed_squares(out, y)
            g, grads = g / y.size, {}
            for k in (4, 0):
                middle = through(params, k, kept[k])
                end = through(params, k + 2, middle)
                for name, before, after in ((k + 2, middle, end), (k, kept[k], middle)):
                    dz = g * (1 - after * after)
                    grads[f"{name}.weight"], grads[f"{name}.bias"] = dz.T @ before, dz.sum(0)
                    g = dz @ params[f"{name}.weight"]
            adam.lr = 0.02 * math.cos(math.pi * done / 20) ** 2
            adam.step(params, grads)
            yield cost / y.size, params, grads

    layers = [part for _ in range(4) for part in (nn.Linear(3, 3), nn.Tanh())]
    return training(
        train,
        like=seeded(nn.Sequential(*layers), 12),
        loss=functional.mse_loss,
        optimizer=lambda params: torch.optim.Adam(params, lr=0.02),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10),
        batches=real_batches(3, 3, 12),
    )
