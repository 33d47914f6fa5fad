"""The shipped suite can fail: small errors planted in scratchnet itself are caught and located."""

from functools import wraps
from itertools import product

import numpy as np
import pytest

from scratchnet import convolution, lesson, optimizers
from scratchnet.data.mnist import load_mnist
from scratchnet.ops import Op
from scratchnet_conformance.run import settings
from scratchnet_conformance.suite import test_ops as drawn
from scratchnet_conformance.suite import test_whole_checks as whole
from scratchnet_conformance.suite.wiring import OURS
from tests.conftest import failure

each_size = pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-10), ("float32", 1e-3)])
each_test_and_size = pytest.mark.parametrize(
    ("test", "dtype", "error"),
    [
        pytest.param(whole.test_op, "float32", 1e-3, id="whole-float32"),
        pytest.param(drawn.test_op, "float64", 1e-10, id="drawn-float64"),
        pytest.param(
            whole.test_op, "float64", 1e-10, id="whole-float64", marks=pytest.mark.thorough
        ),
        pytest.param(
            drawn.test_op, "float32", 1e-3, id="drawn-float32", marks=pytest.mark.thorough
        ),
    ],
)
GRADIENTS = [*product(("linear", "conv2d"), (1, 2)), *((name, 0) for name in OURS)]


@each_test_and_size
@pytest.mark.parametrize("name", OURS)
def test_in_each_output(monkeypatch, test, name, dtype, error):
    forward, backward = OURS[name]

    @wraps(forward)
    def faulty(*inputs, **options):
        output, cache = forward(*inputs, **options)
        return output * (1 + error), cache

    monkeypatch.setitem(OURS, name, Op(faulty, backward))
    report = failure(test, name, dtype)
    assert [t.name for t in report.tensors if t.status == "wrong"] == ["output"]


@each_test_and_size
@pytest.mark.parametrize(("name", "index"), GRADIENTS)
def test_in_each_gradient(monkeypatch, test, name, index, dtype, error):
    forward, backward = OURS[name]

    def faulty(upstream, cache):
        gradients = backward(upstream, cache)
        gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
        # The step has a gradient of zero, on which no relative error shows.
        gradients[index] = gradients[index] * (1 + error) + error * (name == "step")
        return gradients

    monkeypatch.setitem(OURS, name, Op(forward, faulty))
    report = failure(test, name, dtype)
    assert report.verdict == "fault"
    assert [i for i, t in enumerate(report.tensors) if t.status == "wrong"] == [index + 1]


def overshooting(kind, error, start):
    def step(self, gradients, plain=kind.step):
        before = [weight.copy() for weight in self.parameters]
        plain(self, gradients)
        for weight, old in zip(self.parameters, before):
            weight += (weight - old) * (error if self.steps >= start else 0)

    return step


@each_size
@pytest.mark.parametrize("start", [1, pytest.param(150, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_in_each_update(monkeypatch, name, start, dtype, error):
    kind = optimizers.OPTIMIZERS[name]
    monkeypatch.setattr(kind, "step", overshooting(kind, error, start))
    report = failure(whole.test_optimizer, name, dtype)
    assert (report.verdict, report.stage, report.step) == ("fault", "update", start)


@each_size
def test_a_late_fault_in_training_is_reported_at_its_step(monkeypatch, dtype, error):
    monkeypatch.setattr(optimizers.SGD, "step", overshooting(optimizers.SGD, error, 137))
    report = failure(whole.test_trajectory, "ball", "recipe", dtype, load_mnist())
    assert (report.subject, report.stage, report.step) == ("ball", "update", 137)
    assert report.element.tensor.startswith("update 0.")


def test_a_wrong_schedule_is_caught(monkeypatch):
    def one_step_ahead(lr, step, steps):
        return optimizers.cosine_decay(lr, step + 1, steps)

    monkeypatch.setattr(lesson, "cosine_decay", one_step_ahead)
    report = failure(whole.test_trajectory, "mnist-small", "recipe", "float32", load_mnist())
    assert report.stage == "update"


def flipped_kernel(upstream, cache):
    flipped = cache._replace(weight=cache.weight[..., ::-1, ::-1])
    return convolution.conv2d_backward(upstream, flipped)


def to_every_tied_maximum(upstream, cache):
    def spread(pooled):
        return pooled.repeat(cache.size, -1).repeat(cache.size, -2)

    return spread(upstream) * (spread(cache.y) == cache.x)


def in_another_order(upstream, cache):
    return np.reshape(upstream, cache.shape, order="F")


# By op: a faulty backward, and its places in the network.
UNDER_FILTERS = {
    "MAX_POOL2D": (to_every_tied_maximum, {"2", "5"}),
    "CONV2D": (flipped_kernel, {"3"}),
    "FLATTEN": (in_another_order, {"6"}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", UNDER_FILTERS)
def test_a_fault_under_filters_is_located_on_real_digits(monkeypatch, name):
    backward, places = UNDER_FILTERS[name]
    monkeypatch.setattr(convolution, name, Op(getattr(convolution, name).forward, backward))
    report = failure(whole.test_trajectory, "mnist-conv", "recipe", "float64", load_mnist())
    assert (report.verdict, report.stage) == ("fault", "backward") and places & {*report.layers}


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("xor", "adam"),
        ("mnist", "recipe"),
        pytest.param("mnist-conv", "recipe", marks=pytest.mark.thorough),
    ],
)
def test_float32_sees_a_ten_thousandth(monkeypatch, name, way):
    reports = []
    monkeypatch.setattr(settings.current, "listener", reports.append)
    whole.test_trajectory(name, way, "float32", load_mnist())
    assert 0 < reports[0].resolution < 1e-4
