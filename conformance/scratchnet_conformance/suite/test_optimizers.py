"""Every optimiser, with each hyperparameter that it has drawn and the rate changing."""

import inspect
from typing import Any

import pytest

from scratchnet.ops import Array
from scratchnet.optimizers import OPTIMIZERS
from scratchnet_conformance import check_optimizer

from .wiring import stage


def _maker(kind: Any) -> Any:
    def make(params: list[Array], **hyper: Any) -> Any:
        optimizer = kind(params, **hyper)

        def step(grads: list[Array], lr: float) -> None:
            optimizer.lr = lr
            optimizer.step(grads)

        return step

    return make


@stage(name="optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name: str, dtype: str) -> None:
    kind = OPTIMIZERS[name]
    make = _maker(kind)
    make.__signature__ = inspect.signature(kind)
    check_optimizer(make, like=kind.__name__, dtype=dtype)


@stage(name="optimizers")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_defaults(name: str) -> None:
    kind = OPTIMIZERS[name]
    hyper: dict[str, Any] = {"momentum": 0.9} if name == "sgd" else {}

    def make(params: list[Array], lr: float) -> Any:
        return kind(params, lr, **hyper).step

    check_optimizer(make, like=kind.__name__, profile="quick", **hyper)
