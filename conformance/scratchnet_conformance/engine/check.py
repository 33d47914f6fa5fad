"""What the engine needs to know of a check, whatever its kind and wherever its answers are from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from ..core.call import Call
from ..core.candidate import Step
from ..core.example import Choices, Example
from ..core.precision import FLOAT32, Precision
from ..core.variant import APPROXIMATE, HALF_SUMS, TF32, Variant, Variants
from .attempt import EVIDENCE_STEPS, Attempt, Reference

# Names each choice and lists its values, the simplest first. A function in place of the values
# gives a strategy that depends on the choices before it, or None.
Space = Mapping[str, Sequence[Any] | Callable[[Choices], Any]]


class Plan(NamedTuple):
    """What else to try once the first explicit examples have passed."""

    corners: Sequence[Choices]
    space: Space
    covered: Callable[[], list[str]] = list  # asked at the end
    limits: Sequence[str] = ()
    tried: Callable[[Choices], Attempt | None] | None = None  # if it may leave examples out


@dataclass(frozen=True)
class Check(ABC):
    call: Call
    # Runs the user's code, and raises `Breakage` where that goes wrong other than in a number.
    candidate: Callable[[Call, Variants, Example], Iterator[Step]]
    corners: Sequence[Choices]  # the explicit examples: what must not be left to luck
    space: Space  # what Hypothesis chooses from
    count: int  # how many examples it draws
    _: KW_ONLY
    variants: Variants = ()  # those in force

    @abstractmethod
    def example(self, choices: Choices) -> Example: ...

    @abstractmethod
    def reference(self, example: Example) -> Reference: ...

    @cached_property
    def precision(self) -> Precision:
        """The call's, under the conventions in force."""
        own, variants = self.call.precision, self.variants
        return replace(
            own,
            half_sums=own.half and HALF_SUMS in variants,
            tf32=own.name == FLOAT32.name and TF32 in variants,
            approximate=APPROXIMATE in variants,
        )

    def plan(self) -> Plan:
        return Plan((), self.space)

    def under(self, *more: Variant) -> Self:
        return replace(self, variants=self.variants + more)

    def widened(self) -> Self:
        """The same check in float32."""
        return replace(self, call=replace(self.call, precision=FLOAT32))

    def run(self, example: Example) -> Iterator[Step]:
        return self.candidate(self.call, self.variants, example)

    def attempt(
        self,
        example: Example,
        reference: Reference | None = None,
        stop: int | None = None,
        evidence: int = EVIDENCE_STEPS,
    ) -> Attempt:
        attempt = Attempt(example, self.precision)
        attempt.follow(self.run(example), reference or self.reference(example), stop, evidence)
        attempt.needs -= {*self.variants}
        return attempt

    def tried(self, choices: Choices) -> Attempt:
        return self.attempt(self.example(choices))
