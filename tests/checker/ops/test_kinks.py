"""Kinks and ties."""

import numpy as np
import pytest

from scratchnet_conformance import check_op, elementwise
from tests.conftest import failure


@pytest.mark.parametrize(
    ("at_zero", "verdict"),
    [(0, "pass"), (0.5, "pass"), (1, "pass"), (1.01, "fault"), (-0.01, "fault")],
)
def test_only_valid_subgradients_pass_at_a_kink(at_zero, verdict):
    pair = elementwise(lambda x: np.maximum(x, 0), lambda x: np.where(x == 0, at_zero, x > 0))
    if verdict == "fault":
        assert failure(check_op, *pair, like="relu").cause.kind == "kink"
    else:
        assert check_op(*pair, like="relu").other_subgradient == (at_zero != 0)
