"""Training loops for small networks, each with one bug."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, training

RATE = 0.1


def _seeded(net):
    rng = np.random.default_rng(5)
    with torch.no_grad():
        for p in net.parameters():
            p.copy_(torch.from_numpy(rng.uniform(-0.8, 0.8, tuple(p.shape))))
    return net


def _setting(sizes=(8, 8, 8, 8, 8, 8), momentum=0.0, **changes):
    """The arguments for a two-layer tanh network under squared error and SGD."""
    rng = np.random.default_rng(6)
    return {
        "like": _seeded(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))),
        "loss": nn.functional.mse_loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=RATE, momentum=momentum),
        "batches": [(rng.normal(size=(n, 3)), rng.normal(size=(n, 2))) for n in sizes],
        **changes,
    }


def _forward(params, x, y):
    hidden = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    error = hidden @ params["2.weight"].T + params["2.bias"] - y
    return (error**2).mean(), hidden, 2 * error / error.size


def _backward(x, hidden, dout, outer):
    dz = dout @ outer * (1 - hidden**2)
    return {
        "0.weight": dz.T @ x,
        "0.bias": dz.sum(0),
        "2.weight": dout.T @ hidden,
        "2.bias": dout.sum(0),
    }


def _gradients(params, x, y):
    loss, hidden, dout = _forward(params, x, y)
    return loss, _backward(x, hidden, dout, params["2.weight"])


def _combine(results, shares):
    pairs = list(zip(results, shares, strict=True))
    loss = sum(value * share for (value, _), share in pairs)
    return loss, {k: sum(g[k] * share for (_, g), share in pairs) for k in results[0][1]}


def _descend(params, moves, rate=RATE):
    for name, move in moves.items():
        params[name] -= rate * move


def _clip(grads, limit):
    norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
    return {name: g * min(1, limit / (norm + 1e-6)) for name, g in grads.items()}


@faulty("accumulation", "size-factor", "block")
def micro_batches_of_unequal_size_count_equally():
    """Micro-batches of up to 4 rows are averaged evenly, which overweights a short last one."""

    def train(params, batches):
        for x, y in batches:
            spans = [slice(i, i + 4) for i in range(0, len(x), 4)]
            shares = [1 / len(spans) for _ in spans]
            loss, grads = _combine([_gradients(params, x[s], y[s]) for s in spans], shares)
            _descend(params, grads)
            yield loss, params, grads

    return training(train, **_setting(sizes=(8, 12, 8, 10, 8, 5)))


@faulty("clipping", "factor")
def gradients_are_clipped_before_the_loss_scale_is_removed():
    """The norm limit is applied to gradients still scaled by 1024, so every step is tiny."""

    def train(params, batches):
        for x, y in batches:
            loss, hidden, dout = _forward(params, x, y)
            scaled = _backward(x, hidden, dout * 1024, params["2.weight"])
            grads = {name: g / 1024 for name, g in _clip(scaled, 1.0).items()}
            _descend(params, grads)
            yield loss, params, grads

    return training(train, **_setting(clip=1.0))


@faulty("dropped-batch", "block", "accumulation", "missing-term")
def four_shards_leave_out_the_rows_that_do_not_divide():
    """Each of four workers takes n // 4 rows, so the remainder of a batch is never trained on."""

    def train(params, batches):
        for x, y in batches:
            size = len(x) // 4
            shards = [np.arange(i * size, (i + 1) * size) for i in range(4)]
            shares = [len(s) / sum(map(len, shards)) for s in shards]
            loss, grads = _combine([_gradients(params, x[s], y[s]) for s in shards], shares)
            _descend(params, grads)
            yield loss, params, grads

    return training(train, **_setting(sizes=(16, 16, 16, 16, 16, 11)))


@faulty("leftover-state", "accumulation")
def sparse_gradient_buffer_is_cleared_only_where_it_is_touched():
    """Only this batch's table rows are zeroed, so other rows are moved by their old gradients."""

    def train(params, batches):
        buffer = np.zeros_like(params["weight"])
        for tokens, y in batches:
            error = params["weight"][tokens] - y
            buffer[tokens] = 0
            np.add.at(buffer, tokens, 2 * error / error.size)
            _descend(params, {"weight": buffer})
            yield (error**2).mean(), params, {"weight": buffer.copy()}

    rng = np.random.default_rng(7)
    batches = [(rng.integers(0, 10, 6), rng.normal(size=(6, 3))) for _ in range(6)]
    return training(train, **_setting(like=_seeded(nn.Embedding(10, 3)), batches=batches))


