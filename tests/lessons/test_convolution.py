"""mnist-conv through each command, with few filters so that it is quick."""

import re
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
from pytest import approx

import scratchnet
from scratchnet import convolution
from scratchnet.cli.trace_view import _levels
from scratchnet.ops import Op
from scratchnet_reference import TWINS

FEW = ("--hidden", "3,4", "--kernel", "3", "--epochs", "1")


@pytest.fixture(scope="module")
def some_digits():
    train = scratchnet.load_mnist().train
    x, y = train.inputs(slice(160), "float32"), train.y[:160]
    return scratchnet.from_arrays(x[:120], y[:120], x[120:], y[120:])


def test_of_tied_maxima_the_first_gets_the_gradient():
    y, cache = convolution.max_pool2d(np.array([[[[0.0, 7, 9], [7, 7, 9], [9, 9, 9]]]]), 2)
    assert y.item() == 7
    assert convolution.max_pool2d_backward(y, cache).ravel().tolist() == [0, 7, *[0] * 7]


def test_train_plot_save_and_load(cli, tmp_path):
    files = "--plots", tmp_path, "--save", tmp_path / "saved"
    facts = cli("train", "mnist-conv", *FEW, *files, "--json").json
    assert facts["test_accuracy"] > 0.7
    assert {"filters", "maps"} < {path.stem.rpartition("-")[2] for path in tmp_path.iterdir()}
    again = cli("train", "mnist-conv", *FEW[:-1], 0, "--load", tmp_path / "saved", "--json")
    assert again.json["test_accuracy"] == facts["test_accuracy"]


def test_the_twin_opens_its_checkpoint(tmp_path):
    run, model = scratchnet.prepare("mnist-conv"), TWINS["mnist-conv"]().model
    scratchnet.save_checkpoint(tmp_path / "saved", run.network)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "saved"))
    x, _ = run.batch(slice(4))
    assert run.network.forward(x)[0] == approx(model(torch.tensor(x)).detach().numpy(), abs=1e-4)


def test_sweep_over_filters(some_digits):
    outcomes = scratchnet.sweep("mnist-conv", widths=(2, 3), epochs=2, data=some_digits)
    assert [outcome.hidden for outcome in outcomes] == [(2, 2), (3, 3)]


def test_compare_with_other_filters(some_digits):
    from scratchnet_conformance.run.compare import compare

    changes = {"hidden": (3,), "kernel": 4, "activation": "tanh", "epochs": 1, "batch_size": 30}
    assert compare(scratchnet.prepare("mnist-conv", data=some_digits, **changes))["passed"]


def test_the_sums_that_a_trace_shows_add_up():
    traced = scratchnet.trace(scratchnet.prepare("mnist-conv", dtype="float64"))
    levels = _levels(traced.layers)
    for level, above in pairwise(levels):
        errors, weights = above.handed_down(level.handed_on)
        assert errors @ weights == approx(level.layers[2].signal[level.tile])


def test_a_trace_with_few_terms_can_be_worked_by_hand(cli):
    lines = cli("trace", "mnist-conv", "--hidden", "2", "--kernel", "2").out.splitlines()
    *_, terms, result = next(line for line in lines if line.startswith("  z1[")).split(" = ")
    assert re.fullmatch(r"[-+×().\de ]+", terms)
    assert eval(terms.replace("×", "*")) == approx(float(result), rel=0.01)


def test_gradcheck_fails_a_slightly_wrong_pool(monkeypatch):
    forward, backward = convolution.MAX_POOL2D
    monkeypatch.setattr(convolution, "MAX_POOL2D", Op(forward, lambda *a: backward(*a) * 1.0001))
    assert not scratchnet.gradcheck(scratchnet.prepare("mnist-conv", hidden=(2,))).passed
