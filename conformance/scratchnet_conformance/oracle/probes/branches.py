"""The operators at which a computation branches: comparisons, kinks and maxima."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bound.tracker import decomposition_of, is_real, name_of
from .probe import Probe, by_formula, handles


@handles("relu", "relu_")
def relu(probe: Probe, op: Any, x: Tensor) -> Tensor:
    # Its backward is given the output, which does not show how near a unit was to being on.
    before = x.clone()
    result: Tensor = op(x)
    vars(result.untyped_storage())["before_relu"] = before
    return result


@handles("threshold_backward")
def relu_backward(probe: Probe, op: Any, g: Tensor, x: Tensor, threshold: float) -> Tensor:
    before = vars(x.untyped_storage()).get("before_relu", x)
    before = before if before.shape == x.shape else x
    on = probe.decided(before, lambda operand: operand > threshold)
    return op(g, on.to(x.dtype), 0.5)  # type: ignore[no-any-return]


@handles("leaky_relu_backward", "hardtanh_backward", "hardswish_backward", "hardsigmoid_backward")
@handles("elu_backward")
def piecewise(probe: Probe, op: Any, *args: Any) -> Any:
    """Written out, each is a choice by comparisons."""
    return by_formula(decomposition_of(op), probe, op, *args)


@handles("softshrink_backward", "hardshrink_backward")
def shrink_backward(probe: Probe, op: Any, g: Tensor, x: Tensor, width: float) -> Tensor:
    return g * probe.decided(x.abs() - probe.constant(width), lambda operand: operand > 0)


@handles("sign", "sgn", "floor", "ceil", "round", "trunc")
def step(probe: Probe, op: Any, x: Tensor, **kwargs: Any) -> Any:
    return probe.decided(x, partial(op, **kwargs)) if is_real(x) else op(x, **kwargs)


def _found_again(probe: Probe, extreme: Tensor, x: Tensor) -> Tensor:
    """`x == extreme`, as the backward of a maximum asks. All that tie share the gradient."""
    sizes = (1,) * (x.dim() - extreme.dim()) + extreme.shape
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    top, bottom = x.amax(axes, keepdim=True), x.amin(axes, keepdim=True)
    x = x if (top - extreme).abs().sum() <= (bottom - extreme).abs().sum() else -x

    def winners(operand: Tensor) -> Tensor:
        """The last one's place, or -1 for a tie."""
        tied = operand == operand.amax(axes, keepdim=True)
        alone = tied.sum(axes, keepdim=True) == 1
        return torch.where(alone, (places * tied).amax(axes, keepdim=True), -1)

    won = probe.decided(x, winners, top)
    tied = probe.decided(x.new_zeros(x.shape), lambda _: x == x.amax(axes, keepdim=True))
    return torch.where(won < 0, tied, places == won)


@handles("gt", "ge", "lt", "le", "eq", "ne")
def comparison(probe: Probe, op: Any, a: Tensor, b: Any) -> Any:
    if not is_real(a):
        return op(a, b)
    broadcast = is_real(b) and a.numel() != b.numel()
    if name_of(op) == "eq" and broadcast and not torch.is_grad_enabled():
        return _found_again(probe, *sorted((a, b), key=Tensor.numel))
    distance = torch.where(a == b, 0.0, a - probe.constant(b))  # two equal infinities have none
    return probe.decided(distance, lambda operand: op.overloadpacket(operand, 0))


@handles("max", "min", "sort", "topk", "argmax", "argmin")
@handles("max_pool2d_with_indices", "adaptive_max_pool2d")
def ranking(probe: Probe, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Rivals are within rounding of each other, so the values serve whichever index is taken."""
    result = op(x, *args, **kwargs)
    if not is_real(x) or is_real(result):
        return result

    def indices(operand: Tensor) -> Any:
        found = op(operand.nan_to_num(math.inf), *args, **kwargs)
        return found[1] if isinstance(found, tuple) else found

    values = result[0] if isinstance(result, tuple) else torch.arange(result.numel()).to(x)
    taken = probe.decided(x, indices, values)
    return (result[0], taken) if isinstance(result, tuple) else taken
