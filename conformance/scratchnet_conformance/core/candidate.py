"""Calling the user's code, and what one step of it gives."""

import dis
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError

from .arrays import cast, to_numpy
from .example import Example
from .expected import Results, Stage
from .variant import PROMOTION, Variants

RAISE = dis.opmap["RAISE_VARARGS"]
BINDING = r"\(\) (missing \d|takes|got (an unexpected|multiple))"  # as Python words it
CALLED = {
    "forward": "It gets the inputs in order; shapes= sets how many, and options= adds keywords",
    "backward": "It gets (upstream, cache); elementwise(), loss() and layer() adapt other styles",
    "make": "It gets the list of parameters, then keywords; per_tensor() adapts other styles",
    "step": "It gets the list of gradients; wrap it in a function that supplies the rest",
    "train": "It gets (params, batches)",
}
BreakageKind = Literal[
    "exception", "contract", "mutation", "leftover-state", "dropped-batch", "mask", "drift",
    "out-of-bounds", "dtype",
]  # fmt: skip


@dataclass(frozen=True)
class Step:
    number: int | None  # counted from 1. An op has one step, with no number
    results: Results = field(default_factory=dict)
    before: dict[str, Array] = field(default_factory=dict)  # the parameters, in a run
    after: dict[str, Array] = field(default_factory=dict)
    repeated: Results = field(default_factory=dict)  # from a second backward on the same cache
    kept: Array | None = None  # where the candidate draws a mask
    needs: Variants = ()  # conventions that it was seen to follow
    notes: tuple[str, ...] = ()
    outputs: dict[str, list[Array]] = field(default_factory=dict)  # of layers, one for each call


class Breakage(Exception):
    """The user's code went wrong in a way that is not a wrong number."""

    def __init__(self, kind: BreakageKind, text: str, stage: Stage, trace: str = "") -> None:
        super().__init__(text)
        self.kind, self.text, self.stage, self.trace = kind, text, stage, trace
        self.refusal = False  # the code's own raise or assert statement


class Crash(Exception):
    """The user's code took its device down, so that no other example can be run."""

    def __init__(self, example: Example, breakage: Breakage) -> None:
        super().__init__(breakage.text)
        self.example, self.breakage = example, breakage


class AdapterError(InputError):
    """An adapter was set up wrongly, which is no fault of the code that it wraps."""


class Remedy(NamedTuple):
    """Another way for an adapter to run the code. If that passes, this is the cause."""

    kind: Any
    text: str
    forward: Any


def misfit(what: str, value: Any, expected: object) -> AdapterError:
    """Code of another form than the check takes, whatever its numbers."""
    return AdapterError(unexpected(what, value, expected, "forward").text)


def _on_purpose(error: Exception) -> bool:
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    library = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    return (
        library not in ("numpy", "torch") and last.tb_frame.f_code.co_code[last.tb_lasti] == RAISE
    )


def invoke(what: str, stage: Stage, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except AdapterError:
        raise
    except Exception as error:
        trace = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent.parent)
        trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(ours)]
        if not trace.stack and isinstance(error, TypeError) and re.search(BINDING, str(error)):
            text = f"your {what} could not be called: {error}. {CALLED[what]}"
            raise AdapterError(text) from None
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        text = f"your {what} raised {summary}"
        breakage = Breakage("exception", text, stage, "".join(trace.format()))
        breakage.refusal = _on_purpose(error)
        raise breakage from None


def unexpected(what: str, value: Any, expected: object, stage: Stage) -> Breakage:
    found = "None" if value is None else f"a {type(value).__name__}"
    if hasattr(value, "shape"):
        found = f"an array of shape {tuple(value.shape)}"
    elif isinstance(value, (tuple, list, dict)):
        found += f" of {len(value)}"
    return Breakage("contract", f"{what} {found}; expected {expected}", stage)


def snapshot(value: Any, what: object, stage: Stage, dtype: str) -> Array:
    """Python numbers take `dtype`."""
    if (array := to_numpy(value)) is None:
        raise unexpected(f"{what} is", value, "an array", stage)
    return array if hasattr(value, "dtype") else cast(array.astype(float), dtype)


def promotion(arrays: Iterable[Array], dtype: str) -> Variants:
    return (PROMOTION,) * (dtype != "float64" and any(a.dtype == "float64" for a in arrays))
