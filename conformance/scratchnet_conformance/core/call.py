"""One call of a public check, with the run's defaults filled in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .precision import Precision
from .profile import Profile
from .report import Report

Function = Callable[..., Any]


@dataclass(frozen=True)
class Call:
    name: str  # of the public function
    functions: dict[str, Function]  # the user's, by role
    like: Any
    details: dict[str, Any]  # the arguments that only this kind of check takes
    precision: Precision
    device: str
    accept: dict[str, float | None]  # names of conventions, with their numbers
    seed: int
    profile: Profile

    @property
    def subject(self) -> str:
        like = self.like
        return like if isinstance(like, str) else getattr(like, "__name__", type(like).__name__)

    @property
    def dtype(self) -> str:
        return self.precision.name

    @property
    def accepted(self) -> list[str]:
        return [k if number is None else f"{k}={number!r}" for k, number in self.accept.items()]

    def blank_report(self) -> Report:
        return Report(self.subject, self.dtype, self.device, self.seed, accept=self.accepted)
