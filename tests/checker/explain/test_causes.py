"""How a fault is explained."""

import numpy as np

from scratchnet import ops
from scratchnet_conformance import check_op, elementwise
from tests.checker.samples import mean_bias, sigmoid, slope_of_output
from tests.conftest import failure


def test_the_report_of_a_fault():
    report = failure(check_op, ops.linear, mean_bias, like="linear")
    text = str(report)
    assert "output ok   grad x ok   grad weight ok   grad bias WRONG" in text
    assert "x = [[0.], [0.]]" in text and "upstream = [[1.], [1.]]" in text
    assert "grad bias[0]: yours 1.0, torch 2.0, rounding allows" in text
    assert "Finite differences of your own forward agree with torch." in text
    assert "divided by the batch size: a mean where a sum belongs" in text
    assert report.cause.fits >= 20 and report.fails_on == "It fails on ordinary inputs."


def test_a_wrong_forward_is_told_from_a_wrong_backward():
    pair = elementwise(lambda x: sigmoid(2 * x), lambda y: 2 * slope_of_output(y), of="output")
    assert "look at the forward" in failure(check_op, *pair, like="sigmoid").witness


def test_a_failure_at_extremes_says_so():
    pair = elementwise(lambda x: np.exp(x) / (1 + np.exp(x)), slope_of_output, of="output")
    report = failure(check_op, *pair, like="sigmoid")
    assert "Ordinary inputs pass" in report.fails_on and report.cause.kind == "overflow"


def test_no_explanation_is_invented():
    def odd(g, cache):
        dx, dw, db = ops.linear_backward(g, cache)
        return dx, dw + 0.01 * np.sin(dw), db

    assert "No known explanation fits." in str(failure(check_op, ops.linear, odd, like="linear"))


def test_an_exception_shows_the_users_traceback_and_the_smallest_input():
    def fragile(x):
        assert len(x) < 3, "too many rows"
        return ops.relu(x)

    report = failure(check_op, fragile, ops.relu_backward, like="relu")
    assert "in fragile" in report.traceback and "scratchnet_conformance" not in report.traceback
    assert report.example["x"] == "[[0.], [0.], [0.]]"
    assert "raised AssertionError: too many rows" in report.headline
