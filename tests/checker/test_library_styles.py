"""Sound code in the styles of libraries passes, or gets its conventions, in one call."""

import numpy as np
import pytest
import torch
from torch import nn

from examples.styles import Tensor
from scratchnet import InputError, ops
from scratchnet.losses import LOSSES
from scratchnet_conformance import (
    Mismatch,
    array_graph,
    check_op,
    check_optimizer,
    check_training,
    elementwise,
    layer,
    loss,
    per_tensor,
    renamed,
)
from tests.conftest import each, failure
from tests.libraries.calls import CALLS

QUICK = {"profile": "quick"}


class Product:
    def forward(self, a, b):
        self.a, self.b = a, b
        return a * b

    def backward(self, g):
        return g * self.b, g * self.a


class SumAndDifference:
    def forward(self, pair):
        return pair[0] + pair[1], pair[0] - pair[1]

    def backward(self, of_sum, of_difference):
        self.left, self.right = of_sum + of_difference, of_sum - of_difference


class InLists:
    """It keeps every input and adds to its gradients, until it is flushed."""

    def __init__(self, weight):
        self.weight = np.zeros_like(weight)
        self.params = [self.weight]
        self.flush()

    def flush(self):
        self.seen, self.grads = [], [np.zeros_like(self.weight)]

    def forward(self, x, training):
        self.seen += [x] * training
        return x @ self.weight.T

    def backward(self, g, note):
        self.grads[0] += g.T @ self.seen[0]
        return g @ self.weight


class GivenItsInput:
    def forward(self, x):
        return np.tanh(x)

    def backward(self, input, grad_output):
        return grad_output / np.cosh(np.clip(input, -300, 300)) ** 2


class BatchNorm:
    def __init__(self, gamma, beta, running_mean=None, running_var=None, rebinds=False):
        self.gamma, self.beta, self.rebinds = gamma, beta, rebinds
        self.running_mean, self.running_var = running_mean, running_var

    def forward(self, x, train_flg=False):
        assert train_flg and x.ndim == 2
        self.std = np.sqrt(x.var(0) + 1e-5)
        self.unit = (x - x.mean(0)) / self.std
        if self.rebinds:
            self.running_mean = self.running_mean.copy()
        self.running_mean += 0.1 * (x.mean(0) - self.running_mean)
        self.running_var += 0.1 * (x.var(0, ddof=1) - self.running_var)
        return self.gamma * self.unit + self.beta

    def backward(self, g):
        self.dgamma, self.dbeta = (g * self.unit).sum(0), g.sum(0)
        return self.gamma / self.std * (g - g.mean(0) - self.unit * (g * self.unit).mean(0))


