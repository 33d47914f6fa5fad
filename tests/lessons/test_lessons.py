"""Every expected figure of the milestones, and what a run says about itself."""

import itertools
import statistics
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import scratchnet
from scratchnet import Recipe, diagnose, separability, sweep, train
from scratchnet.layers import Linear, ReLU, Sigmoid, Tanh
from scratchnet.losses import LOSSES
from scratchnet.milestones import MILESTONES
from scratchnet.tools.health import solved
from scratchnet_conformance import check_op
from tests.conftest import each

# The recipes were chosen on seeds 100 to 112.
UNSEEN_SEEDS = (0, 1, 2)


def test_one_weight():
    run = train("one-weight")
    assert (2 * run.path[0], run.path[1], run.losses[0]) == approx((0.2, 0.116, 0.64))
    assert (2 * run.path[49], run.losses[49]) == approx((0.8918, 0.0117), abs=5e-5)
    assert run.path[50] == approx(0.448, abs=5e-4)


@pytest.mark.parametrize(("lr", "end"), [(0.1, 2.824), (0.9, 3.176), (1.1, 80.035)])
def test_valley(lr, end):
    run = train("valley", lr=lr)
    assert run.losses[0] == 26
    assert run.path[-1] == approx(end, abs=5e-4)


@pytest.mark.parametrize(
    ("third", "line"), [(0.1, "z 1.65, p 0.839, loss 0.176"), (0.9, "z -0.75, p 0.321, loss 1.137")]
)
def test_neuron(cli, third, line):
    assert line in cli("train", "neuron", "--inputs", f"0.9,0.8,{third}").out


def test_neuron_set_by_hand(cli):
    shown = cli("train", "neuron", "--inputs", "1,2", "--weights", "3,-2", "--bias", "1").out
    assert "before: z 0, p 0.500, loss 0.693" in shown


@pytest.mark.parametrize("way", [{"rule": "perceptron"}, {"loss": "mse"}, {"loss": "bce"}], ids=str)
@pytest.mark.parametrize("gate", ["and", "or", "nand", "nor"])
def test_each_gate_each_way_from_20_seeds(gate, way):
    assert [outcome.solved for outcome in sweep(gate, seeds=20, **way)] == [True] * 20


def test_and_at_each_rate():
    outcomes = sweep("and", rates=(0.5, 0.01, 30, 100), seeds=20)
    usual, low, high, huge = ([o.loss for o in outcomes[i : i + 20]] for i in range(0, 80, 20))
    assert statistics.median(o.losses[0] for o in outcomes) == approx(0.25, abs=0.03)
    assert statistics.median(usual) == approx(0.0125, abs=0.001)
    assert min(low) > 0.15
    assert max(high) < 0.001
    assert sum(loss == approx(0.25, abs=0.001) for loss in huge) > 10


def test_xor_is_solved_or_rests_in_its_local_minimum():
    outcomes = sweep("xor", seeds=20)
    stuck = [outcome for outcome in outcomes if outcome.loss >= 5e-5]
    assert 1 <= len(stuck) <= 2
    for outcome in stuck:
        assert outcome.loss == approx(0.125, abs=0.001)
        assert "local minimum" in diagnose(train("xor", seed=outcome.seed)).what


def test_seeds_side_by_side_train_as_they_do_alone():
    together = sweep("xor", seeds=3, epochs=50, optimizer="adam")
    alone = [train("xor", seed=seed, epochs=50, optimizer="adam").losses[-1] for seed in range(3)]
    assert [outcome.loss for outcome in together] == approx(alone, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "losses", "accuracies"),
    [("ball", (0.7535, 0.0097), (1, 1)), ("ball-hard", (0.7270, 0.2393), (0.9075, 0.79))],
)
def test_ball(name, losses, accuracies):
    run = train(name)
    assert run.network.flat.size == 529
    assert (run.losses[0], run.losses[-1]) == approx(losses, abs=5e-5)
    assert run.snapshots[-1][2:] == accuracies
    assert diagnose(run) is None


@pytest.mark.parametrize("seed", each(UNSEEN_SEEDS, 3))
@pytest.mark.parametrize(
    ("name", "parameters", "least"), [("mnist-small", 13_002, 0.95), ("mnist", 101_770, 0.981)]
)
def test_full_mnist(mnist, name, parameters, least, seed):
    run = train(name, data=mnist, seed=seed)
    assert run.network.flat.size == parameters
    assert run.snapshots[-1].test_accuracy >= least


@pytest.mark.thorough
@pytest.mark.parametrize("seed", UNSEEN_SEEDS)
def test_filters_reach_99_percent(mnist, seed):
    assert train("mnist-conv", data=mnist, seed=seed).snapshots[-1].test_accuracy >= 0.99


@pytest.mark.parametrize("name", MILESTONES)
def test_a_milestone_trains_as_its_file_says(name):
    """The options are read off the lesson and put back, and nothing may be lost on the way."""
    run, own = scratchnet.prepare(name), MILESTONES[name]()
    own.network.load(run.network.parameters)
    batches = [run.batch(slice(3))] * 3
    assert [*own.train(batches, 3)] == [*run.lesson.train(batches, 3)]
    assert [own.network.flat.tolist(), own.epochs] == [run.network.flat.tolist(), run.recipe.epochs]


