"""Faulty training loops, as learners and small trainers write them."""

import numpy as np
import torch

from tests.collection.registry import faulty, training

RATE = 0.1
SIZES = (8, 8, 8, 8, 8, 5)


def _seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def _mlp():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))


def _regression(outputs=2):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(n, 3)), rng.normal(size=(n, outputs))) for n in SIZES]


def _classes():
    rng = np.random.default_rng(1)
    return [(rng.normal(size=(n, 3)), rng.integers(4, size=n)) for n in SIZES]


def _sample(train, build=_mlp, **changes):
    usual = {
        "loss": torch.nn.functional.mse_loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=RATE),
        "batches": _regression(),
    }
    return training(train, like=_seeded(build), **(usual | changes))


def _backprop(params, x, y):
    """The mean squared error of the tanh network, and its gradients."""
    h = np.tanh(x @ params["0.weight"].T + params["0.bias"])
    error = h @ params["2.weight"].T + params["2.bias"] - y
    d = 2 * error / error.size
    dz = d @ params["2.weight"] * (1 - h**2)
    grads = {"0.weight": dz.T @ x, "0.bias": dz.sum(0), "2.weight": d.T @ h, "2.bias": d.sum(0)}
    return (error**2).mean(), grads


def _descend(params, grads, rate=RATE):
    for name, grad in grads.items():
        params[name] -= rate * grad


@faulty("accumulation", "size-factor")
def micro_batches_count_equally_whatever_their_size():
    """Micro-batches of four are averaged by their number, which overweights a short one."""

    def train(params, batches):
        for x, y in batches:
            starts = range(0, len(x), 4)
            loss, grads = 0.0, dict.fromkeys(params, 0.0)
            for start in starts:
                rows = slice(start, start + 4)
                part, part_grads = _backprop(params, x[rows], y[rows])
                share = 1 / len(starts)
                loss += share * part
                grads = {name: grads[name] + share * part_grads[name] for name in grads}
            _descend(params, grads)
            yield loss, params, grads

    return _sample(train)


@faulty("clipping")
def clipping_also_stretches_small_gradients():
    """The clip coefficient is not capped at one, so a short gradient is scaled up to the limit."""

    def train(params, batches):
        for x, y in batches:
            loss, grads = _backprop(params, x, y)
            norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
            coefficient = 1.0 / (norm + 1e-6)
            _descend(params, {name: coefficient * grad for name, grad in grads.items()})
            yield loss, params, grads

    return _sample(train, clip=1.0)


