"""Each sample gets its verdict in each dtype. benchmarks/custom_ops.py compares other checks."""

from itertools import product

import pytest

from tests.conftest import each
from tests.custom_ops import DTYPES, SAMPLES, check, load

RUNS = list(product(load(), DTYPES))
# Attention whose backward forms its row sums another way.
ALWAYS = [(SAMPLES["tiled_attention.flash_causal"], "float32")]


@pytest.mark.parametrize("run", each(RUNS, 70, ALWAYS), ids=lambda run: f"{run[0].name}-{run[1]}")
def test_verdict(run):
    sample, dtype = run
    report = check(sample, dtype)
    assert report.verdict == ("fault" if dtype in sample.faulty_in else "pass"), report


def test_noise_is_not_taken_for_another_order():
    report = check(SAMPLES["fused_losses.smoothed_cross_entropy_class_count"], "bfloat16")
    assert report.verdict == "fault" and not report.cause
