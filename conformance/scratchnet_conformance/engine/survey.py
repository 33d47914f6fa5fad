"""Many attempts at one check, and what they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from ..core.example import Choices, is_ordinary
from ..core.expected import Key
from ..core.statuses import TensorResult
from .attempt import Attempt, merge
from .bias import Biases
from .check import Check, Plan

DECISIVE_EXAMPLES = 5
GROSS, SLIGHT = 1e-2, 1e-6  # relative errors that do harm, and that hardly do


def decisive_among(count: int) -> int:
    """How many of so many examples or steps must decide a tensor."""
    return min(DECISIVE_EXAMPLES, -(-count // 4))


class Failure(NamedTuple):
    """What is kept of a failed attempt. Its arrays are not, or memory would grow with them."""

    choices: Choices
    wrong: list[Key]  # in its first wrong step
    progress: tuple[float, float]
    broke: bool
    distance: float

    @property
    def ordinary(self) -> bool:
        return is_ordinary(self.choices)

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
    worst: Attempt | None = None  # the one that is furthest off
    plan: Plan | None = None
    ended_early: Attempt | None = None
    limits: dict[str, None] = field(default_factory=dict)
    drawn: list[Choices] = field(default_factory=list)  # after a failure, to learn its extent
    notes: dict[str, None] = field(default_factory=dict)
    other_subgradient: bool = False
    torch_side_off: str = ""
    curves: dict[str, list[float]] = field(default_factory=dict)
    biases: Biases = field(default_factory=Biases)

    def add(self, attempt: Attempt) -> bool:
        self.examples += bool(attempt.tensors or attempt.failed or attempt.ended_early)
        self.limits |= dict.fromkeys(attempt.limits)
        self.ended_early = attempt if attempt.ended_early else self.ended_early
        self.steps += attempt.steps
        self.biases.leans |= attempt.leans
        merge(self.tensors, attempt.tensors)
        self.notes |= dict.fromkeys(attempt.notes)
        self.other_subgradient |= attempt.other_subgradient
        self.torch_side_off = self.torch_side_off or attempt.torch_side_off
        self.curves = max(self.curves, attempt.curves, key=lambda c: sum(map(len, c.values())))
        if attempt.failed:
            wrong = attempt.failing[0].wrong if attempt.failing else []
            choices, broke = attempt.example.choices, bool(attempt.breakage)
            new = Failure(choices, wrong, attempt.progress, broke, attempt.distance)
            if all(new.distance > old.distance for old in self.failures):
                self.worst = attempt
            if all(new.rank < old.rank for old in self.failures):
                self.clearest = attempt
            self.failures.append(new)
        return attempt.failed

    @property
    def spent(self) -> bool:
        """A deep model that has failed is not tried any further."""
        return bool(self.clearest and self.clearest.deep and self.failures[0].ordinary)

    @property
    def loose(self) -> list[Key]:
        """Tensors that were never wrong, but too seldom under a bound that decides."""
        needed = decisive_among(self.steps or self.examples)
        return [k for k, t in self.tensors.items() if t.status == "ok" and t.decisive < needed]

    @property
    def leading(self) -> Attempt | None:
        """The failure to show: the clearest, unless that is slight and another does harm."""
        if (
            self.clearest
            and self.worst
            and self.clearest.distance < SLIGHT < GROSS < self.worst.distance
        ):
            return self.worst
        return self.clearest


def completed(check: Check, corners: Iterable[Choices], after: int = 0) -> list[Choices]:
    """What a corner leaves open is as simple as can be. Its numbers follow the seed."""
    simplest = {name: values[0] for name, values in check.space.items() if not callable(values)}
    first = check.call.seed * 100_003 % 2**32 + after
    return [{**simplest, "seed": first + turn, **corner} for turn, corner in enumerate(corners)]


def survey(check: Check, widely: bool = True) -> Survey:
    """After a failure it goes on `widely`, to learn which tensors and inputs that touches."""
    found, seed = Survey(), check.call.seed

    def fails(choices: Choices) -> bool:
        attempt = ((found.plan and found.plan.tried) or check.tried)(choices)
        return attempt is not None and found.add(attempt)

    for choices in completed(check, check.corners):
        if (fails(choices) and not widely) or found.spent:
            return found
    if not check.count:
        return found
    from . import search  # a replay draws nothing, and runs without Hypothesis

    if not found.failures:
        found.plan = plan = check.plan()
        explicit = completed(check, plan.corners, len(check.corners))
        search.search(plan.space, fails, seed, check.count, explicit)
        if found.loose and not found.failures:  # as when a perceptron starts out right
            search.search(plan.space, fails, seed + 2, max(check.count, 20), [])
    if found.failures and widely and not found.spent:
        found.drawn = search.sample(check.space, seed + 1, -(-check.count // 4))
        for choices in takewhile(lambda _: not found.spent, found.drawn):
            fails(choices)
    return found
