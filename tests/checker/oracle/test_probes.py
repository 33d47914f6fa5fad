"""Where the worst case is loose, probes decide: for correct code, and against slight faults."""

import numpy as np
import pytest
import torch
from torch import nn

from scratchnet_conformance import check_op, check_training
from scratchnet_conformance.oracle.probes.spread import spreads_allowed
from tests.conftest import failure
from tests.deep_models import recipe, torchs_loop


@pytest.mark.parametrize(("dtype", "visible"), [("float64", 1e-11), ("float32", 1e-3)])
@pytest.mark.parametrize("name", ["llama", "cnn", "resnet", "mlp"])
def test_torchs_own_kernels_are_decided(name, dtype, visible):
    given = recipe(name, steps=2)
    report = check_training(torchs_loop(given), **given, dtype=dtype)
    assert report.bound == "probes" and "of the probes' bound used" in report.headline
    assert (
        max(
            t.resolution
            for t in report.tensors
            if t.name.endswith("weight") and t.stage == "backward"
        )
        < visible
    )


def test_the_threshold_follows_from_the_rate():
    """Against a simulation, at a rate that one can reach: 1e-6 over 1e-3 elements is 1 in 1,000."""
    rng = np.random.default_rng(0)
    ratios = rng.standard_normal(10**6) / np.sqrt(rng.chisquare(8, 10**6) / 8)
    assert 1e-4 < np.mean(np.abs(ratios) > spreads_allowed(8, 1e-3)) < 1e-3 / 2


def test_a_shallow_net_needs_no_probes():
    given = recipe("mlp", steps=2) | {"like": nn.Linear(16, 10)}
    assert check_training(torchs_loop(given), **given).bound == "worst case"


def test_without_gradients_the_updates_are_decided():
    given = recipe("mlp", steps=3)
    assert check_training(torchs_loop(given, gradients=False), **given).resolution < 1e-9
    faulty = torchs_loop(given, ("9", "backward", 1e-8), gradients=False)
    assert failure(check_training, faulty, **given).verdict == "fault"


def test_a_fault_in_a_late_step_is_probed_too():
    given = recipe("mlp", steps=8)

    def train(params, batches):
        for step, (loss, state, grads, _) in enumerate(torchs_loop(given)(params, batches), 1):
            yield loss, state, grads | {"0.bias": grads["0.bias"] * (1 + 1e-10 * (step == 7))}

    assert failure(check_training, train, **given).step == 7


def deep_relu_net(turned, size=1.0, at_zero=np.greater):
    """Twelve layers. One unit of the sixth is within rounding of its kink."""
    rng = np.random.default_rng(0)
    weights = [(rng.standard_normal((24, 24)) * 0.3).astype("float32") for _ in range(12)]
    biases, x = np.zeros((12, 24), "float32"), rng.standard_normal((4, 24)).astype("float32")
    h = x.astype(float)
    for weight in weights[:5]:
        h = np.maximum(h @ weight, 0)
    biases[5, 3] = -(h @ weights[5])[0, 3]
    torchs_side = (h @ weights[5])[0, 3] + biases[5, 3] > 0
    if at_zero is not np.greater:
        x[1:3] = 0  # then every unit of these rows is exactly at its kink

    def like(x, biases):
        for weight, bias in zip(weights, biases):
            x = torch.relu(x @ torch.from_numpy(weight).to(x) + bias)
        return x

    def forward(x, biases):
        masks = []
        for weight, bias in zip(weights, biases):
            masks.append(at_zero(z := x @ weight + bias, 0))
            x = np.maximum(z, 0)
        masks[5][0, 3] = torchs_side != turned
        return x, masks

    def backward(g, masks):
        grads = []
        for weight, mask in zip(weights[::-1], masks[::-1]):
            grads.insert(0, (g := g * mask).sum(0))
            g = g @ weight.T
        return g * np.float32(size), np.stack(grads)

    example = {"x": x, "biases": biases}
    return (forward, backward, like), {
        "shapes": "(n,24),(12,24)",
        "example": example,
        "dtype": "float32",
    }


@pytest.mark.parametrize("turned", [False, True])
def test_a_unit_that_rounds_to_its_other_side_passes_and_hides_no_fault(turned):
    args, keywords = deep_relu_net(turned)
    report = check_op(*args, **keywords)
    assert report.other_subgradient == turned and report.resolution < 1e-3
    args, keywords = deep_relu_net(turned, size=1.003)
    assert failure(check_op, *args, **keywords).verdict == "fault"


def test_the_other_side_of_every_exact_kink():
    args, keywords = deep_relu_net(False, at_zero=np.greater_equal)
    assert check_op(*args, **keywords).other_subgradient


def test_errors_that_line_up():
    """NumPy adds along the first axis term by term, and equal terms all round the same way."""

    def like(x, scale):
        for _ in range(8):
            x = torch.nn.functional.layer_norm(x + x.mean(0), (8,)) * scale
        return x

    def forward(x, scale):
        for _ in range(8):
            x = x + x.mean(0)
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale
        return x, None

    x = np.tile(np.random.default_rng(0).standard_normal(8), (20_000, 1))
    example = {"x": x, "scale": np.ones(8), "upstream": np.zeros_like(x)}
    pair = forward, lambda g, _: (g, g[0])
    assert check_op(*pair, like, shapes="(n,8),(8)", example=example, dtype="float32").passed


def test_an_undecided_report_is_short_and_says_what_to_change():
    given = recipe("gpt", steps=2) | {"optimizer": lambda ps: torch.optim.SGD(ps, lr=1e-9)}
    report = failure(check_training, torchs_loop(given), **given, dtype="float32")
    assert report.verdict == "undecided" and len(str(report).splitlines()) <= 6
    assert "The largest error there is" in str(report) and "raise the rate" in str(report)


def test_running_statistics_are_decided_without_gradients():
    given = recipe("resnet", steps=2)
    assert check_training(torchs_loop(given, gradients=False), **given).passed


def test_copies_of_one_unit_turn_together():
    """Their effects are parallel, and of sizes that least squares would get wrong."""
    (forward, backward, like), keywords = deep_relu_net(True)
    keywords["example"]["x"][1:] = keywords["example"]["x"][0]
    keywords["example"]["upstream"] = np.outer([1, 0.1, 0.2, -0.3], np.ones(24))

    def all_four(x, biases):
        output, masks = forward(x, biases)
        masks[5][:, 3] = masks[5][0, 3]
        return output, masks

    report = check_op(all_four, backward, like, **keywords)
    assert report.other_subgradient and report.resolution < 1e-3
