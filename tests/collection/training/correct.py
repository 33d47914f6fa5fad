"""Training loops: correct samples."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..parts import adam_direction, log_softmax, logistic
from ..registry import correct, training
from .parts import (
    RELU,
    SIGMOID,
    Adam,
    Classifier,
    Counts,
    Momentum,
    Network,
    Solver,
    backprop,
    bag_of_tokens,
    blobs,
    classifier,
    cross_entropy,
    data,
    descend,
    gradients,
    integer_truth_table,
    loop_call,
    network,
    normalised_classifier,
    perceptron_loop,
    regression,
    scalar_loop,
    sgd,
    sgd_loop,
    sigmoid,
    sigmoid_cross_entropy,
)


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
    return loop_call(
        train, network(nn.Tanh), batches, F.mse_loss, lambda p: torch.optim.Adam(p, lr=0.01)
    )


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
    return loop_call(train, network(nn.ReLU), batches, rule=rule, dtype="float32")


@correct
def float32_with_float64_master_weights():
    """The loop runs in float64 and yields float32 copies."""

    def train(params, batches):
        master = {name: p.astype(np.float64) for name, p in params.items()}
        for x, y in batches:
            loss, grads = gradients(master, x.astype(np.float64), y)
            master = descend(master, grads)
            yield np.float32(loss), {name: p.astype(np.float32) for name, p in master.items()}

    return loop_call(train, network(nn.Tanh), data((8,) * 25, dtype="float32"), dtype="float32")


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

    return loop_call(train, network(nn.Tanh, Counts), data((6,) * 6, dtype="int64"))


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


@correct
def perceptron_feature_loop():
    """One weight at a time, and the bias once."""
    return perceptron_loop(bias_inside_loop=False)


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


@correct
def solver_momentum_float32():
    """Momentum in float32, with a short last batch."""
    return blobs(Momentum, (8,) * 11 + (3,), "float32")


@correct
def solver_adam():
    """Each layer's backward also takes its Adam step."""
    return blobs(Adam, (8,) * 24)


@correct
def solver_shuffles_within_batches():
    """Inputs and labels share one permutation, which changes only the order of the sums."""

    class Shuffled(Solver):
        def step(self, x, y):
            order = np.random.default_rng(self.t).permutation(len(x))
            return super().step(x[order], y[order])

    return blobs(Shuffled)


@correct
def xor_written_out():
    """Every line of a 2-2-1 network, updating in place at whatever rate it is given."""

    def train(params, batches, lr=13.0):
        w1, b1, w2, b2 = (params[k] for k in ("0.weight", "0.bias", "2.weight", "2.bias"))
        for x, y in batches:
            hidden = sigmoid(x @ w1.T + b1)
            out = sigmoid(hidden @ w2.T + b2)
            d_out = 2 * (out - y) / len(x) * out * (1 - out)
            d_hidden = d_out @ w2 * hidden * (1 - hidden)
            w2 -= lr * d_out.T @ hidden
            b2 -= lr * d_out.sum(axis=0)
            w1 -= lr * d_hidden.T @ x
            b1 -= lr * d_hidden.sum(axis=0)
            yield np.mean((out - y) ** 2), params

    return training(train, like="xor")


class Scalar:
    """A number that remembers its parents, and its slope with respect to each."""

    def __init__(self, value, *parents):
        self.value, self.parents, self.grad = value, parents, 0.0

    def __add__(self, other):
        return Scalar(self.value + other.value, (self, 1.0), (other, 1.0))

    def __mul__(self, other):
        return Scalar(self.value * other.value, (self, other.value), (other, self.value))

    def sigmoid(self):
        s = float(sigmoid(self.value))
        return Scalar(s, (self, s * (1 - s)))

    def backward(self, grad):
        self.grad += grad
        for parent, slope in self.parents:
            parent.backward(grad * slope)


@correct
def nand_on_a_scalar_graph():
    """A scalar autograd graph is built for each example, and gradients gather in its leaves."""

    def train(params, batches):
        leaves = [Scalar(float(v)) for v in (*params["0.weight"][0], *params["0.bias"])]
        w1, w2, b = leaves
        for x, y in batches:
            loss = 0.0
            for (x1, x2), (target,) in zip(x.tolist(), y.tolist()):
                error = (w1 * Scalar(x1) + w2 * Scalar(x2) + b).sigmoid() + Scalar(-target)
                (error * error).backward(1 / len(x))
                loss += error.value**2 / len(x)
            for leaf in leaves:
                leaf.value, leaf.grad = leaf.value - 0.5 * leaf.grad, 0.0
            yield (
                loss,
                {"0.weight": np.array([[w1.value, w2.value]]), "0.bias": np.array([b.value])},
            )

    return training(train, like="nand")


