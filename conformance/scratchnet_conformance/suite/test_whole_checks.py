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

from .wiring import (
    OURS,
    TWINS,
    as_loop,
    as_maker,
    convolutional,
    data_of,
    milestone,
    needs_torch,
    stage,
)

WAYS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "perceptron": {"rule": "perceptron"},
    "bce": {"loss": "bce"},
    "adam": {"optimizer": "adam"},
}
RUNS = [(name, "recipe") for name in MILESTONES] + [("and", "bce"), ("xor", "adam")]
RUNS += [(gate, "perceptron") for gate in ("and", "or", "nand", "nor", "xor-neuron")]
# With four long axes each, these ops would take half of a baseline. It gets them on short ones.
SMALL_IMAGES: dict[str, Any] = {
    "conv2d": dict.fromkeys("nio", (1, 2)) | dict.fromkeys("hwpq", (1, 2, 3)),
    "max_pool2d": dict.fromkeys("nc", (1, 2)) | dict.fromkeys("hw", (1, 2, 3, 4)),
    "flatten": dict.fromkeys("nchw", (2, 3)),
}


@stage(name="ops")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_torch] * (name in SMALL_IMAGES)) for name in OURS]
)
def test_op(name: str, dtype: str) -> None:
    if check_op(*OURS[name], **TWINS[name], dtype=dtype, profile="quick").other_subgradient:
        pytest.fail(f"{name}: at a kink scratchnet's own ops must take torch's choice")


@stage(name="ops")
@convolutional
@pytest.mark.parametrize("name", SMALL_IMAGES)
def test_op_on_small_images(name: str, dtype: str) -> None:
    check_op(*OURS[name], **TWINS[name], sizes=SMALL_IMAGES[name], dtype=dtype, profile="quick")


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
