"""From the arguments of a public call to its report, live or from a baseline."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from scratchnet.plumbing.errors import InputError, require, require_known

from ..core.call import Call
from ..core.isolation import isolated
from ..core.limits import require_within_limits
from ..core.precision import PRECISIONS
from ..core.profile import PROFILES
from ..core.report import Report
from . import settings
from .replaying import check_recorded

Accept = str | Iterable[str] | None


def _accept(accept: Accept) -> dict[str, float | None]:
    accepted: dict[str, float | None] = {}
    for item in [accept] if isinstance(accept, str) else accept or ():
        name, _, number = (part.strip() for part in str(item).partition("="))
        try:
            accepted[name] = value = float(number) if number else None
        except ValueError:
            raise InputError(f"{item!r}: expected a number, as in '{name}=0.001'") from None
        require(0 <= (value or 0) < math.inf, f"{item!r}: the number must be finite, and 0 or more")
    return accepted


def make_call(
    name: str, roles: Iterable[str], usual_dtype: Any = "float64", /, *, like: Any, **arguments: Any
) -> Call:
    """`roles` names the arguments that are the user's functions."""
    functions, defaults = {role: arguments.pop(role) for role in roles}, settings.current
    given = {k: v for k, v in arguments.items() if v is not None and not k.startswith("__")}
    for role, function in functions.items():
        require(callable(function), f"{role} must be a function, not {type(function).__name__}")
    for key in given.keys() & {"options", "sizes", "example"}:
        require(isinstance(given[key], Mapping), f"{key}= takes a dict of names and values")
    for key in given.keys() & {"options", "example"}:
        require_within_limits(key, given[key])
    # "float32", np.float32, np.dtype("float32") and torch.float32 all end in the same word.
    dtype = given.pop("dtype", defaults.dtype or usual_dtype)
    dtype = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    require_known(dtype := "float64" if dtype == "float" else dtype, PRECISIONS, "dtype")
    require_known(profile := given.pop("profile", defaults.profile), PROFILES, "profile")
    seed = PROFILES[profile].seed(given.pop("seed", defaults.seed))
    require(hasattr(seed, "__index__") and seed >= 0, f"seed must be a whole number, not {seed!r}")
    device, accept = str(given.pop("device", defaults.device)), _accept(given.pop("accept", None))
    precision, chosen = PRECISIONS[dtype], PROFILES[profile]
    if (digits := accept.get("digits")) is not None:
        require(
            digits >= 3, f"digits={digits:g}: under 3 digits, rounding cannot be told from a fault"
        )
        precision = precision.to_digits(digits)
    return Call(name, functions, like, given, precision, device, accept, int(seed), chosen)


def report_on(call: Call) -> Report:
    started, baseline = time.perf_counter(), settings.current.baseline
    report, key = call.blank_report(), baseline.next_key() if baseline else ""
    with isolated(call.seed):
        if baseline and baseline.replaying:
            check_recorded(call, report, baseline, key)
        else:
            from .live import check_live  # it imports torch, which a replay avoids

            check_live(call, report)
    if baseline and not baseline.replaying and report.tensors:
        from .baselines import recorded

        with isolated(call.seed):
            if entry := recorded(call, report, key):
                baseline.added[key] = entry
    report.seconds = time.perf_counter() - started
    if settings.current.listener:
        settings.current.listener(report)
    return report
