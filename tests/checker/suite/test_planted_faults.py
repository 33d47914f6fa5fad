"""The shipped suite can fail: small errors planted in scratchnet itself are caught and located."""

import pytest

from scratchnet import learner, optimizers
from scratchnet.data.mnist import load_mnist
from scratchnet.ops import Op
from scratchnet_conformance.suite import test_milestones as milestones
from scratchnet_conformance.suite import test_ops as ops
from scratchnet_conformance.suite import test_optimizers as updates

from .conftest import failure

each_size = pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-10), ("float32", 1e-3)])
GRADIENTS = [("linear", 1), ("linear", 2), *((name, 0) for name in ops.OURS)]


@each_size
@pytest.mark.parametrize("name", ops.OURS)
def test_in_each_output(monkeypatch, name, dtype, error):
    forward, backward = ops.OURS[name]

    def faulty(*inputs):
        output, cache = forward(*inputs)
        return output * (1 + error), cache

    monkeypatch.setitem(ops.OURS, name, Op(faulty, backward))
    report = failure(ops.test_op, name, dtype)
    assert [t.name for t in report.tensors if t.status == "wrong"] == ["output"]


@each_size
@pytest.mark.parametrize(("name", "index"), GRADIENTS)
def test_in_each_gradient(monkeypatch, name, index, dtype, error):
    forward, backward = ops.OURS[name]

    def faulty(upstream, cache):
        gradients = backward(upstream, cache)
        gradients = list(gradients) if isinstance(gradients, tuple) else [gradients]
        # The step has a gradient of zero, on which no relative error shows.
        gradients[index] = gradients[index] * (1 + error) + error * (name == "step")
        return gradients

    monkeypatch.setitem(ops.OURS, name, Op(forward, faulty))
    report = failure(ops.test_op, name, dtype)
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
@pytest.mark.parametrize("start", [1, 150])
@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_in_each_update(monkeypatch, name, start, dtype, error):
    kind = optimizers.OPTIMIZERS[name]
    monkeypatch.setattr(kind, "step", overshooting(kind, error, start))
    report = failure(updates.test_optimizer, name, dtype)
    assert (report.verdict, report.stage, report.step) == ("fault", "update", start)


@each_size
def test_a_late_fault_in_training_is_reported_at_its_step(monkeypatch, dtype, error):
    monkeypatch.setattr(optimizers.SGD, "step", overshooting(optimizers.SGD, error, 137))
    report = failure(milestones.test_trajectory, "ball", "recipe", dtype, load_mnist())
    assert (report.subject, report.stage, report.step) == ("ball", "update", 137)
    assert report.element.tensor.startswith("update 0.")


def test_a_wrong_schedule_is_caught(monkeypatch):
    def one_step_ahead(lr, step, steps):
        return optimizers.cosine_decay(lr, step + 1, steps)

    monkeypatch.setattr(learner, "cosine_decay", one_step_ahead)
    report = failure(milestones.test_trajectory, "mnist-small", "recipe", "float32", load_mnist())
    assert report.stage == "update"
