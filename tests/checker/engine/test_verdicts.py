"""What is never called a pass."""

import numpy as np
import torch

from scratchnet import ops
from scratchnet_conformance import check_op, check_optimizer, elementwise
from tests.checker.samples import sgd
from tests.conftest import failure


def test_an_op_with_no_rule_is_undecided_by_name():
    report = failure(check_op, ops.relu, ops.relu_backward, like=torch.matrix_exp, shapes="(2,2)")
    assert report.verdict == "undecided" and "matrix_exp" in report.headline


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
