"""What operators that work element by element, or only move data, add to the error."""

import math
from typing import Any

import torch
from torch import Tensor

from ...core.precision import Precision
from .tracker import Bound, NoRule, is_real, name_of, rule, unbounded_where

# Correct code may reach these through 1 ± something, which costs eps however small the result.
ABSOLUTE = {"sigmoid", "tanh", "log1p", "expm1", "erf", "erfc", "elu", "celu"}
# Libraries sum a series for these and for torch.special's, which costs several careful steps.
SERIES, SERIES_STEPS = {"i0", "lgamma", "digamma", "polygamma", "erfinv"}, 4


def near_zero(precision: Precision, name: str) -> float:
    """In roundings of 1. A tanh is taken whole in float32: a soft cap would magnify any more."""
    return precision.arithmetic_eps / precision.eps if name == "tanh" else name in ABSOLUTE


@rule(
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("zeros", "ones", "full", "scalar_tensor", "arange", "eye", "linspace"),
)
def constant(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def blank(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs).zero_()


@rule("_local_scalar_dense")
def as_number(bound: Bound, op: Any, x: Tensor) -> Any:
    if is_real(x) and not bound.counts_steps:
        raise NoRule("item")  # a Python number would shed its error
    return op(x)


def _rounded(bound: Bound, number: Any = 0.0) -> float:
    """The error of a constant that is written into an array."""
    finite = isinstance(number, (int, float)) and math.isfinite(number)
    return abs(number) * bound.rounding if finite else 0.0


@rule("copy_", "fill_", "zero_")
def overwrite(bound: Bound, op: Any, target: Tensor, *source: Any) -> Tensor:
    carried = bound.error(source[0]) if source else 0.0
    if is_real(target):
        error = bound.error(target)
        error.copy_(carried) if isinstance(carried, Tensor) else error.fill_(
            _rounded(bound, *source)
        )
    op(target, *source)
    if not is_real(target) and isinstance(carried, Tensor) and target._base is None:
        bound.track(target, carried.expand_as(target).clone())
    return target


@rule("_to_copy")
def cast(bound: Bound, op: Any, x: Tensor, **kwargs: Any) -> Tensor:
    result, error = op(x, **kwargs), bound.error(x)
    if isinstance(error, Tensor) and (is_real(result) or not is_real(x)):
        bound.track(result, error.to(result.device, copy=True))
    elif bound.lenient and is_real(x) and x.numel() and result.dtype is torch.int64:
        # A position next to a whole number: the neighbour may get a share as large as its error.
        bound.kinks.append((near := (x - x.round()).abs() <= error).any())
        bound.spilt = max(bound.spilt, float(error.where(near, 0.0).max()))
    return result  # type: ignore[no-any-return]


def replacing_reals(args: Any, replace: Any) -> list[Any]:
    return [
        replacing_reals(arg, replace)
        if isinstance(arg, (list, tuple))
        else (replace(arg) if is_real(arg) else arg)
        for arg in args
    ]


@rule(
    *("clone", "cat", "stack", "index", "_unsafe_index", "index_select", "gather", "embedding"),
    *("flip", "roll", "repeat", "tril", "triu", "im2col", "diag_embed", "masked_select", "take"),
    *("slice_backward", "select_backward", "diagonal_backward", "slice_scatter", "select_scatter"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("upsample_nearest1d", "upsample_nearest2d", "pixel_shuffle", "pixel_unshuffle"),
    "as_strided_scatter",
)
def move(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    """The error goes wherever the data goes."""
    result = op(*args, **kwargs)
    if is_real(result):
        bound.track(result, op(*replacing_reals(args, bound.error), **kwargs))
    return result


@rule("constant_pad_nd")
def pad(bound: Bound, op: Any, x: Tensor, widths: Any, value: float = 0.0) -> Tensor:
    result: Tensor = op(x, widths, value)
    return (
        bound.track(result, op(bound.error(x), widths, _rounded(bound, value)))
        if is_real(x)
        else result
    )


@rule("where")
def choose(bound: Bound, op: Any, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = op(condition, a, b)
    if not is_real(result):
        return result
    yes, no = (bound.error(x) if isinstance(x, Tensor) else _rounded(bound, x) for x in (a, b))
    return bound.track(result, torch.where(condition, yes, no))


@rule("neg", "abs")
def exact(bound: Bound, op: Any, x: Tensor) -> Tensor:
    return bound.track(op(x), bound.error(x).clone()) if is_real(x) else op(x)


@rule("add", "sub", "rsub")
def add(bound: Bound, op: Any, a: Any, b: Any, alpha: float = 1) -> Tensor:
    result: Tensor = op(a, b, alpha=alpha)
    if not is_real(result):
        return result
    if name_of(op) == "rsub":
        a, b = b, a
    carried = bound.error(b)
    if alpha != 1:  # a product of its own, rounded before the sum
        carried = (abs(b) * bound.rounding + carried) * abs(alpha)
    for number in (a, b):
        if isinstance(number, float):  # rounded when it meets an array of lower precision
            carried = carried + abs(number) * bound.eps
    error = result.abs().double().nan_to_num_(posinf=0.0).mul_(bound.rounding)
    return bound.track(result, error.add_(bound.error(a)).add_(carried).add_(bound.underflow))


def _size(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return abs(value)
    return value.abs() if value.is_floating_point() else value.double().abs()


def _scaled(bound: Bound, result: Tensor, x: Any, carried: Any) -> Tensor:
    """By a number, as a temperature scales logits. What is masked with -inf stays exactly that."""
    bound.error(bound.rounded(result, carried)).masked_fill_(x.isneginf(), 0.0)
    return result


@rule("mul")
def multiply(bound: Bound, op: Any, a: Any, b: Any) -> Tensor:
    result: Tensor = op(a, b)
    if not is_real(result):
        return result
    error_a = bound.error(a)
    if not isinstance(b, Tensor):
        return _scaled(bound, result, a, error_a * abs(b))
    error_b = bound.error(b)
    return bound.rounded(result, error_a * (_size(b) + error_b) + _size(a) * error_b)


@rule("div")
def divide(bound: Bound, op: Any, a: Any, b: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("rounding_mode"):
        return pointwise(bound, op, a, b, **kwargs)  # type: ignore[no-any-return]
    result: Tensor = op(a, b, **kwargs)
    if not isinstance(b, Tensor):
        return _scaled(bound, result, a, bound.error(a) / abs(b) if b else math.inf)
    error_b = bound.error(b)
    least = (_size(b) - error_b).clamp_(min=0)
    return bound.rounded(result, (result.abs() * error_b + bound.error(a)) / least)


@rule("sqrt")
def root(bound: Bound, op: Any, x: Tensor) -> Tensor:
    result, error = op(x), bound.error(x)
    # |√a - √b| is at most |a - b| / (√a + √b), and at most √|a - b|.
    low = (x - error).clamp_(min=0).sqrt_()
    return bound.rounded(result, torch.fmin(error / low.add_(result), error.sqrt()))


@rule("pointwise", "elu", "celu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid")
def pointwise(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    """The effect of moving each input by its error, either way."""
    result, name = op(*args, **kwargs), name_of(op)
    if not is_real(result):
        return result
    carried: Any = 0.0
    for index, x in enumerate(args):
        if is_real(x) or (isinstance(x, float) and bound.precision.slack(x)):
            error: Any = bound.error(x) if is_real(x) else bound.precision.slack(x)
            before, after = args[:index], args[index + 1 :]
            up, down = (op(*before, moved, *after, **kwargs) for moved in (x + error, x - error))
            effect = torch.maximum(up.sub_(result).abs_(), down.sub_(result).abs_())
            if is_real(x) and (
                name == "reciprocal" or (name == "pow" and not index and _negative(args[1]))
            ):
                effect = unbounded_where(x.abs() <= error, effect)  # a pole lies between
            if name in ("sin", "cos", "tan") and is_real(x):  # a peak or a pole may lie between
                effect.add_(error.square().div_(2).clamp_(max=2))
                effect = (
                    unbounded_where(x.cos().abs() <= error, effect) if name == "tan" else effect
                )
            carried = effect + carried
    if name.startswith("special_") or name in SERIES:
        carried = result.abs() * (SERIES_STEPS * bound.arithmetic) + carried
    scale = max(args[1], 1.0) if name in ("elu", "celu") and len(args) > 1 else 1.0
    absolute = bound.rounding * scale * near_zero(bound.precision, name)
    return bound.rounded(result, carried, absolute + bound.precision.approximation(name))


def _negative(exponent: Any) -> bool:
    return not isinstance(exponent, Tensor) and exponent < 0


@rule("relu")
def relu(bound: Bound, op: Any, x: Tensor) -> Tensor:
    # An error of exactly 0 marks a unit that is certainly off; its backward relies on that.
    if not is_real(x):
        return op(x)  # type: ignore[no-any-return]
    error = bound.error(x)
    return bound.track(op(x), (error + bound.tiny).masked_fill_(x < -error, 0.0))


@rule("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "hardsigmoid_backward")
@rule("softshrink_backward", "hardshrink_backward")
def gate(bound: Bound, op: Any, upstream: Tensor, x: Tensor, *args: Any) -> Tensor:
    """Piecewise constant in x, taking torch's side of each kink."""
    return bound.rounded(op(upstream, x, *args), op(bound.error(upstream), x, *args).abs_())


@rule("sign", "sgn")
def sign(bound: Bound, op: Any, x: Tensor) -> Any:
    return op(x)


@rule(
    "amax", "amin", "max", "min", "sort", "topk", "max_pool2d_with_indices", "adaptive_max_pool2d"
)
def extreme(bound: Bound, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        return pointwise(bound, op, x, *args, **kwargs)
    result = op(x, *args, **kwargs)
    if not is_real(x):
        return result
    if bound.lenient:
        bound.maxima.append(x)
    error = bound.error(x).nan_to_num(math.inf, math.inf)
    value, up, down = (
        found[0] if isinstance(found, tuple) else found
        for found in (result, op(x + error, *args, **kwargs), op(x - error, *args, **kwargs))
    )
    bound.track(value, torch.maximum(up - value, value - down))
    return result
