"""Learners' training loops with one bug each."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, training

SIZES = (8, 8, 8, 8, 8, 5)
RATE = 0.1


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def regression_batches():
    rng = np.random.default_rng(1)
    return [(rng.normal(size=(n, 3)), rng.normal(size=(n, 2))) for n in SIZES]


def class_batches():
    rng = np.random.default_rng(2)
    return [(rng.normal(size=(n, 3)), rng.integers(4, size=n)) for n in SIZES]


def two_layers(outputs):
    return seeded(lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)))


def setup(train, **changes):
    """Regression by a two-layer network under plain descent, unless changed."""
    keywords = {
        "like": two_layers(2),
        "loss": nn.functional.mse_loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=RATE),
        "batches": regression_batches(),
    }
    return training(train, **(keywords | changes))


def predict(params, x):
    h = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    return h, h @ params["2.weight"].T + params["2.bias"]


def backpropagate(params, x, h, d_out):
    dz = d_out @ params["2.weight"] * (1 - h * h)
    return {
        "0.weight": dz.T @ x,
        "0.bias": dz.sum(0),
        "2.weight": d_out.T @ h,
        "2.bias": d_out.sum(0),
    }


def squared_error(out, y):
    return np.mean((out - y) ** 2), 2 * (out - y) / y.size


def loss_and_gradients(params, x, y):
    h, out = predict(params, x)
    loss, d_out = squared_error(out, y)
    return loss, backpropagate(params, x, h, d_out)


def log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def descend(params, grads, lr=RATE):
    for name, g in grads.items():
        params[name] -= lr * g


@faulty("stale-weights")
def output_layer_is_updated_before_the_error_passes_through_it():
    """The hidden layer's error is computed with output weights that have already moved."""

    def train(params, batches):
        for x, y in batches:
            h, out = predict(params, x)
            loss, d_out = squared_error(out, y)
            descend(params, {"2.weight": d_out.T @ h, "2.bias": d_out.sum(0)})
            dz = d_out @ params["2.weight"] * (1 - h * h)
            descend(params, {"0.weight": dz.T @ x, "0.bias": dz.sum(0)})
            yield loss, params

    return setup(train)


@faulty("leftover-state", "accumulation")
def zero_grad_clears_the_weights_but_not_the_biases():
    """The biases' gradients are never reset, so they pile up from batch to batch."""

    def train(params, batches):
        grads = {name: np.zeros_like(p) for name, p in params.items()}
        for x, y in batches:
            for name in ("0.weight", "2.weight"):
                grads[name][...] = 0
            loss, fresh = loss_and_gradients(params, x, y)
            for name, g in fresh.items():
                grads[name] += g
            descend(params, grads)
            yield loss, params, grads

    return setup(train)


@faulty("size-factor", "factor")
def short_last_batch_is_divided_by_the_nominal_size():
    """The gradient is divided by the configured batch size, too much for the last, short batch."""
    batch_size = 8

    def train(params, batches):
        for x, y in batches:
            h, out = predict(params, x)
            d_out = 2 * (out - y) / (batch_size * y.shape[1])
            grads = backpropagate(params, x, h, d_out)
            descend(params, grads)
            yield np.mean((out - y) ** 2), params, grads

    return setup(train)


@faulty("accumulation", "size-factor", "block")
def unequal_micro_batches_are_given_equal_weight():
    """Gradients of micro-batches of up to 4 rows are averaged without regard to their sizes."""

    def train(params, batches):
        for x, y in batches:
            starts = range(0, len(x), 4)
            loss, grads = 0.0, dict.fromkeys(params, 0.0)
            for start in starts:
                rows = slice(start, start + 4)
                part_loss, part = loss_and_gradients(params, x[rows], y[rows])
                share = 1 / len(starts)
                loss += share * part_loss
                grads = {name: grads[name] + share * part[name] for name in grads}
            descend(params, grads)
            yield loss, params, grads

    return setup(train)


