"""Every op and loss, on examples that Hypothesis draws."""

from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scratchnet.losses import LOSSES
from scratchnet_conformance import check_op, strategies

from .wiring import OURS, TWINS, needs_torch, stage

pytestmark = [stage(name="ops"), needs_torch]


@pytest.mark.parametrize("name", OURS)
@strategies.per_profile(quick=20, ci=80, deep=1500)
@given(data=st.data())
def test_op(name: str, dtype: str, data: st.DataObject) -> None:
    forward, backward = OURS[name]
    example = data.draw(strategies.op_examples(forward, **TWINS[name], dtype=dtype))
    check_op(forward, backward, **TWINS[name], dtype=dtype, example=example)


@pytest.mark.parametrize("name", ["linear", "softmax", "log-softmax", "mse", "bce", "bce-logits"])
@strategies.per_profile(quick=20, ci=50, deep=500)
@given(data=st.data())
def test_op_on_stacked_copies(name: str, data: st.DataObject) -> None:
    """A sweep trains its seeds side by side, along a leading axis."""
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

    like: dict[str, Any] = {"like": copy_by_copy, "shapes": shapes, "sizes": {"k": (1, 2, 3)}}
    example = data.draw(strategies.op_examples(forward, **like))
    check_op(forward, loss_backward if name in LOSSES else backward, **like, example=example)
