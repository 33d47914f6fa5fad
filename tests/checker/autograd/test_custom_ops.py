"""Each sample gets its verdict in each dtype. benchmarks/custom_ops.py compares other checks."""

from itertools import product

import pytest
import torch

from tests.conftest import each
from tests.custom_ops import DTYPES, SAMPLES, check, load

RUNS = list(product(load(), DTYPES))
ALWAYS = [
    (SAMPLES[name], "float32")
    for name in (
        "tiled_attention.flash_causal",  # its backward forms the row sums another way
        "scans.selective_scan",  # its products underflow in another order
        "modulations.snake_with_double_angle",  # a sine of an argument that is off by a period
        "distillation.masked_huber_divides_by_empty_count",  # wrong with a mask of nothing
        "objectives.token_loss_misses_label_at_block_start",  # wrong for one label in thousands
        "transformer_parts.packed_geglu_ignores_batch_stride",  # wrong for a slice of a cache
    )
]
# Faults that pass: on the inputs that are tried, rounding in that dtype could do as much.
MISSED = {
    "decoding.score_softmax_with_finite_mask": ("float16", "bfloat16"),
    "decoding.split_cache_decode_loses_newest": ("bfloat16",),
    "distillation.total_variation_adds_rows_in_half": ("float16",),
    "modulations.grouped_rms_adds_weight_gradient_in_half": ("float16", "bfloat16"),
    "modulations.unit_length_saves_eps_outside_root": ("float16",),
    "signals.log_mean_exp_pool_finite_floor": ("float16",),
    "signals.snake_sums_in_half": ("bfloat16",),
    "tiled_attention.flash_causal_rounded_maximum": ("float16",),
}


@pytest.mark.parametrize("run", each(RUNS, 599, ALWAYS), ids=lambda run: f"{run[0].name}-{run[1]}")
def test_verdict(run):
    sample, dtype = run
    report = check(sample, dtype)
    if report.passed and dtype in MISSED.get(sample.name, ()):
        pytest.xfail("a known miss")
    assert report.verdict == ("fault" if dtype in sample.faulty_in else "pass"), report


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype", "false"),
    [
        ("fused_losses.smoothed_cross_entropy_class_count", "bfloat16", ["memory-order"]),
        ("distillation.clipped_surrogate_with_symmetric_backward", "float32", ["ties", "kink"]),
    ],
)
def test_causes_that_a_wide_bound_would_fit(name, dtype, false):
    report = check(SAMPLES[name], dtype)
    assert report.verdict == "fault" and (report.cause and report.cause.kind) not in false


def test_fused_attention_against_a_softmax_that_is_written_out():
    def like(q, k, v):
        later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf)
        weights = (scores - scores.amax(-1, True).detach()).exp()
        return (weights / weights.sum(-1, True)) @ v

    assert check(SAMPLES["tiled_attention.flash_causal"], "float32", like=like, seed=7).passed
