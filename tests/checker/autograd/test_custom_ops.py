"""Each sample gets its verdict in each dtype. benchmarks/custom_ops.py compares other checks."""

from itertools import product

import pytest

from tests.conftest import each
from tests.custom_ops import DTYPES, check, load

RUNS = list(product(load(), DTYPES))


@pytest.mark.parametrize("run", each(RUNS, 50), ids=lambda run: f"{run[0].name}-{run[1]}")
def test_verdict(run):
    sample, dtype = run
    report = check(sample, dtype)
    assert report.verdict == ("fault" if dtype in sample.faulty_in else "pass"), report
