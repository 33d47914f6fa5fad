"""The result of a check. Terminal text, JSON and the HTML page are all views of it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from scratchnet.plumbing.text import jsonable, printable

from .expected import Stage
from .statuses import TensorResult, status_lines

Verdict = Literal["pass", "convention", "fault", "undecided"]
CauseKind = Literal[
    "factor", "size-factor", "clipping", "transpose", "swapped", "ignored-upstream",
    "ignored-option", "misused-option", "wrong-axis", "wrong-argument", "wrong-function",
    "missing-term", "eps", "running-statistics", "stale-weights", "step-count", "decay",
    "momentum", "memory-order", "integer", "lost-precision", "overflow", "option", "labels",
    "dropped-batch", "mutation", "leftover-state", "shape", "mask", "kink", "ties",
    "repeated-indices", "block", "rank", "broadcasting", "schedule", "accumulation", "zeros",
    "threshold", "indexing", "convention", "out-of-bounds", "unwritten", "needs-input-grad",
    "dtype", "half-sum",
]  # fmt: skip


@dataclass
class Element:
    """The worst element of the first wrong tensor."""

    tensor: str
    index: list[int]
    yours: float
    torch: float
    bound: float
    shape: list[int]
    picture: list[list[float]]  # share of the bound used, with the tensor folded to two axes
    probed: bool = False


@dataclass
class Cause:
    kind: CauseKind
    text: str
    fits: int = 0  # the fresh examples that it was tried on, all of which it fits
    stage: Stage | None = None  # where the fault lies, if the wrong tensor does not tell


@dataclass(frozen=True)
class Place:
    """Where in a model a fault lies."""

    layers: list[str]  # those that it may be in, the likeliest first
    stage: Stage | Literal["forward or backward"]
    text: str  # what shows it
    cause: Cause | None = None


@dataclass
class Report:
    subject: str
    dtype: str
    device: str
    seed: int
    verdict: Verdict = "undecided"
    headline: str = ""
    tensors: list[TensorResult] = field(default_factory=list)
    examples: int = 0
    steps: int = 0
    data: str = ""  # the images that a milestone was trained on
    seconds: float = 0.0
    accept: list[str] = field(default_factory=list)  # the conventions in force, given or found
    step: int | None = None  # the first wrong one, counted from 1
    stage: Stage | Literal["forward or backward", "backward or update"] | None = None
    layers: list[str] = field(default_factory=list)  # that may be at fault, the likeliest first
    covered: list[str] = field(default_factory=list)  # sizes, features and options that were tried
    limits: list[str] = field(default_factory=list)  # what the code does not set out to support
    fails_on: str = ""
    example: dict[str, str] = field(default_factory=dict)
    element: Element | None = None
    where: str = ""  # in the tensor, and among sizes and options
    witness: str = ""
    cause: Cause | None = None
    traceback: str = ""
    snippet: str = ""
    notes: list[str] = field(default_factory=list)
    other_subgradient: bool = False
    torch_side_off: bool = False
    curves: dict[str, list[float]] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def layer(self) -> str | None:
        return self.layers[0] if self.layers else None

    @property
    def bound(self) -> Literal["worst case", "probes"]:
        """Which kind decided."""
        deciding = [tensor for tensor in self.tensors if tensor.status == "wrong"] or self.tensors
        return "probes" if any(tensor.probed for tensor in deciding) else "worst case"

    @property
    def used(self) -> float:
        return max((tensor.used for tensor in self.tensors), default=0.0)

    @property
    def resolution(self) -> float:
        return coarsest([tensor.resolution for tensor in self.tensors])

    def as_dict(self) -> dict[str, Any]:
        facts = asdict(self) | {"used": self.used, "resolution": self.resolution}
        facts |= {"layer": self.layer, "bound": self.bound}
        return jsonable(facts | {"text": str(self)})  # type: ignore[no-any-return]

    def __str__(self) -> str:
        head = f"{self.verdict.upper()}  {self.subject} ({self.dtype}): {self.headline}"
        return "\n  ".join([printable(head), *map(printable, self._body())])

    def _body(self) -> list[str]:
        lines = [*status_lines(self.tensors), self.fails_on]
        lines += [f"Covered: {'; '.join(self.covered)}."] if self.covered else []
        shown = [f"{name} = {value}" for name, value in self.example.items()]
        lines += ["   ".join(shown)] if sum(map(len, shown)) < 90 else shown
        if worst := self.element:
            place = f"[{', '.join(map(str, worst.index))}]" if worst.index else ""
            lines.append(
                f"{worst.tensor}{place}: yours {worst.yours!r}, torch {worst.torch!r}, "
                f"rounding allows {worst.bound:.1g} {'by probes' if worst.probed else 'at worst'}"
            )
        lines += [*self.traceback.splitlines(), self.where, self.witness]
        if self.cause:
            fits = f" (fits {self.cause.fits} of {self.cause.fits} fresh examples)"
            lines.append(f"Likely cause: {self.cause.text}{fits if self.cause.fits else ''}.")
        elif self.verdict == "fault" and self.element:
            lines.append("No known explanation fits.")
        lines += [f"Note: {note}" for note in self.notes]
        if self.snippet:
            lines += ["Reproduce:", *(f"  {line}" for line in self.snippet.splitlines())]
        return [line for line in lines if line]


class Mismatch(AssertionError):
    """A check did not pass. The text is the explanation, and `report` has the facts."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class Undecidable(Exception):
    """The torch side cannot be given a bound. The text says why."""


def coarsest(resolutions: list[float]) -> float:
    """A tensor that is always zero has no relative resolution, and is left out."""
    return max(filter(math.isfinite, resolutions), default=math.inf)