def test_layers_that_no_option_spells_are_kept(monkeypatch):
    mixed = scratchnet.Network(Linear(2, 3), Tanh(), Linear(3, 3), ReLU(), Linear(3, 1), Sigmoid())
    lesson = replace(MILESTONES["xor"](), network=mixed)
    monkeypatch.setitem(MILESTONES, "xor", lambda: lesson)
    layers = scratchnet.prepare("xor", lr=1).network.layers
    assert [layer.name for layer in layers[1::2]] == ["tanh", "relu", "sigmoid"]


@pytest.mark.thorough
def test_a_wider_mnist_network_does_not_overfit(mnist):
    assert sweep("mnist", widths=(256,), data=mnist)[0].test_accuracy >= 0.981


@pytest.mark.parametrize("table", ["".join(bits) for bits in itertools.product("01", repeat=4)])
def test_separability_of_every_table(table):
    found = separability(table)
    assert found.separable == (table not in ("0110", "1001"))
    assert solved(train("and", table=table, rule="perceptron")) == found.separable
    if found.separable:
        w1, w2, b = found.line
        assert "".join(str(int(w1 * i + w2 * j + b > 0)) for i in (0, 1) for j in (0, 1)) == table


@pytest.mark.parametrize("words", [("xor-neuron",), ("and", "--table", "1001")])
def test_one_neuron_ends_early_with_the_reason(cli, words):
    shown, facts = cli("train", *words).out, cli("train", *words, "--json").json
    assert "not linearly separable" in shown and "hidden layer" in shown
    assert "w1 + w2 + 2b > 0" in shown and "w1 + w2 + 2b <= 0" in shown
    assert shown.count(" -> ") == 4
    assert facts["separable"] is False and facts["steps"] < 200
    assert facts["loss"] == approx(0.25, abs=0.001)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "advice"),
    [
        ("valley", {"lr": 1.1}, "diverged", "lower rate"),
        ("valley", {"lr": 1e200}, "diverged", "lower rate"),
        ("valley", {"lr": 1.0}, "stalled", "lower rate"),
        ("and", {"lr": 100}, "saturated", "lower rate"),
        ("and", {"lr": 0.01}, "stalled", "higher rate"),
        ("neuron", {"weights": (30, 30, 30), "target": 0}, "saturated", "lower rate"),
        ("xor", {"activation": "step"}, "saturated", "slope"),
        ("ball", {"lr": 500}, "saturated", "lower rate"),
        ("mnist", {"lr": 1e6, "epochs": 1}, "diverged", "lower rate"),
    ],
)
def test_trouble_is_named(name, changes, kind, advice):
    run = train(name, **changes)
    trouble = diagnose(run)
    assert (trouble.kind, advice in trouble.advice) == (kind, True)
    assert 1 <= trouble.step <= len(run.losses)


@pytest.mark.parametrize("name", ["one-weight", "valley", "neuron", "or", "xor", "mnist"])
def test_a_sound_run_has_no_trouble(name):
    assert diagnose(train(name)) is None


def test_own_arrays_and_layer_sizes():
    x = np.random.default_rng(0).normal(size=(300, 2))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    data = scratchnet.from_arrays(x[:200], y[:200], x[200:], y[200:])
    recipe = Recipe((16, 8), "tanh", "cross-entropy", optimizer="adam", lr=0.02, batch_size=48)
    run = scratchnet.prepare_own(data, recipe).fit()
    assert run.network.sizes == (2, 16, 8, 2)
    assert run.snapshots[-1].test_accuracy > 0.9


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (([[1, 2]], [0, 1]), "1 training inputs"),
        (([[np.nan]], [0]), "NaN"),
        (([[1], [2, 3]], [0, 1]), "rectangular"),
        (([[1]], [0.5]), "whole numbers"),
        (([[1]], [0], [[1, 2]], [0]), "do not go with"),
    ],
)
def test_bad_arrays(arrays, cause):
    with pytest.raises(scratchnet.InputError, match=cause):
        scratchnet.from_arrays(*arrays)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: train("xor", hidden=4), "tuple of widths"),
        (lambda: train("neuron", bias=0.7), "first_bias"),
        (lambda: train("xor", lr="0.1"), "lr takes a number"),
        (lambda: train("and", table=110), "four digits"),
        (lambda: scratchnet.trace("xor"), "takes a run"),
        (lambda: scratchnet.Network((2, 1)), "takes layers"),
        (lambda: scratchnet.prepare("xor").network.forward(np.ones(2)), "expected a batch"),
        (lambda: scratchnet.prepare("xor").network.forward(np.ones((1, 3))), "layer 0, linear"),
        (lambda: scratchnet.prepare("mnist-conv").network.forward(np.ones((1, 784))), "conv2d"),
    ],
)
def test_hurried_calls(call, cause):
    with pytest.raises(scratchnet.InputError, match=cause):
        call()


def test_binary_cross_entropy_has_torchs_floor_to_the_last_digit():
    example = {"p": [[1e-12]], "target": [[0.75]], "upstream": 1.0}
    assert check_op(*LOSSES["bce"], like="binary_cross_entropy", example=example).passed
