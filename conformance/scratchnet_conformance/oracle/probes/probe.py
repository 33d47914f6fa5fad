"""One run of torch in which each operator adds the rounding that it could make itself."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.precision import FLOAT64, Precision
from ..bound import tracker
from ..bound.stability import displaced, each_inexact, parts, reach, tensors_in, terms_in
from ..bound.tracker import Mode, is_inexact, is_real, name_of
from .noise import Noise

# An operator's handler gets (probe, op, *arguments), as a rule of the bound does.
Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}
# Noise for float64 is made this much larger and the spread smaller, or it would be rounded away.
MAGNIFIED = 16
# The spread of one rounding, as a share of its largest. Half precision has no digits to spare.
UNIFORM = 3**-0.5
SAMPLED = 1024  # elements, to see how many are alike


# Of a sum: its terms' sizes, each to this power, added up.
Sizes = Callable[[int], Tensor]


class Repeats(NamedTuple):
    share: float  # of a tensor's values that are copies of another
    chance: float  # that two of them are equal


@dataclass
class Decision:
    """A place where the computation branches, as it did without noise."""

    operand: Tensor
    decide: Callable[[Tensor], Tensor]
    taken: Tensor
    marks: Tensor  # equal where the same numbers were decided on, as in copies of one example
    ranks: bool  # it compares elements with each other, and not each with a threshold
    at_kink: bool  # either way gives a valid gradient, even where the operand is exact
    squares: Any = 0.0  # of how far the probes moved the operand


@dataclass
class Course:
    """What the run without noise leaves for the probes to follow."""

    # By the number of a decision: the flat places at which it goes otherwise, and how.
    turned: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    repeats: list[Repeats] = field(default_factory=list)
    exact: list[Tensor] = field(default_factory=list)  # of tensors that a kernel may compute again


def magnification(precision: Precision) -> float:
    return max(MAGNIFIED * FLOAT64.eps / precision.eps, 1.0)


class Probe(Mode):
    """Without a seed it adds no noise, and lays down the course."""

    def __init__(self, precision: Precision, course: Course, seed: int | None = None) -> None:
        super().__init__(precision)
        self.course, self.noise = course, None if seed is None else Noise(seed)
        self.magnified = magnification(precision)
        self.decisions, self.known_repeats = iter(course.decisions), iter(course.repeats)
        self.known_exact = iter(course.exact)

    def _unit(self, value: Tensor) -> float:
        own = 0.0 if value.dtype is torch.float64 else torch.finfo(value.dtype).eps
        return max(self.eps, own) / 2 * self.magnified * (UNIFORM if self.precision.half else 1)

    def rounded(self, value: Any) -> Any:
        """Each element on its own, by one rounding of its size."""
        for part in value if isinstance(value, (tuple, list)) else [value]:
            if self.noise and isinstance(part, Tensor) and part.is_complex():
                self.moved(torch.view_as_real(part), part.abs().unsqueeze(-1))
            elif self.noise and is_real(part):
                self.noise.scale(part, self._unit(part))
                if self.precision.fitting:  # float16 runs out of digits near 0
                    self.moved(part, (part != 0).to(part.dtype).mul_(self.tiny / self.eps))
        return value

    def constant(self, number: Any) -> Any:
        """As half precision might hold it."""
        slack = self.precision.slack(number) if isinstance(number, float) else 0.0
        return number + self.noise.random.gauss(0, slack / 2) if self.noise and slack else number

    def written(self, number: Any) -> Any:
        inexact = isinstance(number, float) and math.frexp(number)[0] * 2 / self.eps % 1 > 0
        if not (self.noise and self.narrow and inexact):
            return number
        return number * (1 + self.noise.random.gauss(0, self.eps / 2))

    def given(self, value: Tensor, parameter: bool) -> None:
        if not (parameter or self.precision.half):
            self.rounded(value)

    def overflowed(self, value: Tensor, where: Tensor) -> None:
        if self.noise:
            value.masked_fill_(where, math.nan)

    def moved(self, value: Tensor, size: Tensor) -> Tensor:
        """By one rounding of `size`."""
        if self.noise:
            self.noise.shift(value, size.expand_as(value), self._unit(value))
        return value

    def strayed(self, value: Tensor) -> Tensor:
        """How far the noise so far has moved it, in roundings."""
        if not self.noise:
            self.course.exact.append(value.clone())
            return torch.zeros_like(value)
        return (value - next(self.known_exact)).abs_().nan_to_num_(0.0, 0.0).div_(self._unit(value))

    def summed(self, value: Tensor, sizes: Sizes, terms: int, *of: Tensor) -> Tensor:
        """A sum of terms, or of products, from these tensors. Errors line up where terms repeat."""
        precision, coarse = self.precision, self.precision.half or self.precision.tf32
        repeats = [*map(self._repeats, of)] if terms > (1 if coarse else 64) else [Repeats(0, 0)]
        if not self.noise:
            return value
        size = sizes(1).mul_(1 + math.sqrt(terms) / 4)
        if (lined_up := terms / 8 * math.prod(r.share for r in repeats)) > 1:
            size.add_(value.abs(), alpha=lined_up)
        if coarse:
            # Each term may have been stored, or its operands cut short. Equal ones round alike.
            copies = 1 + terms * math.prod(r.chance for r in repeats)
            unit = 1.0 if precision.half else 2 * precision.product_eps / self.eps * (len(of) - 1)
            size.mul_(precision.sum_eps / self.eps)
            size.add_(sizes(2).mul_(copies).addcmul_(value, value).sqrt_(), alpha=unit)
        if precision.tf32 and of[1:]:  # a tensor core truncates, and so shrinks the whole
            value.mul_(1 + self.noise.random.gauss(0, precision.product_eps / 2))
        return self.moved(value, size.add_(self.tiny / self.eps).nan_to_num_(0.0, 0.0))

    def _repeats(self, tensor: Tensor) -> Repeats:
        if self.noise:
            return next(self.known_repeats)
        places = torch.arange(min(SAMPLED, tensor.numel()), device=tensor.device)
        sample = tensor.take(places * 1_000_003 % max(tensor.numel(), 1)).float()
        counts = sample[sample != 0].unique(return_counts=True)[1]
        size, pairs = max(int(counts.sum()), 1), int((counts * (counts - 1)).sum())
        self.course.repeats.append(Repeats(int((counts - 1).sum()) / size, pairs / size**2))
        return self.course.repeats[-1]

    def decided(self, operand: Tensor, decide: Any, winners: Tensor | None = None) -> Tensor:
        """Every probe goes the way of the run without noise, so that its spread is rounding's.

        A decision between rivals comes with the values that won.
        """
        if self.noise:
            decision = next(self.decisions)
            decision.squares += (operand - decision.operand).nan_to_num_(0.0, 0.0, 0.0).square_()
            return decision.taken.clone()
        taken: Tensor = decide(operand)
        if turn := self.course.turned.get(len(self.course.decisions)):
            taken.put_(turn[0], turn[1].to(taken.dtype))
        ranks, operand = winners is not None, operand.clone()
        marks, at_kink = (
            operand if winners is None else winners.clone(),
            ranks or not torch.is_grad_enabled(),
        )
        self.course.decisions.append(Decision(operand, decide, taken, marks, ranks, at_kink))
        return taken.clone()

    def handler(self, op: Any, args: Sequence[Any]) -> Handler | None:
        found = _handler(op)
        return HANDLERS["complex"] if found and tracker.meets_complex(op, args) else found


def handles(*names: str) -> Callable[[Handler], Handler]:
    return tracker.rule(*names, table=HANDLERS)


def _in_place(functional: Any, probe: Probe, op: Any, target: Tensor, *args: Any, **kw: Any) -> Any:
    return target.copy_(probe.__torch_dispatch__(functional, (), (target, *args), kw))


def take_over(actual: Any, derived: Any) -> Any:
    """Autograd counts on the shapes and strides of torch's own results."""
    if isinstance(actual, (tuple, list)):
        for pair in zip(actual, derived):
            take_over(*pair)
    elif is_real(actual) and is_real(derived) and actual.numel() == derived.numel():
        actual.copy_(derived.reshape(actual.shape))
    return actual


