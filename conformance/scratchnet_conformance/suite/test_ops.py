"""Every op and loss. One that has no twin here fails by its missing key."""

from typing import Any

import numpy as np
import pytest

from scratchnet.losses import LOSSES
from scratchnet.ops import ACTIVATIONS, LINEAR, Op
from scratchnet_conformance import check_op

from .wiring import needs_torch, stage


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


@stage(name="ops")
@needs_torch
@pytest.mark.parametrize("name", ["linear", "softmax", "log-softmax", "mse", "bce", "bce-logits"])
def test_op_on_stacked_copies(name: str) -> None:
    """A sweep trains its seeds side by side, along a leading axis."""
    import torch

    forward, backward = OURS[name]
    twin = getattr(torch.nn.functional, TWINS[name]["like"])
    options = {"dim": -1} if "softmax" in name else {}
    shapes = {"linear": "(k,n,i),(k,o,i),(k,o)"}.get(name, "(k,n,f)")
    if name in LOSSES:
        shapes = f"{'probability' * (name == 'bce')}(k,n,f),probability(k,n,f)"

    def copy_by_copy(*stacks: Any) -> Any:
        if name in LOSSES:
            stacks = stacks[0], stacks[1].detach()
        return torch.stack([twin(*inputs, **options) for inputs in zip(*stacks)])

    def loss_backward(upstream: Any, cache: Any) -> Any:
        gradient = backward(1.0, cache) * upstream[:, None, None]
        return gradient, np.zeros_like(gradient)

    pair = forward, loss_backward if name in LOSSES else backward
    check_op(*pair, like=copy_by_copy, shapes=shapes, sizes={"k": (1, 2, 3)}, profile="quick")
