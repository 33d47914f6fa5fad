"""One example or one run of the user's code, judged."""

import math
import traceback
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet.errors import InputError
from scratchnet.ops import Array

from .answers import Answer, Answers, Outcome, Results, compare
from .report import TensorResult

Draw = dict[str, Any]
STAGES = ("forward", "backward", "update")
EVIDENCE_STEPS = 12  # how far a run goes on after its first wrong step


class Breakage(Exception):
    """The user's code went wrong in a way that is not a wrong number."""

    def __init__(self, kind: str, text: str, stage: str, trace: str = "") -> None:
        super().__init__(text)
        self.kind, self.text, self.stage, self.trace = kind, text, stage, trace


class AdapterError(InputError):
    """An adapter was set up wrongly, which is no fault of the code that it wraps."""


def call(what: str, stage: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except AdapterError:
        raise
    except Exception as error:
        trace = traceback.TracebackException.from_exception(error)
        here = str(Path(__file__).parent)
        trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(here)]
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        text = f"your {what} raised {summary}"
        raise Breakage("exception", text, stage, "".join(trace.format())) from None


def describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list, dict)):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def snapshot(value: Any, what: str, stage: str, dtype: str) -> Array:
    """A private NumPy copy, also of a CuPy array or CUDA tensor. Python numbers take `dtype`."""
    if not isinstance(value, (np.ndarray, np.generic)) and hasattr(value, "__dlpack__"):
        value = np.from_dlpack(
            value.detach().cpu() if hasattr(value, "detach") else value, device="cpu"
        )
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise Breakage("contract", f"{what} is {describe(value)}; expected an array", stage)
    return array if hasattr(value, "dtype") else array.astype(dtype)


class Moment(NamedTuple):
    step: int | None
    yours: Results
    answers: Answers
    outcomes: dict[str, Outcome]

    @property
    def wrong(self) -> list[str]:
        return [name for name, outcome in self.outcomes.items() if outcome.wrong]


def merge(into: dict[str, TensorResult], tensors: Iterable[TensorResult]) -> None:
    for tensor in tensors:
        total = into.setdefault(tensor.name, TensorResult(tensor.name, tensor.stage))
        if total.status != "wrong" and tensor.status != "not checked":
            total.status = tensor.status
        total.used = max(total.used, tensor.used)
        total.resolution = min(total.resolution, tensor.resolution)
        total.decisive += tensor.decisive


def _surely_zero(answer: Answer, neighbours: Answers, useful: float) -> bool:
    """Some gradients are zero by symmetry. They are judged against the others of their stage."""
    if not np.isfinite(answer.value).all():
        return False
    sizes = [np.abs(n.value).max(initial=0) for n in neighbours.values() if n.stage == answer.stage]
    scale = np.fmax.reduce(sizes)
    if answer.stage == "update" and not scale:
        return False  # a step in which nothing moved checks nothing
    return bool(answer.bound.max(initial=0) <= useful * (scale or 1.0))


@dataclass
class Trial:
    case: Any
    dtype: str
    draw: Draw = field(default_factory=dict)
    tensors: dict[str, TensorResult] = field(default_factory=dict)
    moments: list[Moment] = field(default_factory=list)  # from the first wrong one on
    last: Moment | None = None
    steps: int = 0
    breakage: Breakage | None = None
    promoted: bool = False  # float32 came back as float64, and that was not accepted
    other_subgradient: bool = False
    torch_side_off: str = ""
    notes: list[str] = field(default_factory=list)
    curves: dict[str, list[float]] = field(default_factory=dict)

    def judge(self, yours: Results, answers: Answers, step: int | None = None) -> Moment:
        outcomes = {name: compare(yours[name], answers[name]) for name in answers if name in yours}
        self.last = moment = Moment(step, yours, answers, outcomes)
        # A bound decides something once it pins down a quarter of the digits.
        useful = float(np.finfo(self.dtype).eps) ** 0.25
        results = []
        for name, answer in answers.items():
            results.append(result := TensorResult(name, answer.stage))
            if outcome := outcomes.get(name):
                result.status = "wrong" if outcome.wrong else "ok"
                result.used, result.resolution = outcome
                result.decisive = outcome.resolution <= useful or (
                    math.isinf(outcome.resolution) and _surely_zero(answer, answers, useful)
                )
        merge(self.tensors, results)
        self.steps += step is not None
        if self.moments or moment.wrong:
            self.moments.append(moment)
        return moment

    def drop_arrays(self) -> None:
        """Keeps which tensors were wrong, and where in the flow."""
        nothing = Answer(np.empty(0), np.empty(0), "")
        self.moments = [
            moment._replace(yours={}, answers=dict.fromkeys(moment.answers, nothing))
            for moment in self.moments[:1]
        ]
        self.case = self.last = None

    def note_dtypes(self, arrays: Iterable[Array], accepted: Container[str]) -> None:
        if self.dtype == "float32" and "float64_promotion" not in accepted:
            self.promoted |= any(array.dtype == "float64" for array in arrays)

    @property
    def seen_enough(self) -> bool:
        """A draw may set a last step, or be hasty. Past a NaN there is nothing more to learn."""
        evidence = 0 if self.draw.get("hasty") else EVIDENCE_STEPS
        if len(self.moments) > evidence or self.steps == self.draw.get("stop"):
            return True
        latest = self.moments[-1].yours.values() if self.moments else ()
        return not all(np.isfinite(array).all() for array in latest)

    @property
    def failed(self) -> bool:
        return bool(self.moments or self.breakage or self.promoted)

    @property
    def culprit(self) -> str | None:
        """The first wrong tensor."""
        return self.moments[0].wrong[0] if self.moments else None

    @property
    def progress(self) -> tuple[float, float]:
        """How far the code got before it went wrong: the step, then the place within it."""
        if self.moments:
            first = self.moments[0]
            return first.step or 0, list(first.answers).index(first.wrong[0])
        if self.breakage:
            step = self.steps + 1 if self.steps else 0
            return step, -1 if self.breakage.stage == "forward" or step else 0.5
        return math.inf, 0 if self.promoted else 1

    @property
    def distance(self) -> float:
        """How far off the first wrong tensor is, relative to its size."""
        if not self.moments:
            return math.inf if self.breakage else 0.0
        first = self.moments[0]
        yours, value = first.yours[first.wrong[0]], first.answers[first.wrong[0]].value
        if yours.shape != value.shape:
            return math.inf
        distance = np.abs(yours - value).max() / (np.abs(value).max() + np.abs(yours).max())
        return float(distance) if np.isfinite(distance) else math.inf