NORM = ["gamma", "beta"], ["dgamma", "dbeta"]
STATE = {"running_mean": "running_mean", "running_var": "running_var"}
LISTS = InLists, "params.0", "grads.0"
LAYERS = {
    "two inputs": (layer(Product), {"like": torch.mul, "shapes": "(n,f),(n,f)"}),
    "two outputs": (
        layer(SumAndDifference, input_grad=["left", "right"]),
        {"like": lambda a, b: (a + b, a - b), "shapes": "(n,f),(n,f)"},
    ),
    "lists, no bias": (layer(*LISTS, reset="flush", arguments={"note": ""}), {"like": "linear"}),
    "the input again": (layer(GivenItsInput), {"like": "tanh"}),
    "statistics in place": (layer(BatchNorm, *NORM), {"like": "batch_norm"}),
    "statistics rebound": (
        layer(lambda w, b: BatchNorm(w, b, rebinds=True), *NORM, state=STATE),
        {"like": "batch_norm"},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    pair, keywords = LAYERS[name]
    report = check_op(*pair, **keywords, **QUICK)
    assert ("running_var" in str(report)) >= ("statistics" in name)


def test_wrong_statistics_are_read_back():
    class Frozen(BatchNorm):
        def forward(self, x, train_flg):
            old, output = self.running_mean.copy(), super().forward(x, train_flg)
            self.running_mean = old
            return output

    report = failure(check_op, *layer(Frozen, *NORM), like="batch_norm", **QUICK)
    assert report.cause.text == "running_mean is never updated"


def squared_error():
    return loss(lambda y, t: np.mean((y - t) ** 2), lambda y, t: 2 * (y - t) / y.size)


def test_loss_modules():
    assert check_op(*squared_error(), like=nn.MSELoss(), **QUICK)
    assert failure(check_op, *squared_error(), like=nn.MSELoss(reduction="sum"), **QUICK)
    pair = loss(lambda y, t: np.abs(y - t).mean(), lambda y, t: np.sign(y - t) / y.size)
    assert check_op(*pair, like=nn.SmoothL1Loss(beta=0), **QUICK)


def test_a_loss_that_asserts_its_rows_add_up_to_one():
    def value(p, hot):
        assert np.allclose(p.sum(1), 1) and (hot.sum(1) == 1).all()
        return -np.sum(hot * np.log(p + np.finfo(float).eps))

    report = failure(check_op, *loss(value, lambda p, hot: p - hot), like="cross_entropy", **QUICK)
    assert report.verdict == "convention", report
    guard = f"log_guard={2.0**-52}"
    assert {*report.accept} == {"gradient_for_logits", "one_hot_targets", "sum", guard}


def test_one_class_is_a_limit():
    def forward(logits, target):
        rivals = np.partition(logits, -2)[:, -2]  # for a margin that it logs
        return ops_loss.forward(logits + 0 * np.isnan(rivals)[:, None], target)

    ops_loss = LOSSES["cross-entropy"]
    assert "a single class" in check_op(forward, ops_loss.backward, "cross_entropy", **QUICK).limits
    assert "a single class" in check_op(*ops_loss, "cross_entropy", **QUICK).covered


def test_a_bias_with_the_axes_of_an_image():
    def forward(x, w, b):
        assert b.shape[:3] == (1, 1, 1)
        windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))
        return np.einsum("nhwcpq,pqco->nhwo", windows, w) + b, (x, w, windows)

    def backward(g, cache):
        x, w, windows = cache
        dx = np.zeros_like(x)
        for p, q in np.ndindex(w.shape[:2]):
            dx[:, p : p + g.shape[1], q : q + g.shape[2]] += g @ w[p, q].T
        return dx, np.einsum("nhwcpq,nhwo->pqco", windows, g), g.sum((0, 1, 2), keepdims=True)

    report = failure(check_op, forward, backward, like="conv2d", **QUICK)
    assert report.verdict == "convention", report
    assert {*report.accept} == {"channels_last", "weights_hwio", "bias_like_images"}


def rule(update):
    class Optimizer:
        def __init__(self, learning_rate):
            self.rate, self.state = learning_rate, [0.0, 0.0, 0]

        def update(self, w, g):
            return w - self.rate * update(self.state, g)

    return Optimizer


def rmsprop(state, g):
    state[0] = 0.9 * state[0] + 0.1 * g * g
    return g / (np.sqrt(state[0]) + 1e-7)


def adagrad(state, g):
    state[0] = state[0] + g * g
    return g / np.sqrt(state[0] + 1e-8)


def adam(state, g):
    state[:] = m, v, t = 0.5 * (state[0] + g), 0.95 * state[1] + 0.05 * g * g, state[2] + 1
    return m / (1 - 0.5**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-6)


@pytest.mark.parametrize(
    ("update", "like", "accept"),
    [
        (rmsprop, "RMSprop", {"alpha=0.9", "eps=1e-07"}),
        (adagrad, "Adagrad", {"eps_inside_root", "eps=1e-08"}),
        (adam, "Adam", {"beta1=0.5", "beta2=0.95", "eps=1e-06"}),
    ],
)
def test_several_constants_at_once(update, like, accept):
    report = failure(check_optimizer, per_tensor(rule(update)), like=like, **QUICK)
    assert (report.verdict, {*report.accept}) == ("convention", accept), report


