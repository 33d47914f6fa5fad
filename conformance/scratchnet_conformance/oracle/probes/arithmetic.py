"""How much noise each kind of operator adds in a probe. Any other is rounded once."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ...core.precision import APPROXIMATE
from ..bound import composites, rules, sums
from ..bound.rules import replacing_reals
from ..bound.tracker import FORMULAS, RULES, is_real, name_of
from .probe import Probe, by_formula, handles, take_over

OWN_ROUNDINGS = 4  # those of the last few steps


def _named_like(*of_the_bound: Any) -> list[str]:
    return [name for name, rule in RULES.items() if rule in of_the_bound]


def _sizes(power: int, *args: Any) -> list[Any]:
    return replacing_reals(args, Tensor.abs if power == 1 else Tensor.square)


def _over_the_image(sizes: Tensor, power: int) -> Tensor:
    """An FFT spreads the rounding of its arithmetic everywhere."""
    return sizes.add_(sizes.mean() / 8) if power == 1 else sizes


@handles(*_named_like(rules.blank, rules.overwrite, rules.move, rules.pad, rules.choose))
@handles(*_named_like(rules.constant, rules.exact, sums.scatter), "amax", "amin", "masked_fill")
def exact(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    """But for a number that it writes into an array. A range's numbers decide its length."""
    return op(*(args if name_of(op) == "arange" else map(probe.written, args)), **kwargs)


def _approximation(probe: Probe, op: Any) -> float:
    return 2 * probe.precision.approximation(name_of(op)) / probe.eps


@handles(*APPROXIMATE.keys() - rules.ABSOLUTE)
def may_be_approximate(probe: Probe, op: Any, x: Tensor) -> Any:
    result = probe.rounded(op(x))
    size = _approximation(probe, op)
    return probe.moved(result, result.new_full((), size)) if size else result


