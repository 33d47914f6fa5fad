"""What the three checks share: survey the code, look for conventions, then explain."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from .conventions import Accepted
from .report import Report
from .request import Request
from .search import Space, hypothesize, shrink, sweep
from .trial import Draw, Trial
from .verdict import Survey

SWEPT_SHARE = 0.5  # of the examples; Hypothesis draws the rest


@dataclass
class Examination(ABC):
    request: Request
    device: torch.device
    accepted: Accepted = field(init=False)
    data: str = ""

    def __post_init__(self) -> None:
        self.accepted = self.request.accepted

    @property
    @abstractmethod
    def space(self) -> Space: ...

    @property
    @abstractmethod
    def count(self) -> int:
        """How many examples to try."""

    @abstractmethod
    def trial(self, draw: Draw) -> Trial: ...

    @abstractmethod
    def conventions(self, trial: Trial) -> list[str]:
        """Those that might account for this failure."""

    @abstractmethod
    def explain(self, survey: Survey, report: Report) -> None:
        """Fill in the example, the cause and the snippet."""

    @abstractmethod
    def record(self) -> list[Any]:
        """Cases with torch's answers, for a baseline."""

    @abstractmethod
    def answers_today(self, recorded: Any) -> Any:
        """A recorded case, answered again by the torch that is installed now."""

    def afterthoughts(self) -> list[str]:
        """Notes for code that passed."""
        return []

    def unvaried(self) -> list[str]:
        """Keywords of the user's that are not torch's, and so stayed at their defaults."""
        return []

    def clearest(self, survey: Survey) -> Trial:
        """The failure from which to look for conventions."""
        return survey.telling

    def under(self, accepted: Accepted) -> Self:
        other = copy.copy(self)
        other.accepted = accepted
        return other

    def retry(self, trial: Trial) -> Trial:
        """The same draw, stopped soon after the point where it failed."""
        step = trial.progress[0]
        return self.trial(trial.draw | {"stop": step + 2 if step else None, "hasty": True})

    def swept(self) -> Iterator[Draw]:
        return sweep(self.space, math.ceil(self.count * SWEPT_SHARE), self.request.seed)

    def first_failure(self) -> Trial | None:
        return next((trial for trial in map(self.trial, self.swept()) if trial.failed), None)

    def survey(self) -> Survey:
        """The sweep goes on after a failure, to learn which tensors and inputs it touches."""
        survey = Survey()
        for draw in self.swept():
            survey.add(self.trial(draw))
        if not survey.failures and survey.examples < self.count:
            left, seed = self.count - survey.examples, self.request.seed
            hypothesize(self.space, left, seed, lambda draw: survey.add(self.trial(draw)))
        return survey

    def shrunk(self, trial: Trial) -> Trial:
        def retry(draw: Draw) -> Trial | None:
            smaller = self.trial(draw)
            return smaller if same_failure(trial, smaller) else None

        return shrink(trial, self.space, retry)


def same_failure(one: Trial, other: Trial) -> bool:
    kinds = [
        trial.breakage and (trial.breakage.kind, trial.breakage.stage) for trial in (one, other)
    ]
    return other.failed and kinds[0] == kinds[1] and one.culprit == other.culprit
