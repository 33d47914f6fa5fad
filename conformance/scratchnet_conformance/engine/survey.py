"""Many attempts at one check, and what they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.example import Choices, kind_of
from ..core.expected import Key
from ..core.report import TensorResult
from .attempt import Attempt, merge
from .check import Check


class Failure(NamedTuple):
    """What is kept of a failed attempt. Its arrays are not, or memory would grow with them."""

    choices: Choices
    wrong: list[Key]  # in its first wrong step
    progress: tuple[float, float]
    broke: bool

    @property
    def ordinary(self) -> bool:
        return kind_of(self.choices) == "ordinary"

    @property
    def rank(self) -> tuple[bool, bool, float, float]:
        """Lowest for the one to explain: on ordinary inputs if any, and early in the flow."""
        return not (self.wrong or self.broke), not self.ordinary, *self.progress


@dataclass
class Survey:
    examples: int = 0
    steps: int = 0
    tensors: dict[Key, TensorResult] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    clearest: Attempt | None = None  # the failure of the lowest rank
    drawn: list[Choices] = field(default_factory=list)  # after a failure, to learn its extent
    notes: dict[str, None] = field(default_factory=dict)
    other_subgradient: bool = False
    torch_side_off: str = ""
    curves: dict[str, list[float]] = field(default_factory=dict)

    def add(self, attempt: Attempt) -> bool:
        self.examples += 1
        self.steps += attempt.steps
        merge(self.tensors, attempt.tensors)
        self.notes |= dict.fromkeys(attempt.notes)
        self.other_subgradient |= attempt.other_subgradient
        self.torch_side_off = self.torch_side_off or attempt.torch_side_off
        self.curves = max(self.curves, attempt.curves, key=lambda c: sum(map(len, c.values())))
        if attempt.failed:
            wrong = attempt.failing[0].wrong if attempt.failing else []
            new = Failure(attempt.example.choices, wrong, attempt.progress, bool(attempt.breakage))
            if all(new.rank < old.rank for old in self.failures):
                self.clearest = attempt
            self.failures.append(new)
        return attempt.failed


def completed(check: Check, corners: Iterable[Choices]) -> list[Choices]:
    """What a corner leaves open is as simple as can be. Its numbers follow the seed."""
    simplest = {name: values[0] for name, values in check.space.items() if not callable(values)}
    first = check.call.seed * 100_003 % 2**32
    return [{**simplest, "seed": first + turn, **corner} for turn, corner in enumerate(corners)]


def survey(check: Check, widely: bool = True) -> Survey:
    """After a failure it goes on `widely`, to learn which tensors and inputs that touches."""
    found, explicit = Survey(), completed(check, check.corners)

    def fails(choices: Choices) -> bool:
        return found.add(check.tried(choices))

    if check.count:
        from . import search  # a replay draws nothing, and runs without Hypothesis

        search.search(check.space, fails, check.call.seed, check.count, explicit)
        if not (found.failures and widely):
            return found
        found.drawn = search.sample(check.space, check.call.seed + 1, -(-check.count // 4))
    for choices in explicit[found.examples :] + found.drawn:
        fails(choices)
    return found