@faulty("schedule", "step-count")
def step_decay_is_advanced_before_the_update():
    """The rate should halve after every third update, but the schedule runs one step ahead."""

    def train(params, batches):
        for step, (x, y) in enumerate(batches, start=1):
            loss, grads = loss_and_gradients(params, x, y)
            descend(params, grads, RATE * 0.5 ** (step // 3))
            yield loss, params, grads

    return setup(train, scheduler=lambda made: torch.optim.lr_scheduler.StepLR(made, 3, 0.5))


@faulty("clipping", "wrong-function", "factor")
def global_norm_is_the_sum_of_the_tensors_norms():
    """Clipping adds the tensors' norms instead of their squares, and so shrinks steps too far."""

    def train(params, batches):
        for x, y in batches:
            loss, grads = loss_and_gradients(params, x, y)
            norm = sum(np.linalg.norm(g) for g in grads.values())
            descend(params, grads, RATE * min(1.0, 1.0 / (norm + 1e-6)))
            yield loss, params, grads

    return setup(train, clip=1.0)


@faulty("momentum", "missing-term", "ignored-option", "leftover-state")
def velocity_is_made_afresh_for_every_batch():
    """The velocities are zeroed inside the loop, so momentum never builds up."""

    def train(params, batches):
        for x, y in batches:
            velocity = dict.fromkeys(params, 0.0)
            loss, grads = loss_and_gradients(params, x, y)
            velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
            descend(params, velocity)
            yield loss, params

    return setup(train, optimizer=lambda params: torch.optim.SGD(params, lr=RATE, momentum=0.9))


@faulty("decay", "missing-term", "factor", "misused-option")
def weight_decay_is_not_multiplied_by_the_rate():
    """The update is p -= lr * g + decay * p, so the decay is 1 / lr times too strong."""
    decay = 1e-3

    def train(params, batches):
        for x, y in batches:
            loss, grads = loss_and_gradients(params, x, y)
            for name, g in grads.items():
                params[name] -= RATE * g + decay * params[name]
            yield loss, params, grads

    return setup(train, optimizer=lambda ps: torch.optim.SGD(ps, lr=RATE, weight_decay=decay))


@faulty("labels", "leftover-state")
def one_hot_buffer_keeps_the_labels_of_earlier_batches():
    """One array of one-hot targets is reused without being cleared, so old labels stay set."""

    def train(params, batches):
        buffer = np.zeros((max(SIZES), 4))
        for x, y in batches:
            one_hot = buffer[: len(y)]
            one_hot[np.arange(len(y)), y] = 1
            h, out = predict(params, x)
            log_p = log_softmax(out)
            grads = backpropagate(params, x, h, (np.exp(log_p) - one_hot) / len(y))
            descend(params, grads)
            yield -log_p[np.arange(len(y)), y].mean(), params, grads

    return setup(
        train, like=two_layers(4), loss=nn.functional.cross_entropy, batches=class_batches()
    )


@faulty("broadcasting", "shape", "labels", "rank")
def flat_targets_broadcast_against_a_column_of_predictions():
    """Predictions (n, 1) minus targets (n,) is an (n, n) error, which fits every row to all."""

    def train(params, batches):
        for x, y in batches:
            h, out = predict(params, x)
            error = out - y
            grads = backpropagate(params, x, h, 2 * error.sum(1, keepdims=True) / error.size)
            descend(params, grads)
            yield np.mean(error**2), params, grads

    return setup(
        train,
        like=two_layers(1),
        loss=lambda out, y: nn.functional.mse_loss(out[:, 0], y),
        batches=[(x, y[:, 0].copy()) for x, y in regression_batches()],
    )


@faulty("repeated-indices", "missing-term", "accumulation")
def bigram_table_learns_once_from_a_token_seen_twice():
    """The table's gradient is built with a fancy-indexed +=, which drops repeated tokens."""
    rng = np.random.default_rng(3)

    def train(params, batches):
        for tokens, following in batches:
            rows = np.arange(len(tokens))
            log_p = log_softmax(params["weight"][tokens])
            d_out = np.exp(log_p)
            d_out[rows, following] -= 1
            grads = {"weight": np.zeros_like(params["weight"])}
            grads["weight"][tokens] += d_out / len(tokens)
            descend(params, grads)
            yield -log_p[rows, following].mean(), params, grads

    return setup(
        train,
        like=seeded(lambda: nn.Embedding(12, 12)),
        loss=nn.functional.cross_entropy,
        batches=[(rng.integers(12, size=n), rng.integers(12, size=n)) for n in SIZES],
    )


@faulty("running-statistics", "wrong-function", "wrong-argument")
def running_variance_tracks_the_standard_deviation():
    """Batch norm trains rightly, but its running variance is fed the standard deviation."""

    def train(params, batches):
        for x, y in batches:
            unit = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            h = unit * params["0.weight"] + params["0.bias"]
            loss, d_out = squared_error(h @ params["1.weight"].T + params["1.bias"], y)
            dh = d_out @ params["1.weight"]
            grads = {
                "0.weight": (dh * unit).sum(0),
                "0.bias": dh.sum(0),
                "1.weight": d_out.T @ h,
                "1.bias": d_out.sum(0),
            }
            descend(params, grads)
            params["0.running_mean"] = 0.9 * params["0.running_mean"] + 0.1 * x.mean(0)
            params["0.running_var"] = 0.9 * params["0.running_var"] + 0.1 * x.std(0, ddof=1)
            if "0.num_batches_tracked" in params:
                params["0.num_batches_tracked"] = params["0.num_batches_tracked"] + 1
            yield loss, params, grads

    return setup(train, like=seeded(lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))))
