"""Finding and accepting conventions."""

import numpy as np
import pytest

from scratchnet import ops
from scratchnet_conformance import check_op
from tests.conftest import failure


def test_a_convention_is_as_strict_once_accepted():
    def forward(x, weight, bias):
        return ops.linear(x, weight.T, bias)

    def backward(error):
        return lambda g, c: (g @ c.weight, c.x.T @ g * (1 + error), g.sum(0))

    assert failure(check_op, forward, backward(0), like="linear").accept == ["weights_in_out"]
    for accept in (None, "weights_in_out"):
        report = failure(check_op, forward, backward(1e-10), like="linear", accept=accept)
        assert (report.verdict, report.element.tensor) == ("fault", "grad weight")
        assert report.accept == ["weights_in_out"]


def bce_with_logits(log):
    def forward(z, y):
        p = 1 / (1 + np.exp(-z))
        return np.nan_to_num(-y * log(p) - (1 - y) * log(1 - p)).mean(), (p - y) / z.size

    return forward, np.multiply, "binary_cross_entropy_with_logits"


@pytest.mark.parametrize("accept", [None, "log_guard=1e-20"])
def test_a_guard_is_not_invented_for_an_overflow(accept):
    report = failure(check_op, *bce_with_logits(np.log), accept=accept)
    assert report.verdict == "fault" and report.accept == ([accept] if accept else [])
    example = {"logits": [[45.0]], "target": [[0.0]]}
    assert failure(check_op, *bce_with_logits(np.log), accept=accept, example=example).element


@pytest.mark.parametrize("guard", [1e-8, 1e-15])
def test_a_real_guard_is_found(guard):
    report = failure(check_op, *bce_with_logits(lambda p: np.log(p + guard)))
    assert (report.verdict, report.accept) == ("convention", [f"log_guard={guard}"])