@faulty("stale-weights", "leftover-state")
def packed_weights_for_the_backward_are_never_refreshed():
    """The backward reads a column-major copy of the last layer made before training began."""

    def train(params, batches):
        packed = np.array(params["2.weight"], order="F")
        for x, y in batches:
            loss, hidden, dout = _forward(params, x, y)
            grads = _backward(x, hidden, dout, packed)
            _descend(params, grads)
            yield loss, params, grads

    return training(train, **_setting())


@faulty("stale-weights")
def output_layer_moves_before_the_error_passes_through_it():
    """The last layer is updated first, and the hidden error is found with its new weights."""

    def train(params, batches):
        for x, y in batches:
            loss, hidden, dout = _forward(params, x, y)
            _descend(params, {"2.weight": dout.T @ hidden, "2.bias": dout.sum(0)})
            dz = dout @ params["2.weight"] * (1 - hidden**2)
            _descend(params, {"0.weight": dz.T @ x, "0.bias": dz.sum(0)})
            yield loss, params

    return training(train, **_setting())


@faulty("size-factor")
def short_last_batch_is_divided_by_the_usual_batch_size():
    """Summed gradients are divided by the nominal 8 rows even when the batch has fewer."""

    def train(params, batches):
        for x, y in batches:
            rows = [_gradients(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
            loss, total = _combine(rows, [1] * len(rows))
            _descend(params, total, RATE / 8)
            yield loss / len(x), params

    return training(train, **_setting(sizes=(8, 8, 8, 8, 3)))


@faulty("schedule", "step-count")
def step_decay_arrives_one_update_early():
    """Steps are counted from 1, so the rate is halved at the third update and not after it."""

    def train(params, batches):
        for step, (x, y) in enumerate(batches, 1):
            loss, grads = _gradients(params, x, y)
            _descend(params, grads, RATE * 0.5 ** (step // 3))
            yield loss, params, grads

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)

    return training(train, **_setting(sizes=(8,) * 8, scheduler=scheduler))


@faulty("clipping", "wrong-function")
def global_norm_is_taken_as_the_sum_of_the_tensors_norms():
    """Norms of the tensors are added and not combined as squares, so clipping is too strong."""

    def train(params, batches):
        for x, y in batches:
            loss, grads = _gradients(params, x, y)
            norm = sum(np.linalg.norm(g) for g in grads.values())
            _descend(params, grads, RATE * min(1, 1.0 / (norm + 1e-6)))
            yield loss, params, grads

    return training(train, **_setting(clip=1.0))


@faulty("momentum")
def velocities_are_rebuilt_at_the_start_of_each_epoch():
    """The optimiser's state is made inside the epoch loop, so momentum is lost every 4 batches."""

    def train(params, batches):
        for step, (x, y) in enumerate(batches):
            if step % 4 == 0:
                velocity = dict.fromkeys(params, 0)
            loss, grads = _gradients(params, x, y)
            velocity = {name: 0.9 * velocity[name] + g for name, g in grads.items()}
            _descend(params, velocity)
            yield loss, params, grads

    setting = _setting(sizes=(8,) * 4, momentum=0.9)
    setting["batches"] *= 3
    return training(train, **setting)


@faulty("running-statistics", "wrong-argument", "wrong-function")
def running_variance_is_fed_the_standard_deviation():
    """Batch norm's running variance tracks each batch's standard deviation."""

    def train(params, batches):
        for x, y in batches:
            unit = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            params["running_mean"] = 0.9 * params["running_mean"] + 0.1 * x.mean(0)
            params["running_var"] = 0.9 * params["running_var"] + 0.1 * x.std(0, ddof=1)
            params["num_batches_tracked"] = params.get("num_batches_tracked", 0) + 1
            error = unit * params["weight"] + params["bias"] - y
            dout = 2 * error / error.size
            grads = {"weight": (dout * unit).sum(0), "bias": dout.sum(0)}
            _descend(params, grads)
            yield (error**2).mean(), params, grads

    rng = np.random.default_rng(8)
    batches = [(rng.normal(1, 2, (8, 3)), rng.normal(size=(8, 3))) for _ in range(6)]
    return training(train, **_setting(like=_seeded(nn.BatchNorm1d(3)), batches=batches))


@faulty("labels")
def inputs_and_targets_are_shuffled_separately():
    """Inputs and targets each get their own permutation, so rows lose their targets."""

    def train(params, batches):
        rng = np.random.default_rng(9)
        for x, y in batches:
            loss, grads = _gradients(params, rng.permutation(x), rng.permutation(y))
            _descend(params, grads)
            yield loss, params, grads

    return training(train, **_setting())
