"""Training loops: what the samples share."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..parts import log_softmax, seeded
from ..registry import training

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


def loop_call(train, like, batches=None, loss=F.cross_entropy, rule=None, **keywords):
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


def sigmoid_by_tanh(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


class Network:
    """Sigmoid layers under mean squared error, with biases as columns."""

    def __init__(self, params):
        self.shapes = {name: value.shape for name, value in params.items()}
        self.layers = sorted({name.split(".")[0] for name in params})
        self.weights = [params[f"{k}.weight"].copy() for k in self.layers]
        self.biases = [params[f"{k}.bias"].reshape(-1, 1).copy() for k in self.layers]

    def state(self):
        named = {f"{k}.weight": w for k, w in zip(self.layers, self.weights)}
        named |= {f"{k}.bias": b for k, b in zip(self.layers, self.biases)}
        return {name: named[name].reshape(shape) for name, shape in self.shapes.items()}

    def cost(self, z, y):
        a = sigmoid_by_tanh(z)
        return np.mean((a - y) ** 2), 2 * (a - y) * a * (1 - a) / len(a)

    def activate(self, z, below):
        return sigmoid_by_tanh(z)

    def backprop(self, x, y):
        activations = [x]
        for w, b in zip(self.weights[:-1], self.biases):
            activations.append(self.activate(w @ activations[-1] + b, activations[-1]))
        cost, delta = self.cost(self.weights[-1] @ activations[-1] + self.biases[-1], y)
        nabla_w, nabla_b = [], []
        for w, a in zip(self.weights[::-1], activations[::-1]):
            nabla_w.insert(0, delta @ a.T)
            nabla_b.insert(0, delta)
            delta = w.T @ delta * a * (1 - a)
        return cost, nabla_w, nabla_b

    def divisor(self, batch):
        return len(batch)

    def update_mini_batch(self, batch, eta):
        costs, nabla_w, nabla_b = zip(*(self.backprop(x, y) for x, y in batch))
        m = self.divisor(batch)
        self.weights = [w - eta / m * sum(nw) for w, nw in zip(self.weights, zip(*nabla_w))]
        self.biases = [b - eta / m * sum(nb) for b, nb in zip(self.biases, zip(*nabla_b))]
        return sum(costs) / m


def sgd(cls, eta):
    def train(params, batches):
        net = cls(params)
        for xs, ys in batches:
            batch = [(x.reshape(-1, 1), np.reshape(y, (-1, 1))) for x, y in zip(xs, ys)]
            yield net.update_mini_batch(batch, eta), net.state()

    return train


class Classifier(Network):
    def cost(self, z, y):
        logp = z - np.logaddexp.reduce(z, axis=0)
        delta = np.exp(logp)
        delta[y.item()] -= 1
        return -logp[y.item(), 0], delta


def integer_truth_table(cls):
    import torch
    from torch import nn

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        module = nn.Sequential(nn.Linear(2, 3), nn.Sigmoid(), nn.Linear(3, 1), nn.Sigmoid())
    # The table stays integer on the NumPy side; torch's layers and loss need floats.
    module.register_forward_pre_hook(lambda net, args: args[0].to(net[0].weight.dtype))
    x = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    return training(
        sgd(cls, 2.0),
        like=module,
        loss=lambda out, y: torch.nn.functional.mse_loss(out, y.to(out.dtype)),
        optimizer=lambda params: torch.optim.SGD(params, lr=2.0),
        batches=[(x, x[:, :1] ^ x[:, 1:])] * 8,
    )


def perceptron_loop(bias_inside_loop):
    def train(params, batches):
        w, b = params["0.weight"].copy(), params["0.bias"].copy()
        for x, y in batches:
            error = y[:, 0] - (x @ w[0] + b > 0)
            for j in range(x.shape[1]):
                w[0, j] += 0.1 * np.mean(error * x[:, j])
                if bias_inside_loop or j == 0:
                    b += 0.1 * error.mean()
            yield np.mean(error**2), {"0.weight": w.copy(), "0.bias": b.copy()}

    return training(train, like="and", options={"rule": "perceptron"})


class Solver:
    """Linear, ReLU, linear under softmax cross-entropy, trained by plain descent."""

    lr = 0.1

    def __init__(self, params):
        self.params = {name: value.copy() for name, value in params.items()}
        self.state, self.t = {}, 0

    @classmethod
    def train(cls, params, batches):
        solver = cls(params)
        for x, y in solver.iterate(batches):
            solver.t += 1
            loss = solver.step(x, y)
            yield loss, dict(solver.params)

    def iterate(self, batches):
        return batches

    def matrix(self, layer):
        return self.params[f"{layer}.weight"].T

    def gradients(self, inputs, dout):
        return dout.T @ inputs, dout.sum(axis=0)

    def affine(self, layer, inputs):
        return inputs @ self.matrix(layer) + self.params[f"{layer}.bias"]

    def criterion(self, scores, y):
        shifted = scores - scores.max(axis=1, keepdims=True)
        logp = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        onehot = np.eye(scores.shape[1], dtype=scores.dtype)[y]
        return -(onehot * logp).sum() / len(y), (np.exp(logp) - onehot) / len(y)

    def direction(self, name, grad):
        return grad

    def update(self, layer, inputs, dout):
        for kind, grad in zip(("weight", "bias"), self.gradients(inputs, dout)):
            name = f"{layer}.{kind}"
            self.params[name] = self.params[name] - self.lr * self.direction(name, grad)

    def backward(self, layer, inputs, dout):
        below = dout @ self.matrix(layer).T
        self.update(layer, inputs, dout)
        return below

    def step(self, x, y):
        hidden = np.maximum(self.affine(0, x), 0)
        loss, dscores = self.criterion(self.affine(2, hidden), y)
        self.backward(0, x, self.backward(2, hidden, dscores) * (hidden > 0))
        return loss


class Momentum(Solver):
    def direction(self, name, grad):
        self.state[name] = 0.9 * self.state.get(name, 0) + grad
        return self.state[name]


class Adam(Solver):
    lr = 0.01

    def moments(self, name, grad):
        m, v = self.state.get(name, (0, 0))
        self.state[name] = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad**2
        return self.state[name]

    def direction(self, name, grad):
        m, v = self.moments(name, grad)
        return m / (1 - 0.9**self.t) / (np.sqrt(v / (1 - 0.999**self.t)) + 1e-8)


def blobs(cls, sizes=(8,) * 10, dtype="float64"):
    """The call that checks a solver on three classes of five features."""
    import torch
    from torch import nn

    def make_optimizer(params):
        if issubclass(cls, Adam):
            return torch.optim.Adam(params, lr=0.01)
        return torch.optim.SGD(params, lr=0.1, momentum=0.9 if issubclass(cls, Momentum) else 0)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(17)
        module = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    rng = np.random.default_rng(17)
    centres, labels = rng.normal(size=(3, 5)), [rng.integers(3, size=n) for n in sizes]
    return training(
        cls.train,
        like=module,
        loss=nn.functional.cross_entropy,
        optimizer=make_optimizer,
        batches=[((centres[y] + rng.normal(size=(len(y), 5))).astype(dtype), y) for y in labels],
        dtype=dtype,
    )


def sigmoid(z):
    e = np.exp(-np.abs(z))
    return np.where(z >= 0, 1, e) / (1 + e)


# Each activation comes with its slope, as a function of its output.
SIGMOID = (sigmoid, lambda a: a * (1 - a))


def sigmoid_cross_entropy(z, y):
    losses = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
    return losses.mean(), (sigmoid(z) - y) / z.size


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


def sgd_loop(lr, activation=TANH, loss=cross_entropy):
    def train(params, batches):
        for x, y in batches:
            value, grads = backprop(params, x, y, activation, loss)
            params = descend(params, grads, lr)
            yield value, params

    return train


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
