"""Every op and loss. One that has no twin here fails by its missing key."""

from typing import Any

import pytest

from scratchnet.losses import LOSSES
from scratchnet.ops import ACTIVATIONS, LINEAR, Op
from scratchnet_conformance import check_op

from .wiring import stage


def identity(x: Any) -> Any:
    return x.clone()


def step(x: Any) -> Any:
    return x.sign().relu()


TWINS: dict[str, dict[str, Any]] = {
    "linear": {"like": "linear"},
    "linear-without-bias": {"like": "linear", "shapes": "(n,i),(o,i)"},
    "identity": {"like": identity, "shapes": "(n,f)"},
    "step": {"like": step, "shapes": "(n,f)"},
    "sigmoid": {"like": "sigmoid"},
    "tanh": {"like": "tanh"},
    "relu": {"like": "relu"},
    "softmax": {"like": "softmax"},
    "log-softmax": {"like": "log_softmax"},
    "mse": {"like": "mse_loss"},
    "bce": {"like": "binary_cross_entropy"},
    "bce-logits": {"like": "binary_cross_entropy_with_logits"},
    "cross-entropy": {"like": "cross_entropy"},
}
OURS: dict[str, Op] = {"linear": LINEAR, "linear-without-bias": LINEAR, **ACTIVATIONS, **LOSSES}


@stage(name="ops")
@pytest.mark.parametrize("name", OURS)
def test_op(name: str, dtype: str) -> None:
    report = check_op(*OURS[name], **TWINS[name], dtype=dtype)
    if report.other_subgradient:
        pytest.fail(f"{name}: at a kink scratchnet's own ops must take torch's choice")
