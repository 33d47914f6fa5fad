"""One call of a public check, with the run's defaults filled in."""

from dataclasses import dataclass
from typing import Any

from .keywords import Function as Function
from .keywords import function_class, parameters_of
from .precision import Precision
from .profile import Profile
from .report import Report


def _name_of(value: Any) -> str:
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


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
    def first(self) -> Any:
        """The function that takes the inputs and options."""
        return next(iter(self.functions.values()))

    @property
    def subject(self) -> str:
        """Where `like` has no name, the user's code may have one, or at least its arguments."""
        if (name := _name_of(self.like)) != "<lambda>":
            return name
        own = _name_of(function_class(self.first) or self.first)
        if self.name == "check_autograd" and own not in ("<lambda>", "partial"):
            return own
        return f"f({', '.join(parameter.name for parameter in parameters_of(self.like))})"

    @property
    def dtype(self) -> str:
        return self.precision.name

    @property
    def accepted(self) -> list[str]:
        return [k if number is None else f"{k}={number!r}" for k, number in self.accept.items()]

    def blank_report(self) -> Report:
        return Report(self.subject, self.dtype, self.device, self.seed, accept=self.accepted)
