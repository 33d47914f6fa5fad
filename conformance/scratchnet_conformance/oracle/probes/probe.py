"""One run of torch in which each operator adds the rounding that it could make itself."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core.precision import FLOAT64, Precision
from ..bound import tracker
from ..bound.tracker import Mode, is_real, name_of
from .noise import Noise

# An operator's handler gets (probe, op, *arguments), as a rule of the bound does.
Handler = Callable[..., Any]
HANDLERS: dict[str, Handler] = {}
# Noise for float64 is made this much larger and the spread smaller, or it would be rounded away.
MAGNIFIED = 16
SAMPLED = 1024  # elements, to see how many are alike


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
    repeats: list[float] = field(default_factory=list)


def magnification(precision: Precision) -> float:
    return max(MAGNIFIED * FLOAT64.eps / precision.eps, 1.0)


class Probe(Mode):
    """Without a seed it adds no noise, and lays down the course."""

    def __init__(self, precision: Precision, course: Course, seed: int | None = None) -> None:
        super().__init__(precision)
        self.course, self.noise = course, None if seed is None else Noise(seed)
        self.magnified = magnification(precision)
        self.decisions, self.known_repeats = iter(course.decisions), iter(course.repeats)

    def _unit(self, value: Tensor) -> float:
        own = 0.0 if value.dtype is torch.float64 else torch.finfo(value.dtype).eps
        return max(self.eps, own) / 2 * self.magnified

    def rounded(self, value: Any) -> Any:
        """Each element on its own, by one rounding of its size."""
        for part in value if isinstance(value, (tuple, list)) else [value]:
            if self.noise and isinstance(part, Tensor) and part.is_complex():
                self.moved(torch.view_as_real(part), part.abs().unsqueeze(-1))
            elif self.noise and is_real(part):
                self.noise.scale(part, self._unit(part))
        return value

    def moved(self, value: Tensor, size: Tensor) -> Tensor:
        """By one rounding of `size`."""
        if self.noise:
            self.noise.shift(value, size.expand_as(value), self._unit(value))
        return value

    def summed(self, value: Tensor, sizes: Callable[[], Tensor], terms: int, *of: Tensor) -> Tensor:
        """A sum whose terms' sizes add up to `sizes()`. Errors line up where terms repeat."""
        lined_up = terms / 8 * math.prod(map(self._repeats, of)) if terms > 64 else 0.0
        if not self.noise:
            return value
        size = sizes().mul_(1 + math.sqrt(terms) / 4)
        if lined_up > 1:
            size.add_(value.abs(), alpha=lined_up)
        underflow = self.tiny / self.eps
        return self.moved(value, size.add_(underflow).nan_to_num_(0.0, 0.0))

    def _repeats(self, tensor: Tensor) -> float:
        if self.noise:
            return next(self.known_repeats)
        places = torch.arange(min(SAMPLED, tensor.numel()), device=tensor.device)
        sample = tensor.take(places * 1_000_003 % max(tensor.numel(), 1)).float()
        sample = sample[sample != 0]
        self.course.repeats.append(1 - len(sample.unique()) / len(sample) if len(sample) else 0.0)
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
    return take_over(op(*args, **kwargs), probe.through(formula, *args, **kwargs))


def _as_a_whole(probe: Probe, op: Any, *args: Any, **kwargs: Any) -> Any:
    return probe.rounded(op(*args, **kwargs))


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
    if name in tracker.RULES or torch.Tag.pointwise in op.tags or not tracker.decomposition_of(op):
        return _as_a_whole
    return functools.partial(by_formula, tracker.decomposition_of(op))
