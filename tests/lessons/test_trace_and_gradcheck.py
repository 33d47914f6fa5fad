import math

import numpy as np
import pytest
from pytest import approx

from scratchnet import gradcheck, ops, prepare, trace
from scratchnet.milestones import MILESTONES


def test_one_weight_by_hand():
    (layer,) = (traced := trace(prepare("one-weight"))).layers
    assert (layer.y[0], traced.loss, layer.signal[0]) == approx((0.2, 0.64, -0.8))
    assert (layer.gradients[0].item(), layer.after[0].item()) == approx((-1.6, 0.116))


def test_neuron_by_hand():
    linear, sigmoid = trace(prepare("neuron")).layers
    p = 1 / (1 + math.exp(-1.65))
    assert (sigmoid.signal[0], sigmoid.slope[0]) == approx((-1 / p, p * (1 - p)))
    assert linear.gradients[0][0] == approx([(p - 1) * x for x in (0.9, 0.8, 0.1)])
    assert linear.after[1][0] == approx(-1 - 0.5 * (p - 1))


def test_hidden_layer_by_hand():
    run = prepare("xor")
    first = {"0.weight": [[1, -1], [2, -2]], "0.bias": [0, 0]}
    run.network.load(first | {"2.weight": [[3, -1]], "2.bias": [-1]})
    # At (1, 1) every sum is 0, so every sigmoid is 1/2 with slope 1/4; the target is 0.
    inner, hidden, outer, _ = trace(run, example=3).layers
    assert outer.gradients[0].tolist() == [[0.125, 0.125]]
    assert hidden.signal.tolist() == [0.75, -0.25]
    assert inner.gradients[0].tolist() == [[0.1875, 0.1875], [-0.0625, -0.0625]]
    assert run.network.parameters["2.bias"] == [-1]


def test_a_batch_gradient_is_the_sum_of_its_examples_shares():
    run = prepare("xor")
    shares = [trace(run, example).layers[0].gradients[0] / 4 for example in range(4)]
    run.lesson.backward(*next(run.batches()))
    assert run.network.gradients["0.weight"] == approx(sum(shares), rel=1e-12)


def test_the_trace_is_the_step_that_training_takes():
    assert (
        trace(prepare("neuron")).layers[0].after[0] == prepare("neuron").fit().network.flat[:3]
    ).all()


def test_equations_carry_the_numbers(cli):
    assert "W1[0,0] = 0.1 - 0.01 × (-1.6) = 0.116" in cli("trace", "one-weight").out
    assert "share of the error" in cli("trace", "xor").out


@pytest.mark.parametrize("name", MILESTONES)
def test_every_milestone_traces_and_passes_gradcheck(cli, name):
    assert "Update" in cli("trace", name).out
    facts = cli("gradcheck", name, "--json").json
    assert facts["passed"]
    assert ("random directions" in facts["method"]) == name.startswith("mnist")


def test_every_parameter_is_checked():
    assert len(gradcheck(prepare("ball")).slopes) == 529


def test_gradcheck_fails_a_slightly_wrong_derivative(cli, monkeypatch):
    faulty = ops.Op(ops.sigmoid, lambda g, cache: ops.sigmoid_backward(g, cache) * 1.0001)
    monkeypatch.setitem(ops.ACTIVATIONS, "sigmoid", faulty)
    assert [cli("gradcheck", name).status for name in ("xor", "mnist-small")] == [1, 1]


def test_a_kink_is_undecided_and_not_wrong():
    # Biases start at 0, so for the input (0, 0) every ReLU sits on its kink.
    check = gradcheck(prepare("xor", activation="relu"))
    kinks = [slope.name for slope in check.slopes if slope.status == "kink"]
    assert check.passed and kinks == ["0.bias[0]", "0.bias[1]"]


def test_near_zero_gradients_pass():
    check = gradcheck(prepare("and", weights=(40.0, 40.0), first_bias=-60.0))
    assert check.passed and np.abs([slope.backprop for slope in check.slopes]).max() < 1e-12