def test_any_spelling_can_be_mapped():
    def make(params, speed):
        return lambda grads: [np.subtract(p, speed * g, out=p) for p, g in zip(params, grads)]

    assert (
        "options varied: lr" in check_optimizer(renamed(make, lr="speed"), "SGD", **QUICK).covered
    )


class Overwriting(Tensor):
    def receive(self, g):
        self.grad = None
        super().receive(g)


class NeverSummedDown(Tensor):
    def receive(self, g):
        super().receive(g[(0,) * (g.ndim - self.data.ndim)] if g.ndim > self.data.ndim + 1 else g)


def test_an_engine_of_arrays():
    assert check_op(*array_graph(Tensor, lambda a, b: a @ b), like="matmul", **QUICK)
    product = {"like": torch.mul, "shapes": "(n,f),(n,f)", **QUICK}
    assert "broadcasting" in check_op(*array_graph(Tensor, lambda a, b: a * b), **product).covered
    report = failure(check_op, *array_graph(Overwriting, lambda a, b: a * b), **product)
    assert report.cause.kind == "accumulation"
    report = failure(check_op, *array_graph(NeverSummedDown, lambda a, b: a * b), **product)
    assert report.cause.kind in ("broadcasting", "rank")


def test_an_engine_that_draws_a_mask():
    def dropout(x):
        return x * Tensor(2.0 * (np.random.random(x.data.shape) < 0.5))

    assert check_op(*array_graph(Tensor, dropout), like="dropout", **QUICK)


def test_the_callers_own_arrays_stay_as_they_are():
    class Scale:
        def __init__(self, weight):
            self.weight = weight

        def forward(self, x):
            self.x = x
            return x * self.weight

        def backward(self, g):
            return g * self.weight, (g * self.x).sum(0)

    trained = np.ones(3)
    pair = layer(lambda weight: Scale(trained), "weight")
    assert check_op(*pair, like=torch.mul, shapes="(n,3),(3)", **QUICK) and (trained == 1).all()


def yielding(order):
    def train(params, batches):
        for x, y in batches:
            error = x @ params["0.weight"].T - y
            grads = {"0.weight": error.T @ x, "0.bias": error.sum(0)}
            params = {name: p - 0.01 * grads[name] for name, p in params.items()}
            yield [((error**2).mean(), params, grads)[place] for place in order]

    return train


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: check_op(*layer(*LISTS), like="linear"), "arguments={'note': ...}"),
        (lambda: check_op(*layer(*LISTS, reset="clear"), like="linear"), "has no 'clear'"),
        (lambda: check_op(*layer(Product), like="linear"), "params= of layer"),
        (lambda: check_op(*elementwise(np.tanh, lambda x, y: y), like="tanh"), "elementwise"),
        (lambda: check_op(np.tanh, np.cosh, like="tanh"), "expected .output, cache"),
        (lambda: check_op(ops.linear, lambda g: g, like="linear"), "It gets .upstream, cache"),
        (lambda: check_optimizer(lambda p, lr: lambda p, g: p, like="SGD"), "list of gradients"),
        (lambda: check_optimizer(lambda params, lr: None, like="SGD"), "expected a function step"),
        (lambda: check_training(lambda p, b: 3, like="xor"), "expected a generator"),
        (lambda: check_training(yielding((1, 0)), like="and"), "the loss comes first"),
        (lambda: check_training(yielding((0, 2, 1)), like="and"), "before the gradients"),
    ],
)
def test_a_mistake_in_the_call_is_no_fault(call, advice):
    with pytest.raises(InputError, match=advice):
        call()


@pytest.mark.parametrize("name", each(CALLS, 12, ["keras_like_add", "keras_like_concatenate"]))
def test_components_written_without_sight_of_the_adapters(name):
    try:
        report = CALLS[name]()
    except Mismatch as mismatch:
        report = mismatch.report
    assert report.verdict in ("pass", "convention"), report
