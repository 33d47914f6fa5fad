"""Runs the user's forward and backward on one case and judges the results. Needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..answers import Answer, Answers, Results, agrees
from ..conventions import Accepted
from ..layout import Layout
from ..request import Request
from ..trial import Breakage, Trial, call, describe, snapshot

# A sound mask is this surprising, in nats, less than once in 10¹² examples.
SURPRISE = 30.0


@dataclass
class Case:
    """One example, in torch's layout."""

    inputs: dict[str, Array]
    options: dict[str, Any]  # for the torch side; arrays among them
    passed: list[str]  # the options that the forward takes
    learns: list[str]  # the inputs that get a gradient
    parameters: list[str]
    upstream: list[Array] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)  # options that the forward updates in place
    integers: list[str] = field(default_factory=list)  # handed over as int64, not as floats
    classes: int = 0
    drop_rate: float | None = None
    view: str = ""  # "columns" or "strided": how the arrays lie in memory
    regime: str = "ordinary"
    seed: int = 0

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    def role(self, name: str) -> str:
        return "parameter" if name in self.parameters else "data"


def output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output {number + 1}" for number in range(count)]


def _viewed(array: Array, view: str) -> Array:
    if view == "columns" and array.ndim > 1:
        return np.asfortranarray(array)
    if view and array.ndim:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    return array


def _surprise(hits: float, count: int, chance: float) -> float:
    """Chernoff's exponent for a binomial count."""
    pairs = ((hits, chance * count), (count - hits, (1 - chance) * count))
    return sum(seen * math.log(seen / max(expected, 1e-300)) for seen, expected in pairs if seen)


def _check_mask(kept: Array, rate: float) -> None:
    if _surprise(kept.size - kept.sum(), kept.size, rate) > SURPRISE:
        text = f"{1 - kept.mean():.0%} of {kept.size:,} elements were dropped; expected {rate:.0%}"
        raise Breakage("mask", text, "forward")
    for axis, length in enumerate(kept.shape):
        same = kept.take(range(0, length - 1, 2), axis) == kept.take(range(1, length, 2), axis)
        if _surprise(same.sum(), same.size, rate**2 + (1 - rate) ** 2) > SURPRISE:
            raise Breakage("mask", f"the mask repeats along axis {axis}", "forward")


def _same_tied_totals(yours: Array, strict: Answer, x: Array) -> bool:
    """However tied maxima share a gradient, together they get all of it, once."""
    groups = np.unique(x, return_inverse=True)[1].ravel()
    slack = strict.bound + np.abs(yours) * (np.spacing(np.ones((), yours.dtype)) * yours.size)
    mine, value, bound = (np.bincount(groups, a.ravel()) for a in (yours, strict.value, slack))
    return agrees(mine, Answer(value, bound, strict.stage))


# The answers that allow any valid subgradient, and the inputs in which only ties are at issue.
Lenient = tuple[Answers, list[str]]