@faulty("schedule", "step-count")
def step_decay_comes_one_update_early():
    """Updates are counted from one, so the rate is halved before the third, not after it."""

    def train(params, batches):
        for step, (x, y) in enumerate(batches, 1):
            loss, grads = _backprop(params, x, y)
            _descend(params, grads, RATE * 0.5 ** (step // 3))
            yield loss, params

    return _sample(train, scheduler=lambda opt: torch.optim.lr_scheduler.StepLR(opt, 3, 0.5))


@faulty("leftover-state", "accumulation")
def bias_gradients_are_never_zeroed():
    """The reset between batches clears the weights' gradients and forgets the biases'."""

    def train(params, batches):
        grads = {name: np.zeros_like(p) for name, p in params.items()}
        for x, y in batches:
            for name in ("0.weight", "2.weight"):
                grads[name][...] = 0
            loss, fresh = _backprop(params, x, y)
            for name in grads:
                grads[name] += fresh[name]
            _descend(params, grads)
            yield loss, params, {name: grad.copy() for name, grad in grads.items()}

    return _sample(train)


@faulty("stale-weights")
def hidden_error_goes_through_the_updated_layer():
    """The output layer is updated before the error is sent back through it."""

    def train(params, batches):
        w1, b1, w2, b2 = (params[name] for name in ("0.weight", "0.bias", "2.weight", "2.bias"))
        for x, y in batches:
            h = np.tanh(x @ w1.T + b1)
            error = h @ w2.T + b2 - y
            d = 2 * error / error.size
            w2 -= RATE * d.T @ h
            b2 -= RATE * d.sum(0)
            dz = d @ w2 * (1 - h**2)
            w1 -= RATE * dz.T @ x
            b1 -= RATE * dz.sum(0)
            yield (error**2).mean(), params

    return _sample(train)


@faulty("size-factor")
def last_batch_is_divided_by_the_nominal_size():
    """The gradient is divided by the configured batch size, even for the short last batch."""
    batch_size = 8

    def train(params, batches):
        for x, y in batches:
            error = x @ params["weight"].T + params["bias"] - y
            d = 2 * error / (batch_size * y.shape[1])
            grads = {"weight": d.T @ x, "bias": d.sum(0)}
            _descend(params, grads)
            yield (error**2).mean(), params, grads

    return _sample(train, lambda: torch.nn.Linear(3, 2))


@faulty("dropped-batch")
def batch_loop_stops_one_short():
    """The loop runs to len(batches) - 1, so the last batch is never trained on."""

    def train(params, batches):
        batches = list(batches)
        for index in range(len(batches) - 1):
            loss, grads = _backprop(params, *batches[index])
            _descend(params, grads)
            yield loss, params, grads

    return _sample(train)


@faulty("broadcasting", "shape", "labels")
def flat_predictions_meet_column_targets():
    """Predictions of shape (n,) minus targets of shape (n, 1) compare every pair of rows."""

    def train(params, batches):
        for x, y in batches:
            prediction = x @ params["weight"][0] + params["bias"]
            error = prediction - y
            grads = {
                "weight": 2 * (error[..., None] * x).reshape(-1, 3).mean(0, keepdims=True),
                "bias": np.array([2 * error.mean()]),
            }
            _descend(params, grads)
            yield (error**2).mean(), params, grads

    return _sample(train, lambda: torch.nn.Linear(3, 1), batches=_regression(1))


@faulty("momentum", "leftover-state")
def velocity_is_created_inside_the_loop():
    """The velocities are set to zero for every batch, so momentum never builds up."""

    def train(params, batches):
        for x, y in batches:
            velocity = dict.fromkeys(params, 0.0)
            loss, grads = _backprop(params, x, y)
            velocity = {name: 0.9 * velocity[name] + grads[name] for name in grads}
            _descend(params, velocity)
            yield loss, params, grads

    return _sample(train, optimizer=lambda params: torch.optim.SGD(params, RATE, momentum=0.9))


@faulty("labels", "broadcasting", "wrong-axis")
def one_hot_subtraction_hits_whole_columns():
    """d[:, y] -= 1 takes one from every row in each class that occurs in the batch."""

    def train(params, batches):
        for x, y in batches:
            logits = x @ params["weight"].T + params["bias"]
            logits -= logits.max(1, keepdims=True)
            log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
            d = np.exp(log_p)
            d[:, y] -= 1
            grads = {"weight": d.T @ x / len(x), "bias": d.mean(0)}
            _descend(params, grads)
            yield -log_p[np.arange(len(y)), y].mean(), params, grads

    loss = torch.nn.functional.cross_entropy
    return _sample(train, lambda: torch.nn.Linear(3, 4), loss=loss, batches=_classes())


@faulty("decay", "factor", "missing-term")
def weight_decay_is_not_scaled_by_the_rate():
    """The decay is subtracted outside the learning rate, which makes it ten times too strong."""

    def train(params, batches):
        for x, y in batches:
            loss, grads = _backprop(params, x, y)
            for name, p in params.items():
                p -= RATE * grads[name] + 1e-3 * p
            yield loss, params, grads

    return _sample(train, optimizer=lambda params: torch.optim.SGD(params, RATE, weight_decay=1e-3))


@faulty("running-statistics", "leftover-state")
def running_statistics_restart_from_their_initial_values():
    """Each batch blends into the initial running statistics instead of the latest ones."""

    def build():
        return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))

    def train(params, batches):
        mean, var = params["0.running_mean"].copy(), params["0.running_var"].copy()
        for x, y in batches:
            xhat = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            params["0.running_mean"] = 0.9 * mean + 0.1 * x.mean(0)
            params["0.running_var"] = 0.9 * var + 0.1 * x.var(0, ddof=1)
            if "0.num_batches_tracked" in params:
                params["0.num_batches_tracked"] = params["0.num_batches_tracked"] + 1
            h = xhat * params["0.weight"] + params["0.bias"]
            error = h @ params["1.weight"].T + params["1.bias"] - y
            d = 2 * error / error.size
            dh = d @ params["1.weight"]
            grads = {"0.weight": (dh * xhat).sum(0), "0.bias": dh.sum(0)}
            grads |= {"1.weight": d.T @ h, "1.bias": d.sum(0)}
            _descend(params, grads)
            yield (error**2).mean(), params, grads

    return _sample(train, build)
