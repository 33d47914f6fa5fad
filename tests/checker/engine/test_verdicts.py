"""What is never called a pass."""

import numpy as np
import pytest
import torch

from scratchnet import ops, prepare
from scratchnet_conformance import check_op, check_optimizer, check_training, elementwise
from scratchnet_conformance.suite.wiring import as_loop
from tests.checker.samples import sgd
from tests.conftest import failure


def test_an_op_that_draws_numbers_is_undecided_by_name():
    report = failure(
        check_op, ops.relu, ops.relu_backward, like=torch.poisson, shapes="positive(2,2)"
    )
    assert report.verdict == "undecided" and "poisson" in report.headline


def test_a_useless_bound_is_undecided():
    pair = elementwise(lambda x: x, np.ones_like)
    report = failure(check_op, *pair, like=lambda x: (x + 1e30) - 1e30, shapes="(n)")
    assert report.verdict == "undecided" and "output" in report.headline


def test_a_gradient_left_out_is_not_passed():
    report = failure(
        check_op, ops.linear, lambda g, c: (None, *ops.linear_backward(g, c)[1:]), like="linear"
    )
    assert report.verdict == "undecided" and "grad x not checked" in str(report)


def test_a_run_in_which_nothing_moved_is_undecided():
    assert failure(check_optimizer, sgd, like="SGD", lr=0.0).verdict == "undecided"


def test_a_tensor_under_a_useless_bound_is_never_ok():
    def like(x, y):
        return x * 2 + ((y + 1e30) - 1e30) * y

    pair = lambda x, y: (x * 2, x), lambda g, x: (g, 0.37 * g)
    statuses = {t.name: t.status for t in failure(check_op, *pair, like, shapes="(n),(n)").tensors}
    assert statuses["grad x"] == "wrong" and statuses["grad y"] == "undecided"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("gate", ["and", "or", "nand", "nor"])
def test_a_perceptron_that_starts_out_right_is_given_other_starts(gate, seed):
    options = {"rule": "perceptron"}
    train = as_loop(prepare(gate, **options))
    assert check_training(train, like=gate, options=options, seed=seed, profile="quick")
