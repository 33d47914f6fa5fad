"""Training loops: faulty samples."""

import itertools

import numpy as np
import torch
from torch import nn

from ..parts import adam_direction, log_softmax
from ..registry import faulty, training
from .parts import (
    RELU,
    SIGMOID,
    TANH,
    Classifier,
    Counts,
    Momentum,
    Network,
    Solver,
    backprop,
    bag_of_tokens,
    blobs,
    classifier,
    classify,
    cross_entropy,
    data,
    descend,
    gradients,
    integer_truth_table,
    layer_names,
    loop_call,
    network,
    normalised_classifier,
    perceptron_loop,
    regression,
    run,
    scalar_loop,
    sgd,
    sgd_loop,
    sigmoid,
    sigmoid_by_tanh,
    sigmoid_cross_entropy,
)


def loop(compute):
    def train(params, batches):
        for x, y in batches:
            loss, grads = compute(params, x, y)
            params = descend(params, grads)
            yield loss, params, grads

    return train


@faulty("integer", "lost-precision")
def hidden_buffer_takes_the_input_dtype():
    """Activations are stored in an array of the batch's dtype, so integer batches truncate them."""

    def compute(params, x, y):
        def squash(z):
            out = np.empty(z.shape, x.dtype)
            out[:] = np.maximum(z, 0)
            return out

        return gradients(params, x, y, (squash, RELU[1]))

    return loop_call(loop(compute), network(nn.ReLU, Counts), data(dtype="int64"))


@faulty("integer", "lost-precision", "missing-term")
def output_error_written_into_the_one_hot():
    """The error is stored in the integer one-hot array, which truncates it to zero."""

    def loss(z, y):
        value, dz = classify(z, y)
        error = np.eye(3, dtype=y.dtype)[y]
        error[:] = dz * len(z)
        return value, error / len(z)

    train = loop(lambda params, x, y: gradients(params, x, y, loss=loss))
    return loop_call(train, network(nn.Tanh, Counts), data(dtype="int64"))


@faulty("missing-term", "repeated-indices", "factor", "other")
def scalar_graph_overwrites_gradients():
    """A node that is used twice keeps only the last gradient to arrive."""
    return training(scalar_loop(lambda old, new: new), like="xor")


@faulty("size-factor", "factor")
def short_batch_divided_by_the_full_size():
    """The gradient is divided by 8 even when the epoch's last batch has 3 rows."""

    def loss(z, y):
        value, dz = classify(z, y)
        return value, dz * len(z) / 8

    train = loop(lambda params, x, y: gradients(params, x, y, loss=loss))
    return loop_call(train, network(nn.Tanh), data((8, 8, 8, 3) * 3))


@faulty("wrong-function", "wrong-argument")
def tanh_layer_keeps_the_sigmoid_slope():
    """The activation was changed to tanh and its derivative was not."""
    train = loop(lambda params, x, y: gradients(params, x, y, (TANH[0], lambda a: a * (1 - a))))
    return loop_call(train, network(nn.Tanh))


@faulty("labels")
def batch_sorted_by_label_only():
    """The labels are sorted and the inputs stay where they were."""
    return loop_call(loop(lambda params, x, y: gradients(params, x, np.sort(y))), network(nn.Tanh))


@faulty("stale-weights")
def output_layer_steps_during_backward():
    """The hidden error is taken through output weights that have already moved."""

    def train(params, batches):
        w1, b1, w2, b2 = (params[f"{k}.{name}"] for k in "02" for name in ("weight", "bias"))
        for x, y in batches:
            hidden = np.maximum(x @ w1.T + b1, 0)
            loss, delta = classify(hidden @ w2.T + b2, y)
            for w, b, a in (w2, b2, hidden), (w1, b1, x):
                w -= 0.1 * delta.T @ a
                b -= 0.1 * delta.sum(0)
                delta = delta @ w * (a > 0)
            yield loss, params

    return loop_call(train, network(nn.ReLU))


