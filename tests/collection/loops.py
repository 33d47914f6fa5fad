"""Training loops that are right, or differ from torch's by a convention."""

import numpy as np

from .loop_parts import (
    RELU,
    SIGMOID,
    backprop,
    bag_of_tokens,
    classifier,
    cross_entropy,
    normalised_classifier,
    regression,
    sgd_loop,
    sigmoid,
    sigmoid_cross_entropy,
)
from .optimizers import adam_direction
from .registry import convention, correct, training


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


@convention
def xor_half_the_sum():
    """The loss is half the sum of squared errors, and the gradient is that loss's."""

    def loss(z, y):
        p = sigmoid(z)
        return 0.5 * np.sum((p - y) ** 2), (p - y) * p * (1 - p)

    return training(sgd_loop(13.0, SIGMOID, loss), like="xor")


@convention
def ball_guard_inside_the_log():
    """Both logarithms add 1e-9, and the gradient does too."""

    def loss(z, y):
        p = sigmoid(z)
        value = -np.mean(y * np.log(p + 1e-9) + (1 - y) * np.log(1 - p + 1e-9))
        dp = ((1 - y) / (1 - p + 1e-9) - y / (p + 1e-9)) / p.size
        return value, dp * p * (1 - p)

    return training(sgd_loop(0.5, RELU, loss), like="ball")


@convention
def momentum_as_moving_average():
    """The velocity is a moving average of the gradients."""

    def train(params, batches):
        velocity = dict.fromkeys(params, 0.0)
        for x, y in batches:
            loss, grads = backprop(params, x, y)
            for name, g in grads.items():
                velocity[name] = 0.9 * velocity[name] + 0.1 * g
                params[name] -= 0.1 * velocity[name]
            yield loss, params

    return classifier(train, momentum=0.9)