@handles(*rules.ABSOLUTE)
def through_one(probe: Probe, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Correct code may go through 1 ± something. A sigmoid must stay between 0 and 1."""
    result: Tensor = op(x, *args, **kwargs)
    absolute = rules.near_zero(probe.precision, name_of(op))
    probe.moved(result, result.abs().add_(absolute + _approximation(probe, op)))
    return result.clamp_(0, 1) if name_of(op) == "sigmoid" else result


def _recomputed(probe: Probe, value: Tensor, size: Callable[[], Tensor]) -> Tensor:
    """What two ways to form it may differ by. They share the error of the layers before."""
    strayed = probe.strayed(value)
    if probe.precision.half:
        return strayed
    own = size().nan_to_num_(0.0, 0.0)  # a row may be small only because its terms cancelled
    return torch.minimum(strayed, OWN_ROUNDINGS * (own + own.mean()))


@handles(*_named_like(sums.accumulate))
def accumulate(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_real(result := op(*args, **kwargs)) or not is_real(args[0]):
        return result

    terms = sums.terms_of_sum(name := name_of(op), result, args)
    weight = 1 / max(terms, 1) if name == "mean" else 1

    def sizes(power: int) -> Any:
        return op(*_sizes(power, *args), **kwargs).abs_().mul_(weight ** (power - 1))

    of_rows = result.shape == (*args[0].shape[:-1], 1)
    if (of_rows or probe.precision.half) and not torch.is_grad_enabled():
        # A fused backward may form it another way, and then its error cancels nothing.
        probe.moved(result, _recomputed(probe, result, lambda: sizes(1)))
    return probe.summed(result, sizes, terms, args[0])


@handles(*_named_like(sums.matrix_product))
def product(probe: Probe, op: Any, a: Tensor, b: Tensor) -> Tensor:
    return probe.summed(op(a, b), lambda power: op(*_sizes(power, a, b)), a.shape[-1], a, b)


@handles(*_named_like(sums.affine))
def affine(probe: Probe, op: Any, bias: Tensor, a: Tensor, b: Tensor, **scales: float) -> Tensor:
    def sizes(power: int) -> Any:
        return op(*_sizes(power, bias, a, b), **{k: abs(s) ** power for k, s in scales.items()})

    return probe.summed(op(bias, a, b, **scales), sizes, a.shape[-1] + 1, a, b)


@handles("convolution")
def convolution(probe: Probe, op: Any, x: Tensor, w: Tensor, bias: Any, *form: Any) -> Tensor:
    def sizes(power: int) -> Any:
        return _over_the_image(op(*_sizes(power, x, w, bias), *form), power)

    terms = w.numel() // w.shape[1 if form[3] else 0] + 1
    return probe.summed(op(x, w, bias, *form), sizes, terms, x, w)


@handles("convolution_backward")
def convolution_backward(probe: Probe, op: Any, g: Tensor, x: Tensor, w: Tensor, *form: Any) -> Any:
    result, places = op(g, x, w, *form), g.numel() // g.shape[1]
    every = cache(lambda power: op(*_sizes(power, g, x, w), *form))

    def sizes(place: int, power: int) -> Tensor:
        return _over_the_image(every(power)[place], power)

    counts: Any = (w[0, 0].numel() * g.shape[1], g, w), (places, g, x), (places, g)
    for place, (gradient, (terms, *factors)) in enumerate(zip(result, counts)):
        if gradient is not None:
            probe.summed(gradient, partial(sizes, place), terms, *factors)
    return result


def _softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    exp = (x - x.amax(dim, keepdim=True)).exp()
    return exp / exp.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    return x.sub(composites.logsumexp(x, [dim], keepdim=True))


@handles(*_named_like(sums.softmax))
def softmax(probe: Probe, op: Any, *args: Any) -> Tensor:
    formula = _log_softmax if name_of(op) == "_log_softmax" else _softmax
    result: Tensor = by_formula(formula, probe, op, *args)
    result = result.nan_to_num_(0.0) if name_of(op) == "_safe_softmax" else result
    if probe.noise:  # code may take exp(x - logsumexp), and so round at the size of x
        size = 2 * args[0].abs().nan_to_num_(0.0, 0.0)
        probe.moved(result, size if formula is _log_softmax else size.mul_(result))
    return result


@handles("_softmax_backward_data")
def softmax_backward(probe: Probe, op: Any, g: Tensor, y: Tensor, dim: int, dtype: Any) -> Any:
    """Fused attention takes Σ g y from its stored output, where the errors of all g line up."""
    result = by_formula(FORMULAS[name_of(op)], probe, op, g, y, dim, dtype)
    size = (y * _recomputed(probe, g, lambda: g.abs().mean(dim, keepdim=True))).sum(
        dim, keepdim=True
    )
    return result.addcmul_(y, probe.moved(torch.zeros_like(size), size))


@handles("binary_cross_entropy", "binary_cross_entropy_backward")
def of_probabilities(probe: Probe, op: Any, *args: Any) -> Any:
    """Noise may take one past 1, which torch refuses, fatally on a GPU."""
    place = name_of(op).endswith("backward")
    inside = (*args[:place], *(p.clamp(0, 1) for p in args[place : place + 2]), *args[place + 2 :])
    return by_formula(FORMULAS[name_of(op)], probe, op, *inside)


@handles("native_batch_norm")
def batch_norm(probe: Probe, op: Any, *args: Any) -> Any:
    derived, updated = probe.through(composites.batch_norm_formula, *args)
    result = take_over(op(*args), derived)
    take_over(args[3:5], updated)
    return result


@handles("complex")
def of_complex_numbers(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    """Whatever adds terms up is charged for its largest result, as an FFT has to be."""
    result = op(*args, **kwargs)
    if not (isinstance(result, Tensor) and (result.is_complex() or is_real(result))):
        return result
    if torch.Tag.pointwise in op.tags or not result.numel():
        return probe.rounded(result)
    size = result.abs().nan_to_num_(0.0, 0.0).amax() * math.log2(2 + result.numel())
    probe.moved(torch.view_as_real(result) if result.is_complex() else result, size)
    return result
