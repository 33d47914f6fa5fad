"""The one diagnosis loop: try each explanation on fresh examples, and keep the first that fits."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Expectations, agrees, like
from ..core.report import Cause, CauseKind, Undecidable
from ..core.variant import Variant
from ..engine.attempt import ENOUGH as ENOUGH
from ..engine.attempt import Attempt, Comparison
from ..engine.check import Check
from ..engine.sharpness import tightened

# An explanation that makes no sense for an op shows as one of these, and is passed over.
INAPPLICABLE = (Undecidable, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)


class Evidence:
    """A failure, and attempts at fresh examples like it."""

    def __init__(
        self,
        check: Check,
        failure: Attempt,
        examples: Iterable[Example],
        smallest: Attempt | None = None,
    ) -> None:
        self.check, self.failure, self.key = check, failure, failure.culprit
        self.smallest = smallest or failure
        # The wrong ones come first, since they refute most explanations.
        attempts = (failure if e is failure.example else check.attempt(e) for e in examples)
        self.attempts = sorted(attempts, key=lambda attempt: attempt.culprit != self.key)
        self.wrong = [a for a in self.attempts if a.failed and a.culprit == self.key]

    def comparisons(self, attempt: Attempt) -> list[Comparison]:
        """Those that were kept, and hold the wrong tensor."""
        kept = attempt.failing or ([attempt.last] if attempt.last else [])
        return [comparison for comparison in kept if self.key in comparison.outcomes]

    def steps(self, attempt: Attempt) -> Iterable[Step]:
        kept = [comparison.step for comparison in self.comparisons(attempt)]
        if len(kept) >= attempt.steps:
            return kept
        return islice(self.check.run(attempt.example), attempt.steps)

    def cured(self, example: Example) -> bool:
        """Whether what was wrong is right in this example."""
        attempt = self.check.attempt(example, evidence=0)
        if self.key is None:
            return not attempt.breakage
        right = self.key in attempt.tensors and attempt.tensors[self.key].status == "ok"
        return right and not (attempt.steps and attempt.failed)


class Symptom(NamedTuple):
    """Something that every failure shows, or one change that makes every failure pass."""

    kind: CauseKind
    text: str
    shown_by: Callable[[Attempt], object]


# A bug to plant on the torch side, a symptom, or a function that fits numbers to the evidence.
Explanation = Variant | Symptom | Callable[[Evidence], Cause | None]


def _as_tight(predicted: Expectations, true: Expectations) -> Expectations:
    """Where the check needed probes, a planted bug is held to their bound too."""
    closer = {
        k: like(true[k], e.value) for k, e in predicted.items() if k in true and true[k].probed
    }
    return predicted | {key: tightened(predicted[key], e) for key, e in closer.items()}


def _planted(bug: Variant, evidence: Evidence) -> Cause | None:
    """With the bug, torch must give the candidate's numbers, and no longer its own."""
    check, fits, telling = evidence.check.under(bug), 0, 0
    for attempt in evidence.attempts:
        seen = {c.step.number: c for c in evidence.comparisons(attempt)}
        try:
            reference = check.reference(attempt.example)
            for step in evidence.steps(attempt):
                predicted = reference.expected(step) or {}
                keys = predicted.keys() & step.results.keys()
                if before := seen.get(step.number):
                    predicted = _as_tight(predicted, before.expected)
                if not all(agrees(step.results[key], predicted[key]) for key in keys):
                    return None
                fits += 1
                if before:
                    true = {k: before.expected[k].value for k in keys.intersection(before.wrong)}
                    telling += sum(not agrees(true[key], predicted[key]) for key in true)
        except INAPPLICABLE:
            if any(evidence.key in comparison.wrong for comparison in seen.values()):
                return None
    if telling < ENOUGH or bug.cause is None:
        return None
    return Cause(bug.cause, bug.meaning(evidence.key), fits, bug.stage)


def _shown(symptom: Symptom, evidence: Evidence) -> Cause | None:
    count = sum(sum(bool(c.wrong) for c in attempt.failing) or 1 for attempt in evidence.wrong)
    if count >= ENOUGH and all(map(symptom.shown_by, evidence.wrong)):
        return Cause(symptom.kind, symptom.text, count)
    return None


def _applicable(explanations: Iterable[Explanation]) -> Iterator[Explanation]:
    with suppress(*INAPPLICABLE):
        yield from explanations


def diagnose(evidence: Evidence, explanations: Iterable[Explanation]) -> Cause | None:
    for explanation in _applicable(explanations):
        with suppress(*INAPPLICABLE):
            if isinstance(explanation, Variant):
                cause = _planted(explanation, evidence)
            elif isinstance(explanation, Symptom):
                cause = _shown(explanation, evidence)
            else:
                cause = explanation(evidence)
            if cause:
                return cause
    return None
