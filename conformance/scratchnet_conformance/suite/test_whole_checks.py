"""One whole check each: the explicit examples, the long runs, and a cause for any failure.

These are what a baseline records.
"""

from typing import Any

import pytest

from scratchnet import prepare
from scratchnet.data.examples import Data
from scratchnet.milestones import MILESTONES
from scratchnet.optimizers import OPTIMIZERS
from scratchnet_conformance import check_op, check_optimizer, check_training

from .wiring import OURS, TWINS, as_loop, as_maker, data_of, milestone, op, stage

WAYS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "perceptron": {"rule": "perceptron"},
    "bce": {"loss": "bce"},
    "adam": {"optimizer": "adam"},
}
RUNS = [(name, "recipe") for name in MILESTONES] + [("and", "bce"), ("xor", "adam")]
RUNS += [(gate, "perceptron") for gate in ("and", "or", "nand", "nor", "xor-neuron")]


@stage(name="ops")
@pytest.mark.parametrize("name", [*map(op, OURS)])
def test_op(name: str, dtype: str) -> None:
    if check_op(*OURS[name], **TWINS[name], dtype=dtype, profile="quick").other_subgradient:
        pytest.fail(f"{name}: at a kink scratchnet's own ops must take torch's choice")


@stage(name="optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name: str, dtype: str) -> None:
    check_optimizer(as_maker(OPTIMIZERS[name]), like=OPTIMIZERS[name].__name__, dtype=dtype)


@stage(name="optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_defaults(name: str) -> None:
    kind = OPTIMIZERS[name]
    hyper: dict[str, Any] = {"momentum": 0.9} if name == "sgd" else {}

    def make(params: Any, lr: float) -> Any:
        return kind(params, lr, **hyper).step

    check_optimizer(make, like=kind.__name__, profile="quick", **hyper)


@stage(name="trajectory")
@pytest.mark.parametrize(("name", "way"), [milestone(*run) for run in RUNS])
def test_trajectory(name: str, way: str, dtype: str, images: Data) -> None:
    options = data_of(name, images) | WAYS[way]
    train = as_loop(prepare(name, dtype=dtype, **options))
    check_training(train, like=name, options=options, dtype=dtype)
