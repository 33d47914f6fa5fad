"""An operator with no rule is taken to be backward stable: exact, for inputs moved a little.

How much that moves its results is measured, by running it on such inputs.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.precision import ULPS
from .tracker import Bound, NoRule, is_inexact, name_of, rule

DIRECTIONS = 6
SPREADS = 3  # the moves are worst cases already, so a few spreads of their effect will do
NONLINEAR = 0.1  # of a result's size. A move with more effect says nothing of smaller ones


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, Tensor):
        yield value


def each_inexact(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: each_inexact(change, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [each_inexact(change, item) for item in value]
    return change(value) if is_inexact(value) and value.numel() else value


def parts(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def terms_in(inputs: Any) -> int:
    """How long a sum it may take: along any axis, or over all of its indices."""
    lengths = (max(x.shape, default=1) if is_inexact(x) else x.numel() for x in tensors_in(inputs))
    return max(lengths, default=1)


def reach(x: Tensor, terms: int, lined_up: float = 0.0) -> Tensor:
    """In roundings. A method is stable for the norm of a matrix, not for each of its elements."""
    size = x.abs().double().nan_to_num_(0.0, 0.0)
    typical = size.square().mean([*range(x.dim())][-2:], keepdim=True).sqrt_()
    size = size * (1 + lined_up * terms) + typical * math.sqrt(terms)
    return size.unsqueeze(-1) if x.is_complex() else size


def displaced(x: Tensor, step: Tensor) -> Tensor:
    return x + (torch.view_as_complex(step.contiguous()) if x.is_complex() else step).to(x.dtype)


def _moved_runs(bound: Bound, op: Any, args: Any, kwargs: Any) -> Iterator[list[Tensor]]:
    """The last goes against the first, so that one of the two crosses any kink that is near."""
    terms = terms_in((args, kwargs))
    for turn in range(DIRECTIONS + 1):
        generator = torch.Generator().manual_seed(turn % DIRECTIONS)

        def moved(x: Tensor, turn: int = turn, generator: Any = generator) -> Tensor:
            if x.dim() and torch.equal(x, x * x) and "backward" in name_of(op) and x is not args[0]:
                return x  # flags that the forward left for it, which it may check
            noise = torch.randn(parts(x).shape, dtype=torch.float64, generator=generator).to(
                x.device
            )
            size = bound.error(x) + reach(x, terms) * bound.rounding
            step = noise * size.where(parts(x).isfinite(), 0.0)
            if not step.isfinite().all():  # which LAPACK may not survive
                raise ArithmeticError
            return displaced(x, step if turn < DIRECTIONS else -step)

        yield [*tensors_in(op(*each_inexact(moved, args), **each_inexact(moved, kwargs)))]


def _effect(bound: Bound, result: Tensor, others: list[Tensor], terms: int) -> Tensor:
    gaps = parts(torch.stack(others) - result).double().abs_()
    gaps.masked_fill_(parts(torch.stack(others)) == parts(result), 0.0)  # equal infinities
    spread = gaps.square().mean(0).sqrt_()
    # What is constant in exact arithmetic, such as a zero, is not so in every method.
    error = spread.add(reach(gaps.amax(0), 1) / 8).mul_(SPREADS)
    error += reach(result, terms, 1 / ULPS) * bound.rounding + bound.underflow
    size = parts(result).abs().nan_to_num_(0.0, 0.0).amax()
    wild = ~(gaps.amax(0) <= NONLINEAR * size) & (size > 0)
    return error.masked_fill_(wild, math.inf)


@rule("any other")
def backward_stable(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    results = [*tensors_in(result := op(*args, **kwargs))]
    inputs = [*tensors_in((args, kwargs))]
    if not (any(map(is_inexact, inputs)) and any(map(is_inexact, results))):
        return result
    if op._schema.is_mutable or any(x.layout != torch.strided for x in (*inputs, *results)):
        raise NoRule(name_of(op))
    try:
        runs = [*_moved_runs(bound, op, args, kwargs)]
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, ArithmeticError):  # they left its domain, as a singular matrix may
        runs = []
    for place, own in enumerate(results):
        others = [run[place] for run in runs if run[place].shape == own.shape]
        whole = len(others) > DIRECTIONS
        if is_inexact(own) and own.numel():
            bound.error(own).copy_(
                _effect(bound, own, others, terms_in(inputs)) if whole else torch.tensor(math.inf)
            )
        elif bound.lenient and not (whole and all(torch.equal(own, other) for other in others)):
            bound.undecided = True  # a tie, or a pivot that might have been another
    return result
