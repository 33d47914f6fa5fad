"""One example, run by the candidate and judged step by step against the reference."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import Breakage, Step
from ..core.example import Example
from ..core.expected import (
    Expectations,
    Expected,
    Key,
    Outcome,
    agrees,
    compare,
    distance,
    is_subgradient,
)
from ..core.precision import FLOAT64, Precision
from ..core.report import TensorResult
from ..core.variant import Variant

EVIDENCE_STEPS = 12  # how far a run goes on after its first wrong step


class Reference(NamedTuple):
    """What torch says about the steps of one example, live or recorded."""

    expected: Callable[[Step], Expectations | None]  # None once torch too has diverged
    at_kinks: Callable[[Step], Expectations] = lambda step: {}  # spans every valid subgradient


class Comparison(NamedTuple):
    step: Step
    expected: Expectations
    outcomes: dict[Key, Outcome]

    @property
    def wrong(self) -> list[Key]:
        return [key for key, outcome in self.outcomes.items() if outcome.wrong]

    def pair(self, key: Key) -> tuple[Array, Expected]:
        return self.step.results[key], self.expected[key]


def merge(into: dict[Any, TensorResult], tensors: dict[Any, TensorResult]) -> None:
    for key, tensor in tensors.items():
        if (total := into.setdefault(key, tensor)) is not tensor:
            if total.status != "wrong" and tensor.status != "not checked":
                total.status = tensor.status
            total.used = max(total.used, tensor.used)
            total.resolution = min(total.resolution, tensor.resolution)
            total.decisive += tensor.decisive


def _surely_zero(key: Key, expected: Expectations, decisive: float) -> bool:
    """Some gradients are zero by symmetry. They are judged against the others of their stage."""
    sizes = [np.abs(e.value).max(initial=0) for k, e in expected.items() if k.stage == key.stage]
    scale, own = np.fmax.reduce(sizes), expected[key]
    if key.stage == "update" and not scale:
        return False  # a step in which nothing moved checks nothing
    zero = np.abs(own.value).max(initial=0) <= FLOAT64.eps**0.75 * (scale or 1.0)
    return bool(zero and own.bound.max(initial=0) <= decisive * (scale or 1.0))


def _decides(key: Key, comparison: Comparison, limit: float) -> bool:
    """The bound is tight somewhere, and useless nowhere that matters. Nor is a gap plain to see."""
    if comparison.outcomes[key].resolution > limit:
        return _surely_zero(key, comparison.expected, limit)
    yours, expected = comparison.pair(key)
    size = np.abs(expected.value)
    largest = np.fmax.reduce(size, axis=None)
    if expected.bound.max() <= limit * largest:
        return True
    bounded = np.nansum(size, where=expected.bound < size / 2) >= np.nansum(size) / 2
    return bool(bounded and distance(yours, expected) <= limit)


def _compared(step: Step, expected: Expectations) -> Comparison:
    keys = (key for key in expected if key in step.results)
    return Comparison(step, expected, {k: compare(step.results[k], expected[k]) for k in keys})


@dataclass
class Attempt:
    example: Example
    precision: Precision
    tensors: dict[Key, TensorResult] = field(default_factory=dict)
    failing: list[Comparison] = field(default_factory=list)  # from the first wrong step on
    last: Comparison | None = None
    steps: int = 0
    breakage: Breakage | None = None
    needs: set[Variant] = field(default_factory=set)  # conventions seen, and not in force
    ended_early: bool = False
    limits: list[str] = field(default_factory=list)  # what the code refused, and so was not tried
    other_subgradient: bool = False
    torch_side_off: str = ""
    notes: list[str] = field(default_factory=list)
    curves: dict[str, list[float]] = field(default_factory=dict)

    def follow(
        self, steps: Iterable[Step], reference: Reference, stop: int | None, evidence: int
    ) -> None:
        try:
            for step in steps:
                if (expected := reference.expected(step)) is None:
                    self.ended_early = True
                    break
                self.judge(step, expected, reference.at_kinks)
                # Past a NaN there is nothing more to learn.
                lost = self.failing and not all(np.isfinite(a).all() for a in step.results.values())
                if step.number and (lost or len(self.failing) > evidence or step.number == stop):
                    break
        except Breakage as breakage:
            self.breakage = self.breakage or breakage

    def judge(
        self, step: Step, expected: Expectations, at_kinks: Callable[[Step], Expectations]
    ) -> None:
        if step.kept is not None:
            expected = {key: replace(e, value=e.value * step.kept) for key, e in expected.items()}
        comparison = _compared(step, expected)
        if comparison.wrong and step.kept is None:
            spans = {key: e for key, e in at_kinks(step).items() if key in comparison.wrong}
            if valid := {k: e for k, e in spans.items() if is_subgradient(*comparison.pair(k), e)}:
                comparison, self.other_subgradient = _compared(step, expected | valid), True
        # State that torch leaves as it is need not be given back.
        asked = (
            k
            for k in expected
            if k in step.results or k.stage != "update" or expected[k].value.any()
        )
        merge(self.tensors, {key: self._result(key, comparison) for key in asked})
        self.last, self.steps = comparison, self.steps + bool(step.number)
        self.failing += [comparison] if self.failing or comparison.wrong else []
        self.needs |= {*step.needs}
        self.notes += step.notes
        for key, second in step.repeated.items():
            first, bound = step.results.get(key, second), expected[key].bound
            differs = first.shape == bound.shape and first.tobytes() != second.tobytes()
            if differs and not agrees(second, Expected(first, 2 * bound)):
                text = f"a second backward gives another {key}"
                raise Breakage("leftover-state" if step.kept is None else "mask", text, "backward")

    def _result(self, key: Key, comparison: Comparison) -> TensorResult:
        if (outcome := comparison.outcomes.get(key)) is None:
            return TensorResult(str(key), key.stage)
        decisive = _decides(key, comparison, self.precision.decisive)
        status = "wrong" if outcome.wrong else "ok"
        return TensorResult(str(key), key.stage, status, *outcome, decisive)  # type: ignore[arg-type]

    @property
    def failed(self) -> bool:
        return bool(self.failing or self.breakage or self.needs)

    @property
    def ran(self) -> bool:
        """Not if torch would not take the example."""
        return bool(self.tensors or self.failed or self.limits)

    @property
    def culprit(self) -> Key | None:
        """The first wrong tensor."""
        return self.failing[0].wrong[0] if self.failing else None

    @property
    def pair(self) -> tuple[Array, Expected]:
        """The first wrong tensor, with what was expected of it."""
        return self.failing[0].pair(self.failing[0].wrong[0])

    @property
    def progress(self) -> tuple[float, float]:
        """How far the code got before it went wrong: the step, then the place within it."""
        if self.failing:
            first = self.failing[0]
            return first.step.number or 0, list(first.expected).index(first.wrong[0])
        if self.breakage:
            step = self.steps + 1 if self.steps else 0
            return step, -1 if self.breakage.stage == "forward" or step else 0.5
        return math.inf, 0 if self.needs else 1

    @property
    def distance(self) -> float:
        return distance(*self.pair) if self.failing else math.inf if self.breakage else 0.0

    @property
    def work(self) -> float:
        """Roughly what it cost, in small steps."""
        return max(self.steps, 1) * (1 + self.example.size / 10_000)
