"""Gradients of None, gradients that are edited, and hyperparameters under other names."""

import numpy as np
import pytest
import torch

from scratchnet import InputError
from scratchnet_conformance import check_optimizer
from tests.checker.samples import sgd
from tests.conftest import failure


def adam(shared_count):
    def make(params, learning_rate=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8):
        means, squares, counts = ([0] * len(params) for _ in range(3))

        def step(grads):
            for i, g in enumerate(grads):
                counts[i] += shared_count or g is not None
                if g is not None:
                    means[i] = beta1 * means[i] + (1 - beta1) * g
                    squares[i] = beta2 * squares[i] + (1 - beta2) * g * g
                    root = np.sqrt(squares[i] / (1 - beta2 ** counts[i])) + epsilon
                    params[i] -= learning_rate * means[i] / (1 - beta1 ** counts[i]) / root

        return step

    return make


def test_one_step_count_for_all_tensors():
    covered = check_optimizer(adam(False), like="Adam").covered
    assert {"gradients of None", "options varied: lr, betas, eps"} <= {*covered}
    report = failure(check_optimizer, adam(True), like="Adam")
    assert report.cause.kind == "step-count" and "None" in report.example["grads"]
    assert failure(exec, report.snippet, {"make": adam(True)}).element == report.element


def test_an_optimiser_with_no_notion_of_none_is_plain():
    assert check_optimizer(sgd, like="SGD").limits == ["gradients of None"]


def test_a_velocity_that_is_the_callers_gradient():
    def make(params, lr):
        velocities = {}

        def step(grads):
            for i, g in enumerate(grads):
                if i in velocities:
                    velocities[i] *= 0.9
                    velocities[i] += g
                params[i] -= lr * velocities.setdefault(i, g)

        return step

    assert failure(check_optimizer, make, like="SGD", momentum=0.9).cause.kind == "mutation"


def test_hyperparameters_read_from_kwargs_are_varied():
    def make(params, **hyper):
        decay = hyper.get("weight_decay", 0)
        return lambda grads: sgd(params, hyper["lr"])(
            [g - decay * p for g, p in zip(grads, params)]
        )

    assert failure(check_optimizer, make, like="SGD").cause.kind == "decay"


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_adafactor(dtype):
    def make(params, lr):
        tensors = [torch.from_numpy(p) for p in params]
        optimizer = torch.optim.Adafactor(tensors, lr=lr)

        def step(grads):
            for tensor, g in zip(tensors, grads):
                tensor.grad = None if g is None else torch.from_numpy(g)
            optimizer.step()

        return step

    assert check_optimizer(make, like="Adafactor", dtype=dtype)
    assert failure(check_optimizer, sgd, like="Adafactor", dtype=dtype).verdict == "fault"


def test_an_example_that_makes_no_sense():
    with pytest.raises(InputError, match="grads of shapes"):
        check_optimizer(sgd, like="SGD", example={"params": [[0.0]], "grads": [[[1.0, 2.0]]]})
