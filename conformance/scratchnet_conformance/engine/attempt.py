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
    Probed,
    agrees,
    compare,
    distance,
    is_subgradient,
    relative_error,
)
from ..core.precision import Precision
from ..core.statuses import TensorResult
from ..core.variant import Variant
from .bias import Leans, leans_of
from .sharpness import cancelled, decides, is_loose, surely_zero, tightened

EVIDENCE_STEPS = 12  # how far a run goes on after its first wrong step
EVIDENCE_WORK = 150  # and how much probing that may take, beyond the first few steps
ENOUGH = 3  # wrong examples or steps that an explanation must account for


class Reference(NamedTuple):
    """What torch says about the steps of one example, live or recorded."""

    expected: Callable[[Step], Expectations | None]  # None once torch too has diverged
    at_kinks: Callable[[Step], Expectations] = lambda step: {}  # spans every valid subgradient
    probes: Callable[[Step, Expectations], Probed] | None = None  # for where the bound is loose
    # Whether to probe though the candidate's error is plainly rounding, to show what is visible.
    closely: Callable[[Step], bool] = lambda step: False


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
            if tensor.status == "wrong" or (
                total.status != "wrong" and tensor.resolution < total.resolution
            ):
                total.probed = tensor.probed
            total.resolution = min(total.resolution, tensor.resolution)
            total.error = max(total.error, tensor.error)
            total.decisive += tensor.decisive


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
    probing: float = 0.0  # the work that went into probes
    breakage: Breakage | None = None
    needs: set[Variant] = field(default_factory=set)  # conventions seen, and not in force
    ended_early: bool = False
    limits: list[str] = field(default_factory=list)  # what the code refused, and so was not tried
    other_subgradient: bool = False
    torch_side_off: str = ""
    notes: list[str] = field(default_factory=list)
    curves: dict[str, list[float]] = field(default_factory=dict)
    leans: Leans = field(default_factory=dict)

    def follow(
        self, steps: Iterable[Step], reference: Reference, stop: int | None, evidence: int
    ) -> None:
        try:
            for step in steps:
                if (expected := reference.expected(step)) is None:
                    self.ended_early = True
                    break
                before = self.probing
                self.judge(step, expected, reference)
                # Past a NaN there is nothing more to learn.
                lost = self.failing and not all(np.isfinite(a).all() for a in step.results.values())
                spent = (self.probing - before) * len(self.failing) > EVIDENCE_WORK
                most = min(evidence, ENOUGH - 1) if spent else evidence
                if step.number and (lost or len(self.failing) > most or step.number == stop):
                    break
        except Breakage as breakage:
            self.breakage = self.breakage or breakage

    def _probed(
        self, comparison: Comparison, torchs: Expectations, reference: Reference
    ) -> Comparison:
        """Probes are dear, so they run where the worst case leaves an error in doubt."""
        step, expected, precision = comparison.step, comparison.expected, self.precision
        if reference.probes is None:
            return comparison
        loose = [
            key
            for key, outcome in comparison.outcomes.items()
            if key.stage != "update"
            and is_loose(key, expected, outcome.resolution, precision.sharp)
        ]
        errors = (relative_error(key, step.results[key], torchs) for key in loose)
        if not (loose and (reference.closely(step) or max(errors) > precision.plain_rounding)):
            return comparison
        probed, work = reference.probes(step, torchs)
        self.probing += work
        right = (
            key for key in comparison.outcomes if key in probed and key not in comparison.wrong
        )
        right = (key for key in right if step.number or not cancelled(expected[key]))
        closer = {key: tightened(expected[key], probed[key]) for key in right}
        self.other_subgradient |= any(e.turned for e in closer.values())
        return _compared(step, expected | closer)

    def judge(self, step: Step, expected: Expectations, reference: Reference) -> None:
        if step.kept is not None:
            expected = {key: replace(e, value=e.value * step.kept) for key, e in expected.items()}
        comparison = _compared(step, expected)
        if comparison.wrong and step.kept is None:
            spans = {
                key: e for key, e in reference.at_kinks(step).items() if key in comparison.wrong
            }
            if valid := {k: e for k, e in spans.items() if is_subgradient(*comparison.pair(k), e)}:
                comparison, self.other_subgradient = _compared(step, expected | valid), True
        comparison = self._probed(comparison, expected, reference)
        if self.precision.half and self.example.ordinary:
            self.leans |= leans_of(self.example, step, expected, self.precision)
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
            first, bound = step.results.get(key, second), comparison.expected[key].bound
            if first.shape == bound.shape and not agrees(second, Expected(first, 2 * bound)):
                text = f"a second backward gives another {key}"
                raise Breakage("leftover-state" if step.kept is None else "mask", text, "backward")

    def _result(self, key: Key, comparison: Comparison) -> TensorResult:
        if (outcome := comparison.outcomes.get(key)) is None:
            return TensorResult(str(key), key.stage, layer=key.layer)
        (yours, expected), limit = comparison.pair(key), self.precision.decisive
        decisive = decides(key, yours, comparison.expected, outcome.resolution, limit)
        error = 0.0 if decisive else relative_error(key, yours, comparison.expected)
        if outcome.resolution > self.precision.sharp and surely_zero(
            key, comparison.expected, self.precision.decisive
        ):
            outcome = outcome._replace(resolution=math.inf)  # noise has no relative error
        status: Any = "wrong" if outcome.wrong else "ok"
        return TensorResult(
            str(key), key.stage, status, *outcome, decisive, key.layer, error, expected.probed
        )

    @property
    def failed(self) -> bool:
        return bool(self.failing or self.breakage or self.needs)

    @property
    def ran(self) -> bool:
        """Not if torch would not take the example."""
        return bool(self.tensors or self.failed or self.limits)

    @property
    def answered(self) -> bool:
        """Not if a whole tensor was beyond the range of its dtype."""
        values = (expected.value for expected in self.last.expected.values()) if self.last else ()
        return bool(self.tensors) and all(np.isfinite(a).any() or not a.size for a in values)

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
        return max(self.steps, 1) * (1 + self.example.size / 10_000) + self.probing

    @property
    def deep(self) -> bool:
        """Too dear to try every known bug on the whole of it."""
        return self.probing > 12 * max(len(self.failing), 1)