class Candidate:
    def __init__(self, request: Request, accepted: Accepted) -> None:
        self.forward_function, self.backward_function = request.functions.values()
        self.dtype, self.layout = request.dtype, Layout(accepted)
        self.accepted = accepted

    def _give(self, case: Case, name: str, array: Array) -> Array:
        if case.classes and array.dtype.kind == "i":
            return self.layout.give_labels(array, case.classes, self.dtype)
        array = array.astype(np.int64) if name in case.integers else array
        return _viewed(self.layout.give(array, case.role(name)), case.view)

    def _take(self, value: Any, name: str, stage: str, role: str, axes: int) -> Array:
        return self.layout.take(snapshot(value, name, stage, self.dtype), role, axes)

    def forward(self, case: Case, yours: Results) -> tuple[Any, dict[str, tuple[Array, bytes]]]:
        """Returns the cache, and each array that was lent with what it held."""
        arrays = {name: self._give(case, name, array) for name, array in case.inputs.items()}
        keywords = {name: case.options.get(name) for name in case.passed}
        extras = {k: self._give(case, k, v) for k, v in keywords.items() if type(v) is np.ndarray}
        lent = {k: (v, v.tobytes()) for k, v in (arrays | extras).items() if k not in case.updated}
        function = self.forward_function
        returned = call("forward", "forward", function, *arrays.values(), **keywords | extras)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            text = f"your forward returned {describe(returned)}; expected (output, cache)"
            text += ". elementwise(), loss() and layer() adapt other styles"
            raise Breakage("contract", text, "forward")
        count = len(case.upstream)
        outputs = returned[0] if count > 1 else [returned[0]]
        if not isinstance(outputs, (tuple, list)) or len(outputs) != count:
            text = f"your forward's output is {describe(outputs)}; expected a tuple of {count}"
            raise Breakage("contract", text, "forward")
        for name, output, g in zip(output_names(count), outputs, case.upstream):
            yours[name] = self._take(output, name, "forward", "data", g.ndim)
        for name in case.updated:
            yours[name] = self._take(extras[name], name, "forward", case.role(name), 1)
        return returned[1], lent

    def _backward(self, case: Case, cache: Any, lent: dict[str, tuple[Array, bytes]]) -> Results:
        upstream = [self._give(case, "upstream", g) for g in case.upstream]
        lent |= {f"upstream{' ' * i}": (g, g.tobytes()) for i, g in enumerate(upstream)}
        given = tuple(g if g.ndim else g[()] for g in upstream)
        function = self.backward_function
        returned = call("backward", "backward", function, given if given[1:] else given[0], cache)
        gradients = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(gradients) == len(case.inputs) != len(case.learns):
            gradients = [g for g, name in zip(gradients, case.inputs) if name in case.learns]
        if len(gradients) != len(case.learns) or returned is None:
            expected = ", ".join(f"grad {name}" for name in case.learns)
            text = f"your backward returned {describe(returned)}; expected ({expected})"
            raise Breakage("contract", text, "backward")
        return {
            f"grad {name}": self._take(
                gradient, f"grad {name}", "backward", case.role(name), case.inputs[name].ndim
            )
            for name, gradient in zip(case.learns, gradients)
            if gradient is not None
        }

    def _run(self, case: Case, answers: Answers, yours: Results, trial: Trial) -> None:
        def edits(stage: str) -> Breakage | None:
            names = (name for name, (array, held) in lent.items() if array.tobytes() != held)
            name = next(names, "").strip()
            return Breakage("mutation", f"your {stage} edits {name}", stage) if name else None

        cache, lent = self.forward(case, yours)
        trial.breakage = edits("forward")
        if any(array.shape != answers[name].value.shape for name, array in yours.items()):
            return
        yours |= self._backward(case, cache, lent)
        trial.breakage = trial.breakage or edits("backward")
        try:
            again = {} if trial.breakage else self._backward(case, cache, {})
        except Breakage:
            trial.notes.append("a second backward on one cache raises, so it was not compared.")
            return
        for name, second in again.items():
            first, bound = yours.get(name, second), answers[name].bound
            differs = first.shape == bound.shape and first.tobytes() != second.tobytes()
            if differs and not agrees(second, Answer(first, 2 * bound, "backward")):
                text = f"a second backward gives another {name}"
                raise Breakage("leftover-state", text, "backward")

    def trial(self, case: Case, answers: Answers, lenient: Callable[[], Lenient | None]) -> Trial:
        trial = Trial(case, self.dtype)
        yours: Results = {}
        try:
            self._run(case, answers, yours, trial)
        except Breakage as breakage:
            trial.breakage = trial.breakage or breakage
        kept = yours["output"] != 0 if case.drop_rate is not None and yours else None
        if case.drop_rate is not None and kept is not None and kept.shape == case.upstream[0].shape:
            answers = {name: replace(a, value=a.value * kept) for name, a in answers.items()}
            try:
                _check_mask(kept, case.drop_rate)
            except Breakage as breakage:
                trial.breakage = trial.breakage or breakage
        trial.note_dtypes(() if case.integers else yours.values(), self.accepted)
        if trial.judge(yours, answers).wrong and case.drop_rate is None and (found := lenient()):
            wider, tied = found
            for name in tied:
                mine, strict = yours.get(f"grad {name}", np.empty(0)), answers[f"grad {name}"]
                comparable = mine.shape == strict.value.shape
                if comparable and not _same_tied_totals(mine, strict, case.inputs[name]):
                    wider = wider | {f"grad {name}": strict}
            wrong = trial.moments[0].wrong
            excused = {name: wider[name] for name in wrong if agrees(yours[name], wider[name])}
            if excused:
                trial = replace(trial, tensors={}, moments=[], other_subgradient=True)
                trial.judge(yours, answers | excused)
        return trial
