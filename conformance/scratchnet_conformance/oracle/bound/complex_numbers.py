"""Complex intermediates. Both parts of a number carry the same error: that of its modulus."""

import math
from typing import Any

import torch
from torch import Tensor

from ...core.precision import ULPS
from .stability import backward_stable
from .tracker import Bound, NoRule, is_inexact, name_of, rule

# With no negative weights, so that they give an upper bound when run on moduli.
LINEAR = {
    *("add", "sum", "mean", "cumsum", "clone", "cat", "stack", "index", "index_select", "flip"),
    *("roll", "repeat", "constant_pad_nd", "slice_backward", "select_backward", "gather"),
}
BILINEAR = {"mul", "mm", "bmm", "mv", "dot"}
# The moduli go through these as through the operator named.
LIKE = {"sub": "add", "complex": "add", **dict.fromkeys(("neg", "conj_physical"), "clone")}
BLANK = ("zeros_like", "ones_like", "new_zeros", "empty_like", "new_empty", "new_empty_strided")


def _error(bound: Bound, x: Tensor) -> Tensor:
    error: Tensor = bound.error(x)
    return error.norm(dim=-1) if x.is_complex() else error


def _track(bound: Bound, result: Tensor, error: Any) -> Tensor:
    error = error + result.abs() * (2 * bound.rounding) + bound.underflow
    bound.error(result).copy_(error.unsqueeze(-1) if result.is_complex() else error)
    return result


def _mapped(change: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_mapped(change, item) for item in value]
    return change(value) if is_inexact(value) else abs(value) if type(value) is complex else value


def _moved(bound: Bound, op: Any, result: Tensor, args: Any, kwargs: Any) -> Any:
    """The effect of moving each input by its error, along each of its parts."""
    total = 0.0
    for index, x in ((i, x) for i, x in enumerate(args) if is_inexact(x)):
        for direction in (1, 1j) if x.is_complex() else (1,):
            step = direction * _error(bound, x)
            ends = (
                op(*args[:index], end, *args[index + 1 :], **kwargs) for end in (x + step, x - step)
            )
            total += torch.maximum(*((end - result).abs() for end in ends))  # type: ignore[assignment]
    return total


@rule("view_as_complex")
def paired(bound: Bound, op: Any, x: Tensor) -> Any:
    if 0 not in (error := bound.error(x)).stride():
        error.copy_(error.amax(-1, keepdim=True))
    return op(x)


@rule("complex")
def any_operator(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    name = name_of(op)
    if name in BLANK:
        return op(*args, **kwargs).zero_()
    if name in ("copy_", "fill_", "zero_", "_to_copy"):
        source = args[name in ("copy_", "fill_")]
        error = _error(bound, source) if is_inexact(source) and name != "zero_" else 0.0
        return _track(bound, op(*args, **kwargs), error)
    if op._schema.is_mutable:
        if not hasattr(Tensor, name[:-1]):
            raise NoRule(f"{name} of complex numbers")
        value = bound.through(getattr(Tensor, name[:-1]), *args, **kwargs)
        return any_operator(bound, torch.ops.aten.copy_.default, args[0], value)
    pointwise = name == "polar" or torch.Tag.pointwise in op.tags
    if not (pointwise or name.startswith("_fft_") or name in {*BILINEAR, *LINEAR, *LIKE}):
        return backward_stable(bound, op, *args, **kwargs)
    if not is_inexact(result := op(*args, **kwargs)):
        return result
    terms = max((x.numel() for x in args if is_inexact(x)), default=1) // max(result.numel(), 1)
    terms = args[0].shape[-1] if name in BILINEAR - {"mul"} else terms
    terms = args[0].shape[args[1]] if name == "cumsum" else terms

    def spread(x: Tensor) -> Tensor:
        return _error(bound, x) + x.abs() * (2 * (terms + ULPS) * bound.eps)

    if name.startswith("_fft_"):
        # Each output is a sum over all inputs, scaled by 1, 1 / √n or 1 / n.
        x, dims, scaling = args[:3]
        count = math.prod(max(x.shape[dim], result.shape[dim]) for dim in dims)
        each = _error(bound, x) + x.abs() * (2 * ULPS * (math.log2(count) + 1) * bound.eps)
        error = (
            each.sum(dims, keepdim=True) * (2 if name == "_fft_c2r" else 1) / count ** (scaling / 2)
        )
    elif name in BILINEAR:
        a, b = (_mapped(Tensor.abs, x) if isinstance(x, Tensor) else abs(x) for x in args)
        error = (
            op(spread(args[0]), b + _error(bound, args[1]) if is_inexact(args[1]) else b)
            if is_inexact(args[0])
            else 0.0
        )
        error = error + (op(a, spread(args[1])) if is_inexact(args[1]) else 0.0)
    elif name in LINEAR or name in LIKE:
        like = getattr(torch.ops.aten, LIKE[name]) if name in LIKE else op
        if name in ("add", "sub") and not isinstance(args[1], Tensor):
            args = args[0], 0.0
        alpha = {"alpha": abs(kwargs["alpha"])} if "alpha" in kwargs else {}
        error = like(*_mapped(spread, args), **alpha)
    else:
        error = _moved(bound, op, result, args, kwargs)
    return _track(bound, result, error)
