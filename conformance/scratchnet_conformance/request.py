"""One call of a public check, with the run's defaults filled in."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from scratchnet.errors import require, require_known

from . import conventions, settings
from .conventions import Accepted


@dataclass(frozen=True)
class Request:
    check: str
    functions: dict[str, Callable[..., Any]]  # the user's, by role
    like: Any
    details: dict[str, Any]  # the arguments that only this kind of check takes
    dtype: str
    device: str
    accepted: Accepted
    seed: int
    profile: settings.Profile

    @property
    def subject(self) -> str:
        like = self.like
        return like if isinstance(like, str) else getattr(like, "__name__", type(like).__name__)


def make_request(
    check: str,
    functions: dict[str, Any],
    like: Any,
    details: dict[str, Any],
    dtype: Any,
    device: Any,
    accept: str | Iterable[str] | None,
    seed: int | None,
    profile: str | None,
) -> Request:
    for role, function in functions.items():
        require(callable(function), f"{role} must be a function, not {type(function).__name__}")
    for name in ("options", "sizes", "example"):
        value = details.get(name)
        require(
            value is None or isinstance(value, Mapping), f"{name}= takes a dict of names and values"
        )
    defaults = settings.current
    # "float32", np.float32, np.dtype("float32") and torch.float32 all end in the same word.
    spelt = getattr(dtype, "__name__", None) or str(dtype or defaults.dtype).rpartition(".")[2]
    spelt = "float64" if spelt == "float" else spelt
    require_known(spelt, settings.DTYPES, "dtype")
    require_known(profile := profile or defaults.profile, settings.PROFILES, "profile")
    chosen = settings.PROFILES[profile]
    seed = chosen.seed(defaults.seed if seed is None else seed)
    require(hasattr(seed, "__index__") and seed >= 0, f"seed must be a whole number, not {seed!r}")
    accepted = conventions.parse(accept or ())
    given = {name: value for name, value in details.items() if value is not None}
    device = str(device or defaults.device)
    return Request(check, functions, like, given, spelt, device, accepted, int(seed), chosen)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a ufunc or other built-in
        return []


def declared(function: Callable[..., Any], after: int) -> dict[str, Any]:
    """The keywords that a function names after its first `after` arguments, with defaults."""
    return {
        parameter.name: parameter.default
        for index, parameter in enumerate(parameters_of(function))
        if parameter.kind is parameter.KEYWORD_ONLY
        or (index >= after and parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
    }


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters_of(function))