def by_formula(formula: Any, probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    if (derived := tracker.derived_by(formula, probe, *args, **kwargs)) is NotImplemented:
        return backward_stable(probe, op, *args, **kwargs)
    return take_over(op(*args, **kwargs), derived)


def _as_a_whole(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    if probe.precision.half and torch.Tag.pointwise in op.tags:
        args = tuple(map(probe.constant, args))
    return probe.rounded(op(*args, **kwargs))


def backward_stable(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    """It is run on inputs that are moved a little, and its results are moved likewise."""

    def moved(x: Tensor, lined_up: float = 0.0) -> Tensor:
        size = 2 * reach(x, terms_in((args, kwargs)), lined_up * precision.sum_eps / precision.eps)
        return displaced(x, probe.moved(torch.zeros_like(parts(x)), size))

    precision = probe.precision
    if not probe.noise or op._schema.is_mutable:
        return op(*args, **kwargs)
    result = op(*args, **kwargs)
    if not any(map(is_inexact, tensors_in(result))):
        return result
    other = op(*each_inexact(moved, args), **each_inexact(moved, kwargs))
    for own, new in zip(tensors_in(result), tensors_in(other)):
        if is_inexact(own) and own.numel():
            own.copy_(moved(new, 1 / 16))
    return result


@functools.cache
def _handler(op: Any) -> Handler | None:
    name = name_of(op)
    if op.namespace == "prims":
        return tracker.as_aten
    if tracker.is_alias(op):
        return None
    if name in HANDLERS:
        return HANDLERS[name]
    if name in tracker.FORMULAS:
        return functools.partial(by_formula, tracker.FORMULAS[name])
    if functional := tracker.functional_of(op):
        return functools.partial(_in_place, functional)
    if name in tracker.RULES or torch.Tag.pointwise in op.tags:
        return _as_a_whole
    formula = tracker.decomposition_of(op)
    return functools.partial(by_formula, formula) if formula else backward_stable
