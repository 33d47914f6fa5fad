"""Whole training loops in uncommon styles, and the plumbing that their faulty kin share."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from .further_forms import logistic
from .further_modules import seeded
from .further_slips import log_softmax
from .registry import correct, training

# Each activation, with its slope as a function of its output.
TANH = np.tanh, lambda a: 1 - a * a
RELU = lambda z: np.maximum(z, 0), lambda a: a > 0


class Counts(nn.Sequential):
    """A stack that takes integer features."""

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype))


def network(activation, stack=nn.Sequential):
    return seeded(lambda: stack(nn.Linear(4, 6), activation(), nn.Linear(6, 3)))


def data(sizes=(8,) * 10, labels=True, dtype="float64"):
    rng = np.random.default_rng(3)
    batches = []
    for n in sizes:
        x = rng.integers(-3, 4, (n, 4)) if dtype == "int64" else rng.normal(size=(n, 4))
        y = rng.integers(3, size=n) if labels else rng.normal(size=(n, 3))
        batches.append((x.astype(dtype), y))
    return batches


def run(train, like, batches=None, loss=F.cross_entropy, rule=None, **keywords):
    rule = rule or (lambda params: torch.optim.SGD(params, lr=0.1))
    batches = batches or data()
    return training(train, like=like, loss=loss, optimizer=rule, batches=batches, **keywords)


def classify(z, y):
    log_p, hot = log_softmax(z), np.eye(z.shape[1], dtype=z.dtype)[y]
    return -(hot * log_p).sum() / len(z), (np.exp(log_p) - hot) / len(z)


def gradients(params, x, y, activation=TANH, loss=classify):
    """The loss and gradients of a network with one hidden layer."""
    squash, slope = activation
    hidden = squash(x @ params["0.weight"].T + params["0.bias"])
    value, dz = loss(hidden @ params["2.weight"].T + params["2.bias"], y)
    dh = dz @ params["2.weight"] * slope(hidden)
    grads = {"0.weight": dh.T @ x, "0.bias": dh.sum(0)}
    return value, grads | {"2.weight": dz.T @ hidden, "2.bias": dz.sum(0)}


def descend(params, grads, lr=0.1):
    return {name: p - lr * grads[name] for name, p in params.items()}


class Scalar:
    """A number on a tape, with its parents and its slope in each."""

    def __init__(self, tape, value, *parents):
        self.tape, self.value, self.parents, self.grad = tape, value, parents, 0.0
        tape.append(self)

    def __add__(self, other):
        return Scalar(self.tape, self.value + other.value, (self, 1.0), (other, 1.0))

    def __mul__(self, other):
        return Scalar(self.tape, self.value * other.value, (self, other.value), (other, self.value))

    def sigmoid(self):
        e = math.exp(-abs(self.value))
        value = (1 if self.value >= 0 else e) / (1 + e)
        return Scalar(self.tape, value, (self, e / (1 + e) ** 2))


def scalar_loop(combine):
    """`combine(old, new)` merges two gradients that arrive at one node."""

    def train(params, batches, lr=13.0):
        for x, y in batches:
            tape = []
            lift = np.frompyfunc(lambda value, tape=tape: Scalar(tape, float(value)), 1, 1)
            nodes, a = {name: lift(p) for name, p in params.items()}, lift(x)
            for layer in "02":
                z = a.dot(nodes[f"{layer}.weight"].T) + nodes[f"{layer}.bias"]
                a = np.frompyfunc(Scalar.sigmoid, 1, 1)(z)
            error = a + lift(-y)
            loss = (error * error).sum() * lift(1 / y.size)
            loss.grad = 1.0
            for node in reversed(tape):
                for parent, slope in node.parents:
                    parent.grad = combine(parent.grad, slope * node.grad)
            read = np.vectorize(lambda node: node.grad, otypes=[float])
            grads = {name: read(node) for name, node in nodes.items()}
            params = descend(params, grads, lr)
            yield loss.value, params, grads

    return train


@correct
def xor_on_a_scalar_tape():
    """Every number is a node of an autograd graph, held in object arrays."""
    return training(scalar_loop(lambda old, new: old + new), like="xor")


@correct
def digits_one_column_at_a_time():
    """Backprop on single column vectors, summed and then scaled by rate over batch size."""

    def train(params, batches):
        for x, y in batches:
            total, sums = 0.0, {name: np.zeros_like(p) for name, p in params.items()}
            for image, label in zip(x, y):
                columns = [image.reshape(-1, 1)]
                for layer in "024":
                    z = params[f"{layer}.weight"] @ columns[-1] + params[f"{layer}.bias"][:, None]
                    columns.append(logistic(z))
                log_p = log_softmax(z.T).T
                total -= log_p[label, 0]
                delta = np.exp(log_p)
                delta[label] -= 1
                for layer, a in zip("420", columns[-2::-1]):
                    sums[f"{layer}.weight"] += delta @ a.T
                    sums[f"{layer}.bias"] += delta[:, 0]
                    delta = params[f"{layer}.weight"].T @ delta * a * (1 - a)
            params = descend(params, sums, 0.3 / len(x))
            yield total / len(x), params

    return training(train, like="mnist-small", options={"schedule": "constant"})


@correct
def ball_on_signed_margins():
    """The sigmoid and the loss are fused into a softplus of the signed logit."""

    def margin_loss(z, y):
        sign = 1 - 2 * y.reshape(z.shape)
        return np.logaddexp(0, sign * z).mean(), sign * logistic(sign * z) / len(z)

    def train(params, batches):
        for x, y in batches:
            loss, grads = gradients(params, x, y, RELU, margin_loss)
            params = descend(params, grads, 0.5)
            yield loss, params, grads

    return training(train, like="ball")


@correct
def gate_with_the_bias_as_a_weight():
    """A column of ones carries the bias, and the yielded arrays are views of one matrix."""

    def train(params, batches):
        theta = np.column_stack([params["0.weight"], params["0.bias"]])
        for x, y in batches:
            x = np.column_stack([x, np.ones(len(x))])
            p = 0.5 + 0.5 * np.tanh(x @ theta.T / 2)
            theta = theta + ((y - p) * (p - p * p)).T @ x / len(x)
            yield np.mean((y - p) ** 2), {"0.weight": theta[:, :-1], "0.bias": theta[:, -1]}

    return training(train, like="nor")


@correct
def tanh_regression_under_folded_adam():
    """Adam in place, with both corrections folded into the rate and eps; no gradients yielded."""

    def squared(z, y):
        return np.vdot(z - y, z - y) / z.size, (z - y) / (z.size / 2)

    def train(params, batches):
        m, v = dict.fromkeys(params, 0.0), dict.fromkeys(params, 0.0)
        for t, (x, y) in enumerate(batches, 1):
            loss, grads = gradients(params, x, y, loss=squared)
            root = math.sqrt(-math.expm1(t * math.log(0.999)))
            for name, g in grads.items():
                m[name] += (1 - 0.9) * (g - m[name])
                v[name] += (1 - 0.999) * (g * g - v[name])
                params[name] -= (
                    0.01 * root / (1 - 0.9**t) * m[name] / (v[name] ** 0.5 + 1e-8 * root)
                )
            yield loss, params

    batches = data((8,) * 20, labels=False)
    return run(train, network(nn.Tanh), batches, F.mse_loss, lambda p: torch.optim.Adam(p, lr=0.01))


@correct
def relu_float32_in_micro_batches():
    """Gradients of pieces of three rows are weighted and added before one momentum step."""

    def train(params, batches):
        velocity = dict.fromkeys(params, 0)
        for x, y in batches:
            loss, grads = 0, dict.fromkeys(params, 0)
            for start in range(0, len(x), 3):
                rows = slice(start, start + 3)
                share = len(x[rows]) / len(x)
                value, part = gradients(params, x[rows], y[rows], RELU)
                loss, grads = loss + share * value, descend(grads, part, -share)
            velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
            params = descend(params, velocity, 0.05)
            yield loss, params, grads

    def rule(params):
        return torch.optim.SGD(params, lr=0.05, momentum=0.9)

    batches = data((8, 8, 5, 1) * 4, dtype="float32")
    return run(train, network(nn.ReLU), batches, rule=rule, dtype="float32")


@correct
def float32_with_float64_master_weights():
    """The loop runs in float64 and yields float32 copies."""

    def train(params, batches):
        master = {name: p.astype(np.float64) for name, p in params.items()}
        for x, y in batches:
            loss, grads = gradients(master, x.astype(np.float64), y)
            master = descend(master, grads)
            yield np.float32(loss), {name: p.astype(np.float32) for name, p in master.items()}

    return run(train, network(nn.Tanh), data((8,) * 25, dtype="float32"), dtype="float32")


@correct
def integer_features_by_complex_step():
    """No backprop: each gradient is the imaginary part of a loss at a complex nudge."""

    def loss(params, x, y):
        hidden = np.tanh(x @ params["0.weight"].T + params["0.bias"])
        z = hidden @ params["2.weight"].T + params["2.bias"]
        z = z - z.real.max(1, keepdims=True)
        return np.mean(np.log(np.exp(z).sum(1)) - z[np.arange(len(z)), y])

    def train(params, batches):
        for x, y in batches:
            grads = {name: np.empty_like(p) for name, p in params.items()}
            for name, p in params.items():
                for at in np.ndindex(p.shape):
                    nudged = p.astype(complex)
                    nudged[at] += 1e-30j
                    grads[name][at] = loss(params | {name: nudged}, x, y).imag * 1e30
            before, params = loss(params, x, y), descend(params, grads)
            yield before, params, grads

    return run(train, network(nn.Tanh, Counts), data((6,) * 6, dtype="int64"))
