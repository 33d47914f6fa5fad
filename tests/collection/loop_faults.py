"""Faulty training loops."""

import itertools

import numpy as np

from .loop_parts import (
    RELU,
    SIGMOID,
    TANH,
    backprop,
    bag_of_tokens,
    classifier,
    cross_entropy,
    descend,
    layer_names,
    log_softmax,
    normalised_classifier,
    regression,
    run,
    sgd_loop,
    sigmoid,
    sigmoid_cross_entropy,
    sigmoid_squared_error,
)
from .optimizers import adam_direction
from .registry import faulty, training


def updating_too_early(lr, loss):
    def train(params, batches):
        for x, y in batches:
            inputs, z = run(params, x, SIGMOID)
            value, dz = loss(z, y)
            for layer, a in zip(layer_names(params)[::-1], inputs[::-1]):
                params[f"{layer}.weight"] -= lr * dz.T @ a
                params[f"{layer}.bias"] -= lr * dz.sum(axis=0)
                dz = dz @ params[f"{layer}.weight"] * a * (1 - a)
            yield value, params

    return train


def adam_counting(counter):
    """Adam at rate 0.01; `counter()` makes the function that gives the corrections their t."""

    def train(params, batches):
        states, count = {name: {} for name in params}, counter()
        for index, (x, y) in enumerate(batches):
            loss, grads = backprop(params, x, y)
            for name in params:
                params[name] -= 0.01 * adam_direction(states[name], grads[name], count(index))
            yield loss, params

    return classifier(train, optimizer="Adam", lr=0.01)


@faulty("stale-weights")
def xor_updated_before_gradient_passes():
    """The hidden layer's gradient goes through output weights that have already moved."""
    return training(updating_too_early(13.0, sigmoid_squared_error), like="xor")


@faulty("stale-weights")
def mnist_updated_before_gradient_passes():
    """The same in three layers, where the network still learns well."""
    return training(
        updating_too_early(0.3, cross_entropy), like="mnist-small", options={"schedule": "constant"}
    )


@faulty("labels")
def inputs_and_labels_shuffled_apart():
    """Inputs and labels each get a permutation of their own."""

    def train(params, batches):
        rng = np.random.default_rng(0)
        shuffled = ((rng.permutation(x), rng.permutation(y)) for x, y in batches)
        yield from sgd_loop(0.1)(params, shuffled)

    return classifier(train)


@faulty("dropped-batch")
def short_batches_dropped():
    """The last batch of each epoch is skipped, because it is not full."""

    def train(params, batches):
        yield from sgd_loop(0.1)(params, ((x, y) for x, y in batches if len(x) == 8))

    return classifier(train)


@faulty("dropped-batch")
def final_batch_dropped():
    """The loop stops one batch early."""

    def train(params, batches):
        yield from sgd_loop(0.1)(params, list(batches)[:-1])

    return classifier(train)


@faulty("size-factor", "factor")
def short_batch_divided_by_full_size():
    """The gradient is divided by the nominal batch size, even for the three examples left over."""

    def loss(z, y):
        value, dz = cross_entropy(z, y)
        return value, dz * len(z) / 8

    return classifier(sgd_loop(0.1, loss=loss))


@faulty("size-factor", "factor")
def perceptron_bias_updated_per_feature():
    """The bias update sits inside the loop over the features."""

    def train(params, batches):
        weight, bias = params["0.weight"], params["0.bias"]
        for x, y in batches:
            error = y - (x @ weight.T + bias > 0).astype(float)
            for j in range(x.shape[1]):
                weight[0, j] += 0.1 * np.mean(error[:, 0] * x[:, j])
                bias += 0.1 * error.mean()
            yield np.mean(error**2), params

    return training(train, like="and", options={"rule": "perceptron"})


@faulty("wrong-function", "missing-term")
def diagonal_softmax_cancels_binary_loss():
    """Two faults cancel in the gradient: the weights follow torch's, and only the loss differs."""

    def loss(z, labels):
        p, y = np.exp(log_softmax(z)), np.eye(z.shape[1])[labels]
        value = -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p)) / len(z)
        dp = ((1 - y) / (1 - p) - y / p) / len(z)
        return value, dp * p * (1 - p)

    return classifier(sgd_loop(0.1, loss=loss))


