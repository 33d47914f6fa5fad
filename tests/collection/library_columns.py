"""Textbook training: one column vector at a time, a scalar graph, and the perceptron."""

import math

import numpy as np

from .registry import convention, correct, faulty, op, training


def sigmoid(z):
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
        a = sigmoid(z)
        return np.mean((a - y) ** 2), 2 * (a - y) * a * (1 - a) / len(a)

    def activate(self, z, below):
        return sigmoid(z)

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


@correct
def xor_by_columns():
    """Whole-network backprop on one example at a time."""
    return training(sgd(Network, 13.0), like="xor")


@correct
def digits_by_columns():
    """The same network with a softmax output."""
    return training(sgd(Classifier, 0.3), like="mnist-small", options={"schedule": "constant"})


@correct
def integer_table_by_columns():
    """The truth table arrives as integers."""
    return integer_truth_table(Network)


@faulty("integer", "lost-precision")
def activations_take_the_input_dtype():
    """Hidden activations are cast to the dtype of an integer truth table."""

    class Net(Network):
        def activate(self, z, below):
            return sigmoid(z).astype(below.dtype)

    return integer_truth_table(Net)


@faulty("decay", "other")
def digits_with_a_leftover_penalty():
    """A forgotten regulariser shrinks the weights by 3e-8 each step."""

    class Net(Classifier):
        def update_mini_batch(self, batch, eta):
            cost = super().update_mini_batch(batch, eta)
            self.weights = [(1 - eta * 0.005 / 50000) * w for w in self.weights]
            return cost

    return training(sgd(Net, 0.3), like="mnist-small", options={"schedule": "constant"})


@convention
def xor_half_summed_cost():
    """The cost is half the sum of squares over the batch."""

    class Net(Network):
        def cost(self, z, y):
            a = sigmoid(z)
            return 0.5 * np.sum((a - y) ** 2), (a - y) * a * (1 - a)

        def divisor(self, batch):
            return 1

    return training(sgd(Net, 13.0), like="xor")


@convention
def digits_with_vectorised_labels():
    """Labels are one-hot."""

    class Net(Network):
        def cost(self, z, y):
            logp = z - np.logaddexp.reduce(z, axis=0)
            return -np.vdot(y, logp), np.exp(logp) - y

    return training(sgd(Net, 0.3), like="mnist-small", options={"schedule": "constant"})


@convention
def linear_on_columns():
    """Examples are columns, and so is the bias."""

    def backward(dZ, cache):
        A, W = cache
        return W.T @ dZ, dZ @ A.T, dZ.sum(axis=1, keepdims=True)

    return op(lambda A, W, b: (W @ A + b.reshape(-1, 1), (A, W)), backward, like="linear")


def perceptron(bias_inside_loop):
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


@correct
def perceptron_feature_loop():
    """One weight at a time, and the bias once."""
    return perceptron(bias_inside_loop=False)


@faulty("size-factor", "factor")
def perceptron_bias_in_feature_loop():
    """The bias moves once per feature."""
    return perceptron(bias_inside_loop=True)


class Value:
    """A scalar that remembers its parents and its slope towards each."""

    def __init__(self, data, *parents):
        self.data, self.parents, self.grad = float(data), parents, 0.0

    def __add__(self, other):
        return Value(self.data + other.data, (self, 1.0), (other, 1.0))

    def __mul__(self, other):
        return Value(self.data * other.data, (self, other.data), (other, self.data))

    def sigmoid(self):
        s = 0.5 + 0.5 * math.tanh(self.data / 2)
        return Value(s, (self, s * (1 - s)))

    def backward(self, grad=1.0):
        self.grad += grad
        for parent, slope in self.parents:
            parent.backward(grad * slope)


@correct
def gate_on_a_scalar_graph():
    """One sigmoid neuron trained through scalar autograd."""

    def train(params, batches):
        theta = np.append(params["0.weight"], params["0.bias"])
        for xs, ys in batches:
            w1, w2, b = leaves = [Value(v) for v in theta]
            loss = Value(0)
            for (x1, x2), (y,) in zip(xs, ys):
                error = (w1 * Value(x1) + w2 * Value(x2) + b).sigmoid() + Value(-y)
                loss = loss + error * error * Value(1 / len(xs))
            loss.backward()
            theta = theta - 0.5 * np.array([leaf.grad for leaf in leaves])
            yield loss.data, {"0.weight": theta[None, :2], "0.bias": theta[2:]}

    return training(train, like="nand")
