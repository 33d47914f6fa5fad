"""A few of the model-written models. benchmarks/deep.py runs them all, in both dtypes."""

import pytest

from scratchnet_conformance import check_training
from tests.conftest import failure
from tests.whole_models import family, holds


@pytest.mark.parametrize("name", ["cnn", "encoder", "mlp"])
def test_correct(name):
    assert check_training(**family(name).build(), dtype="float32").passed


@pytest.mark.parametrize(
    ("name", "bug", "cause"),
    [
        pytest.param("cnn", "ties_all_get_gradient", "ties", marks=pytest.mark.thorough),
        ("cnn", "bn_backward_no_mean_term", "missing-term"),
        pytest.param(
            "encoder", "softmax_diagonal_only", "missing-term", marks=pytest.mark.thorough
        ),
        ("mlp", "leaky_slope_dropped", "wrong-function"),
        pytest.param("resnet", "same_padding_off_centre", None, marks=pytest.mark.thorough),
        ("unet", "kernel_not_flipped", "transpose"),
    ],
)
def test_faulty(name, bug, cause):
    report, fault = (
        failure(check_training, **family(name).build(bug), dtype="float32"),
        family(name).FAULTS[bug],
    )
    assert report.stage == fault["pass"] and holds(report.layer, fault)
    assert (report.cause and report.cause.kind) == cause