@faulty("leftover-state", "momentum")
def bias_gradients_never_cleared():
    """Only the weight gradients are zeroed between batches."""

    def train(params, batches):
        held = dict.fromkeys(params, 0)
        for x, y in batches:
            loss, grads = gradients(params, x, y)
            held = {name: g + held[name] * name.endswith("bias") for name, g in grads.items()}
            params = descend(params, held)
            yield loss, params

    return loop_call(train, network(nn.Tanh))


@faulty("momentum", "leftover-state", "step-count")
def velocity_rebuilt_each_epoch():
    """The velocity is created inside the epoch loop, so it resets every four batches."""

    def train(params, batches):
        for t, (x, y) in enumerate(batches):
            if t % 4 == 0:
                velocity = dict.fromkeys(params, 0)
            loss, grads = gradients(params, x, y)
            velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
            params = descend(params, velocity)
            yield loss, params, grads

    def rule(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9)

    return loop_call(train, network(nn.Tanh), data((8,) * 4) * 3, rule=rule)


@faulty("integer", "lost-precision")
def activations_take_the_input_dtype():
    """Hidden activations are cast to the dtype of an integer truth table."""

    class Net(Network):
        def activate(self, z, below):
            return sigmoid_by_tanh(z).astype(below.dtype)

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


@faulty("size-factor", "factor")
def perceptron_bias_in_feature_loop():
    """The bias moves once per feature."""
    return perceptron_loop(bias_inside_loop=True)


@faulty("stale-weights")
def solver_updates_then_propagates():
    """A layer passes the gradient down through weights that it has already updated."""

    class Eager(Solver):
        def backward(self, layer, inputs, dout):
            self.update(layer, inputs, dout)
            return dout @ self.matrix(layer).T

    return blobs(Eager)


@faulty("labels")
def solver_shuffles_twice():
    """Inputs and labels each get their own permutation."""

    class Shuffled(Solver):
        def iterate(self, batches):
            rng = np.random.default_rng(0)
            return ((rng.permutation(x), rng.permutation(y)) for x, y in batches)

    return blobs(Shuffled)


@faulty("dropped-batch")
def solver_counts_whole_batches():
    """The number of batches is rounded down."""

    class Floored(Solver):
        def iterate(self, batches):
            batches = list(batches)
            return batches[: sum(len(x) for x, _ in batches) // 8]

    return blobs(Floored, (8,) * 7 + (5,))


@faulty("size-factor", "factor")
def solver_divides_by_nominal_batch():
    """The gradient is divided by 8 even for the short batch at step 21."""

    class Nominal(Momentum):
        def criterion(self, scores, y):
            loss, dscores = super().criterion(scores, y)
            return loss, dscores * len(y) / 8

    return blobs(Nominal, (8,) * 20 + (7,))


@faulty("momentum", "other")
def solver_clears_velocity_each_epoch():
    """The velocity is lost after 25 steps."""

    class Forgetful(Momentum):
        def step(self, x, y):
            if self.t % 25 == 1:
                self.state.clear()
            return super().step(x, y)

    return blobs(Forgetful, (6,) * 28)


@faulty("factor", "decay", "other")
def solver_rate_decays_slightly():
    """The rate falls by one part in a million each step."""

    class Decaying(Solver):
        def step(self, x, y):
            self.lr = 0.1 / (1 + 1e-6 * (self.t - 1))
            return super().step(x, y)

    return blobs(Decaying)


@faulty("lost-precision")
def solver_keeps_activations_in_half():
    """A float32 run keeps each layer's inputs for backward in float16."""

    class Thrifty(Solver):
        def gradients(self, inputs, dout):
            return super().gradients(inputs.astype(np.float16), dout)

    return blobs(Thrifty, dtype="float32")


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


# Each loss takes the last layer's z, and returns its value and its gradient for z.
def sigmoid_squared_error(z, y):
    p = sigmoid(z)
    return np.mean((p - y) ** 2), 2 * (p - y) * p * (1 - p) / p.size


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
