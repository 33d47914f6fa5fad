"""Training loops: sound samples that depart from torch's defaults."""

import numpy as np
from torch import nn

from ..registry import convention, training
from .parts import (
    RELU,
    SIGMOID,
    Adam,
    Momentum,
    Network,
    Solver,
    backprop,
    blobs,
    classifier,
    classify,
    descend,
    gradients,
    loop_call,
    network,
    sgd,
    sgd_loop,
    sigmoid,
    sigmoid_by_tanh,
)


@convention
def loop_on_the_summed_loss():
    """The loop reports and descends the sum over the batch."""

    def summed(z, y):
        value, dz = classify(z, y)
        return value * len(z), dz * len(z)

    def train(params, batches):
        for x, y in batches:
            loss, grads = gradients(params, x, y, loss=summed)
            params = descend(params, grads)
            yield loss, params, grads

    return loop_call(train, network(nn.Tanh))


@convention
def xor_half_summed_cost():
    """The cost is half the sum of squares over the batch."""

    class Net(Network):
        def cost(self, z, y):
            a = sigmoid_by_tanh(z)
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


class InOut(Solver):
    """Weights are (in, out)."""

    def matrix(self, layer):
        return self.params[f"{layer}.weight"]

    def gradients(self, inputs, dout):
        return inputs.T @ dout, dout.sum(axis=0)


@convention
def solver_in_out_row_bias_summed():
    """Weights are (in, out), biases (1, out), and the loss is summed."""

    class Summed(InOut):
        def gradients(self, inputs, dout):
            return inputs.T @ dout, dout.sum(axis=0, keepdims=True)

        def criterion(self, scores, y):
            loss, dscores = super().criterion(scores, y)
            return loss * len(y), dscores * len(y)

    return blobs(Summed, (4,) * 10)


@convention
def solver_in_out_adam_eps_in_root():
    """Weights are (in, out), and Adam's eps is inside the root."""

    class Rooted(InOut, Adam):
        def direction(self, name, grad):
            m, v = self.moments(name, grad)
            return m / (1 - 0.9**self.t) / np.sqrt(v / (1 - 0.999**self.t) + 1e-8)

    return blobs(Rooted)


@convention
def solver_one_hot_averaged_momentum():
    """Targets are one-hot, and momentum is a moving average."""

    class Averaged(Momentum):
        def criterion(self, scores, y):
            logp = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
            return -(y * logp).sum() / len(y), (np.exp(logp) - y) / len(y)

        def direction(self, name, grad):
            return super().direction(name, 0.1 * grad)

    return blobs(Averaged)


@convention
def ball_in_out_guarded_log():
    """Weights are (in, out), and 1e-9 sits inside each logarithm."""

    class Detector(InOut):
        lr = 0.5

        def criterion(self, scores, y):
            p = np.exp(-np.logaddexp(0, -scores))
            loss = -np.mean(y * np.log(p + 1e-9) + (1 - y) * np.log(1 - p + 1e-9))
            return loss, ((1 - y) / (1 - p + 1e-9) - y / (p + 1e-9)) * p * (1 - p) / y.size

    return training(Detector.train, like="ball")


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