@correct
def perceptron():
    """The perceptron rule, averaged over the batch."""

    def train(params, batches):
        for x, y in batches:
            error = y - (x @ params["0.weight"].T + params["0.bias"] > 0).astype(float)
            params["0.weight"] += 0.1 * error.T @ x / len(x)
            params["0.bias"] += 0.1 * error.mean(axis=0)
            yield np.mean(error**2), params

    return training(train, like="or", options={"rule": "perceptron"})


@correct
def ball_with_fused_loss():
    """The sigmoid and the cross-entropy are computed together, from the logit."""
    return training(sgd_loop(0.5, RELU, sigmoid_cross_entropy), like="ball")


@correct
def mnist_one_column_at_a_time():
    """Each example goes through the whole network as a column vector."""

    def train(params, batches):
        layers = ("0", "2", "4")
        for x, y in batches:
            total, grads = 0.0, {name: np.zeros_like(p) for name, p in params.items()}
            for image, label in zip(x, y):
                columns = [image.reshape(-1, 1)]
                for layer in layers:
                    z = params[f"{layer}.weight"] @ columns[-1] + params[f"{layer}.bias"][:, None]
                    columns.append(sigmoid(z))
                loss, delta = cross_entropy(z.T, [label])
                total, delta = total + loss, delta.T
                for layer, a in zip(layers[::-1], columns[-2::-1]):
                    grads[f"{layer}.weight"] += delta @ a.T
                    grads[f"{layer}.bias"] += delta[:, 0]
                    delta = params[f"{layer}.weight"].T @ delta * a * (1 - a)
            params = {name: p - 0.3 / len(x) * grads[name] for name, p in params.items()}
            yield total / len(x), params

    return training(train, like="mnist-small", options={"schedule": "constant"})


@correct
def mnist_float32():
    """Single precision throughout, with 784 inputs."""
    return training(
        sgd_loop(0.3, SIGMOID),
        like="mnist-small",
        options={"schedule": "constant"},
        dtype="float32",
    )


@correct
def layers_that_update_themselves():
    """Each layer's backward also updates its weights, after passing the gradient on."""

    class Dense:
        def __init__(self, weight, bias):
            self.weight, self.bias = weight, bias

        def forward(self, x):
            self.input = x
            self.output = x @ self.weight.T + self.bias

        def backward(self, g, lr):
            dx = g @ self.weight
            self.weight -= lr * g.T @ self.input
            self.bias -= lr * g.sum(axis=0)
            return dx

    def train(params, batches):
        first, last = (Dense(params[f"{i}.weight"], params[f"{i}.bias"]) for i in (0, 2))
        for x, y in batches:
            first.forward(x)
            last.forward(np.tanh(first.output))
            error = last.output - y
            g = last.backward(2 * error / error.size, 0.1)
            first.backward(g / np.cosh(first.output) ** 2, 0.1)
            yield np.mean(error**2), params

    return regression(train, outputs=2)


@correct
def nesterov_with_decay():
    """Nesterov momentum and weight decay, in place over the dict."""

    def train(params, batches):
        velocity = dict.fromkeys(params, 0.0)
        for x, y in batches:
            loss, grads = backprop(params, x, y)
            for name in params:
                g = grads[name] + 0.01 * params[name]
                velocity[name] = 0.9 * velocity[name] + g
                params[name] -= 0.1 * (g + 0.9 * velocity[name])
            yield loss, params

    return classifier(train, momentum=0.9, nesterov=True, weight_decay=0.01)


@correct
def adamw_reporting_gradients():
    """AdamW, yielding the gradients too."""

    def train(params, batches):
        states = {name: {} for name in params}
        for t, (x, y) in enumerate(batches, start=1):
            loss, grads = backprop(params, x, y)
            params = {
                name: p - 0.01 * (0.1 * p + adam_direction(states[name], grads[name], t))
                for name, p in params.items()
            }
            yield float(loss), params, grads

    return classifier(train, optimizer="AdamW", lr=0.01, weight_decay=0.1)


@correct
def embedding_with_repeated_tokens():
    """The inputs are integers, and the rows of repeated tokens gather their gradients."""
    return bag_of_tokens(np.add.at)


@correct
def batch_norm_with_running_statistics():
    """The buffers move along with the parameters."""

    def track(params, x):
        return {
            "0.running_mean": 0.9 * params["0.running_mean"] + 0.1 * x.mean(axis=0),
            "0.running_var": 0.9 * params["0.running_var"] + 0.1 * x.var(axis=0, ddof=1),
        }

    return normalised_classifier(track)
