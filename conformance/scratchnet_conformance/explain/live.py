"""A check that has torch at hand, and so can look for conventions and causes."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from itertools import cycle, islice
from typing import Any, Self

from scratchnet.plumbing.errors import InputError

from ..core.candidate import Breakage
from ..core.example import Choices, Example, kind_of
from ..core.isolation import isolated
from ..core.report import Place, Report
from ..core.variant import OF_ANY_CHECK, Variant, Variants
from ..engine.attempt import Attempt
from ..engine.check import Check
from ..engine.survey import Survey, completed
from .diagnosis import ENOUGH, Evidence, Explanation

FRESH = 15  # small examples of each sort: like the failures, and at large


@dataclass(frozen=True)
class LiveCheck(Check):
    device: Any
    catalogue: Variants  # the conventions that concern it, in the order of their changes
    _: KW_ONLY
    data: str = ""  # the data set that examples are taken from

    @abstractmethod
    def explanations(self, evidence: Evidence) -> Iterable[Explanation]:
        """What might account for the evidence, the most specific first."""

    @abstractmethod
    def spelt(self, example: Example) -> dict[str, Any]:
        """As `example=` takes it."""

    @abstractmethod
    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        """Show the shrunk failure in the report. Returns it spelt, unless that is too long."""

    @abstractmethod
    def recordable(self) -> list[Example]:
        """The few small examples that a baseline stores."""

    def further(self) -> Iterator[Example]:
        """More of them, the most telling first, which it stores as far as there is room."""
        plan = self.plan()
        for choices in completed(self, self.worth_storing(plan.corners), len(self.corners)):
            if (attempt := (plan.tried or self.tried)(choices)) and (
                attempt.tensors or attempt.failed
            ):
                yield attempt.example

    def worth_storing(self, planned: Sequence[Choices]) -> Sequence[Choices]:
        return planned

    def unconstrained(self, example: Example) -> list[str]:
        """If any numbers would do for what its steps are fed, the inputs for which they would."""
        return []

    def recipe(self) -> dict[str, Any]:
        """Settings of the torch side that are neither in the call nor shown by a few steps."""
        return {}

    @property
    def given(self) -> Any:
        """The caller's own example, if there is one."""
        return self.call.details.get("example")

    @property
    def literal(self) -> bool:
        """One example of the caller's own numbers cannot tell a constant from a fault."""
        return bool(self.given)

    @property
    def plainer(self) -> dict[str, Any]:
        """Further choices, which only make a failure easier to read. The last changes nothing."""
        return {}

    def shorter(self, failing: Choices) -> list[Any]:
        """Stretches to try in place of the one that failed, the cheapest first."""
        return []

    def options(self) -> tuple[list[str], list[str]]:
        """Those that were varied, and those of either side that were left alone."""
        return [], []

    def notes(self, passed: bool) -> Iterable[str]:
        return ()

    @abstractmethod
    def conventions(self, failure: Attempt) -> Iterable[Variant]:
        """Those that might account for this failure."""

    def other_reading(self, conventions: list[Variant], report: Report) -> None:
        """Say so in the report, if a fault would give the same numbers as these conventions."""

    def place(self, evidence: Evidence) -> Place | None:
        """In which layer the fault lies, if the reference has layers."""
        return None

    def averaged(self) -> list[Example]:
        """Enough to show a bias in half precision."""
        return []

    def layer_in(self, some: Sequence[Example]) -> Place | None:
        """The layer that differs on these examples, if the candidate's layers can be run alone."""
        return None

    def where(self, evidence: Evidence) -> str:
        """Where the error lies, for when no cause fits."""
        return ""

    def roomy(self, failure: Attempt) -> Attempt:
        """The failure again where every term shows, from which to look for conventions."""
        return failure

    def cheapest(self, failure: Attempt, small: Attempt) -> Attempt:
        """A failure on a long axis, at the length that it was shrunk to."""
        stretch = small.example.choices.get("stretch")
        if stretch != failure.example.choices.get("stretch"):
            again = self.attempt(self.example({**failure.example.choices, "stretch": stretch}))
            return again if again.failed and again.culprit == failure.culprit else failure
        return failure

    def around(self, choices: Choices) -> list[Choices]:
        """For a failure that was only met once: others, lest a cause fit it by accident."""
        return []

    def fresh(self, failure: Attempt, survey: Survey) -> Iterable[Example]:
        """Examples to test a cause on."""
        choices, count = failure.example.choices, fresh_count(failure)
        like = failure.example.ordinary, [failure.culprit] if failure.culprit else []
        alike = [f.choices for f in survey.failures if (f.ordinary, f.wrong[:1]) == like]
        alike = self.around(choices) or alike or [choices]
        yield from self.reseeded(alike, 2 * count)
        calm = {"kind": kind_of(choices), "stretch": (), "form": choices.get("form", "")}
        for drawn in survey.drawn[:count]:
            with suppress(InputError):  # torch may take a form only at some sizes
                yield self.example({**drawn, **calm})

    def reacts(self, example: Example, option: str) -> bool:
        """Whether passing this option changes what the code gives, other than to an exception."""
        without = replace(example, passed=[name for name in example.passed if name != option])

        def results(one: Example) -> list[bytes]:
            with isolated(0):
                return [
                    array.tobytes() for step in self.run(one) for array in step.results.values()
                ]

        try:
            return results(example) != (plain := results(without)) and plain == results(without)
        except Breakage:
            return False

    def reseeded(self, choices: Iterable[Choices], count: int) -> Iterator[Example]:
        for turn, chosen in enumerate(islice(cycle(choices), count), 1000):
            yield self.example({**chosen, "seed": chosen["seed"] + turn})

    def under(self, *more: Variant) -> Self:
        order = {convention: place for place, convention in enumerate(self.catalogue)}
        variants = sorted(self.variants + more, key=lambda v: order.get(v, math.inf))
        return replace(self, variants=tuple(variants))

    def as_called(self) -> Self:
        """Conventions that do not concern it are ignored, so that one list serves a library."""
        accept, check = (
            self.call.accept,
            replace(self, corners=[{}], count=0) if self.given else self,
        )
        named = [v for v in (*self.catalogue, *OF_ANY_CHECK) if v.name in accept]
        return check.under(*(v.at(accept[v.name]) if v.span else v for v in named))


def fresh_count(failure: Attempt) -> int:
    return max(math.ceil(2 * FRESH / max(failure.work, 2)), 1 if failure.steps else ENOUGH)
