"""A model that fails: which layer, which pass and why."""

from unittest import mock

import numpy as np
import pytest
import torch

from examples import gpt
from scratchnet_conformance import check_op, check_training
from tests.conftest import failure
from tests.deep_models import faulty_gpt, recipe, torchs_loop


def gpt_failure(dtype="float64"):
    return failure(check_training, gpt.train, **gpt.recipe(3, 16, steps=3), dtype=dtype)


@pytest.mark.parametrize(
    ("layer", "stage", "dtype", "size", "named"),
    [
        ("h.1.ln_1", "backward", "float64", 1e-10, "h.1.ln_1"),
        ("h.2.mlp", "backward", "float32", 1e-3, "h.2.mlp.c_fc"),
        pytest.param("h.1.attn", "forward", "float64", 1e-10, "h.1", marks=pytest.mark.thorough),
        ("h.0.mlp", "forward", "float32", 1e-3, "h.0"),
    ],
)
def test_a_slight_fault_in_one_block(layer, stage, dtype, size, named):
    with faulty_gpt(layer, stage, size):
        report = gpt_failure(dtype)
    assert (report.layer, report.stage) == (named, stage)
    assert f"the fault is in the {stage} of {named}" in report.headline
    assert report.as_dict()["layer"] == named and len(str(report).splitlines()) <= 12


def test_tensors_are_folded_by_layer():
    with faulty_gpt("h.1.ln_2", "backward", 0.5):
        text = str(gpt_failure())
    assert "gradients: WRONG in wte to h.1.attn.c_proj; ok in h.1.ln_2 to ln_f" in text
    assert "the gradient through layernorm is 1.5 times torch's" in text


def test_a_bug_in_every_norm_gets_its_cause_from_the_last():
    right = gpt.layer_norm

    def layer_norm(x, p, name):
        y, backward = right(x, p, name)

        def without_the_mean(dy, grads):
            mean = (dy * p[f"{name}.weight"]).mean(-1, keepdims=True)
            return backward(dy, grads) + mean / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

        return y, without_the_mean

    with mock.patch.object(gpt, "layer_norm", layer_norm):
        report = gpt_failure()
    assert report.layer == "ln_f" and report.cause.kind == "missing-term"
    assert report.cause.text.startswith("in layer_norm")


def test_another_option_in_the_forward():
    given, other = recipe("gpt", steps=3), recipe("gpt", steps=3)
    other["like"].h[1].ln_2.eps = 1e-6
    report = failure(check_training, torchs_loop(other), **given)
    assert (report.layer, report.stage) == ("h.1.ln_2", "forward")
    assert report.cause.text == "in layer_norm, eps is 1e-06"


@pytest.mark.parametrize(("outputs", "layers"), [(True, ["4"]), (False, [])])
def test_layer_outputs_locate_what_cannot_be_zeroed(outputs, layers):
    given = recipe("mlp", steps=3)
    report = failure(check_training, torchs_loop(given, ("4", "forward", 0.01), outputs), **given)
    assert (report.layers, report.stage) == (layers, "forward")
    assert outputs or "fourth item" in report.where


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.thorough
def test_gradients_from_after_clipping_locate_a_fault_too(stage):
    given = recipe("gpt", steps=3) | {"clip": 0.05}
    report = failure(check_training, torchs_loop(given, ("h.1.mlp", stage, 0.01)), **given)
    assert report.stage == stage and report.layer.startswith("h.1")


@pytest.mark.thorough
def test_running_statistics_locate_a_forward_fault():
    given = recipe("cnn", steps=3)
    report = failure(check_training, torchs_loop(given, ("2", "forward", 1e-6)), **given)
    assert "2" in report.layers and {*report.layers} <= {"1", "2", "3", "4"}


def test_a_whole_model_as_one_op_with_its_own_weights():
    torch.manual_seed(0)
    model = gpt.GPT(20, 40, 16, 3)
    names = [name for name, _ in model.named_parameters()]
    pair = (
        lambda ids, *weights: gpt.gpt(ids, dict(zip(names, weights)), gpt.HEADS),
        lambda g, backward: [*map(backward(g).get, names)],
    )
    given = {"shapes": "index[20](n,t)", "example": {"ids": [[3, 1, 4, 1, 5]]}, "dtype": "float32"}
    assert check_op(*pair, model, **given).bound == "probes"
    with faulty_gpt("h.1.attn", "backward", 0.01):
        report = failure(check_op, *pair, model, **given)
    assert report.layer == "h.1.attn.c_attn" and list(report.example) == ["ids", "upstream"]


def test_a_forward_fault_that_hides_in_the_loss_is_not_called_a_backward_one():
    given = recipe("gpt", steps=3)
    faulty = torchs_loop(given)
    given["like"].ln_f.register_forward_pre_hook(lambda _, x: x[0] + 1e-4 * x[0].flip(-1))
    plain = recipe("gpt", steps=3)
    report = failure(check_training, faulty, **plain, dtype="float32")
    assert report.stage in ("forward", "forward or backward") and report.layer is None
