"""Code that breaks its contract."""

import pytest

from scratchnet import ops
from scratchnet_conformance import check_op, check_training
from tests.conftest import failure


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: check_op(ops.linear, lambda g, c: g, like="linear"),
            "expected (grad x, grad weight, grad bias)",
        ),
        (
            lambda: check_op(ops.relu, lambda g, c: g.sum(), like="relu"),
            "has shape (); expected (1, 1)",
        ),
        (
            lambda: check_training(lambda p, b: iter(()), like="xor"),
            "ended after 0 steps; expected 10",
        ),
        (
            lambda: check_training(lambda p, b: iter([(0.0, {"W1": 0})]), like="and"),
            "['0.weight', '0.bias']",
        ),
    ],
)
def test_a_broken_contract_says_what_was_expected(call, message):
    assert message in failure(call).headline