@faulty("step-count")
def adam_step_counted_per_tensor():
    """Every tensor's update advances the one counter."""

    def counter():
        calls = itertools.count(1)
        return lambda index: next(calls)

    return adam_counting(counter)


@faulty("step-count")
def adam_step_counted_per_epoch():
    """The corrections use the epoch's number."""
    return adam_counting(lambda: lambda index: index // 4 + 1)


@faulty("momentum")
def momentum_reset_each_epoch():
    """The velocity starts again from zero after every four batches."""

    def train(params, batches):
        for index, (x, y) in enumerate(batches):
            if index % 4 == 0:
                velocity = dict.fromkeys(params, 0.0)
            loss, grads = backprop(params, x, y)
            velocity = {name: 0.9 * v + grads[name] for name, v in velocity.items()}
            params = descend(params, velocity, 0.1)
            yield loss, params

    return classifier(train, momentum=0.9)


@faulty("decay", "missing-term", "ignored-option")
def decay_never_applied():
    """The optimiser has weight decay, and the loop has none."""
    return classifier(sgd_loop(0.1), weight_decay=1e-4)


@faulty("leftover-state")
def gradients_never_zeroed():
    """Each batch's gradient is added to those of all the batches before."""

    def train(params, batches):
        totals = {name: np.zeros_like(p) for name, p in params.items()}
        for x, y in batches:
            loss, grads = backprop(params, x, y)
            for name, g in grads.items():
                totals[name] += g
            params = descend(params, totals, 0.1)
            yield loss, params

    return classifier(train)


@faulty("size-factor")
def bias_gradient_averaged_under_adam():
    """The bias gradients are divided by the batch size twice, which Adam mostly undoes."""

    def train(params, batches):
        states = {name: {} for name in params}
        for t, (x, y) in enumerate(batches, start=1):
            loss, grads = backprop(params, x, y)
            grads["0.bias"] /= len(x)
            grads["2.bias"] /= len(x)
            for name, g in grads.items():
                params[name] -= 0.01 * adam_direction(states[name], g, t)
            yield loss, params, grads

    return classifier(train, optimizer="Adam", lr=0.01)


@faulty("size-factor", "factor")
def loss_averages_outputs_and_gradient_sums():
    """The loss is a mean over both columns, but its gradient is divided by the rows alone."""

    def loss(z, y):
        return np.mean((z - y) ** 2), 2 * (z - y) / len(z)

    return regression(sgd_loop(0.1, TANH, loss), outputs=2)


@faulty("shape")
def prediction_broadcast_against_flat_target():
    """(n, 1) minus (n,) compares every prediction with every target."""

    def loss(z, y):
        error = z - y.ravel()
        return np.mean(error**2), 2 * error.sum(axis=1, keepdims=True) / error.size

    return regression(sgd_loop(0.1, TANH, loss), outputs=1)


@faulty("mask", "wrong-argument")
def relu_mask_taken_on_the_output():
    """The output is never negative, so a mask of output >= 0 lets everything through."""
    relu = (RELU[0], lambda a: a >= 0)
    return training(sgd_loop(0.5, relu, sigmoid_cross_entropy), like="ball")


@faulty("wrong-argument")
def sigmoid_applied_twice_in_backward():
    """A slope written for the hidden layer's input is given its output."""
    activation = (sigmoid, lambda a: sigmoid(a) * (1 - sigmoid(a)))
    return training(sgd_loop(13.0, activation, sigmoid_squared_error), like="xor")


@faulty("lost-precision")
def inputs_cast_to_float32():
    """A float64 run rounds its inputs to float32."""

    def train(params, batches):
        yield from sgd_loop(0.1)(params, ((x.astype(np.float32), y) for x, y in batches))

    return classifier(train)


@faulty("repeated-indices")
def embedding_drops_repeated_tokens():
    """An indexed += keeps one gradient for a token that occurs twice."""

    def scatter(table, tokens, rows):
        table[tokens] += rows

    return bag_of_tokens(scatter)


@faulty("running-statistics")
def running_statistics_never_updated():
    """Every loss and parameter is right, while the running mean and variance stay as they began."""
    return normalised_classifier(lambda params, x: {})
