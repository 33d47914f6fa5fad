"""Every milestone: its network's outputs and gradients, then its training in lockstep."""

from typing import Any

import pytest

from scratchnet.data.examples import Data
from scratchnet.milestones import MILESTONES
from scratchnet.training import Run, prepare
from scratchnet_conformance import check_op, check_training, settings

from .wiring import as_loop, as_op, needs_torch, stage

GATES = ("and", "or", "nand", "nor", "xor-neuron")
WAYS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "perceptron": {"rule": "perceptron"},
    "bce": {"loss": "bce"},
    "adam": {"optimizer": "adam"},
}
OTHER_WAYS = [*((gate, "perceptron") for gate in GATES), ("and", "bce"), ("xor", "adam")]


def _case(name: str, *rest: str) -> Any:
    return pytest.param(name, *rest, marks=pytest.mark.scratchnet_milestone(name=name))


def _options(name: str, images: Data) -> dict[str, Any]:
    return {"data": images} if MILESTONES[name].source == "images" else {}


@stage(name="gradients")
@needs_torch
@pytest.mark.parametrize("name", [_case(name) for name in MILESTONES])
def test_outputs_and_gradients(name: str, dtype: str, images: Data) -> None:
    from scratchnet_reference import TWINS

    run: Run = prepare(name, dtype=dtype, **_options(name, images))
    model = TWINS[name]().model
    # The twin's own first weights are unseeded; start from the milestone's.
    for parameter, start in zip(model.parameters(), run.network.parameters.values()):
        parameter.data = parameter.new_tensor(start)
    profile = None if settings.PROFILES[settings.current.profile].deep else "quick"
    check_op(*as_op(run.network), like=model, dtype=dtype, profile=profile)


@stage(name="trajectory")
@pytest.mark.parametrize(
    ("name", "way"),
    [*(_case(name, "recipe") for name in MILESTONES), *(_case(*pair) for pair in OTHER_WAYS)],
)
def test_trajectory(name: str, way: str, dtype: str, images: Data) -> None:
    options = _options(name, images) | WAYS[way]
    loop = as_loop(prepare(name, dtype=dtype, **options))
    check_training(loop, like=name, options=options, dtype=dtype)
