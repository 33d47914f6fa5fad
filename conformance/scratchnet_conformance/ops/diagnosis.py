"""Turns the failures of an op into a report: small example, second witness, cause and snippet."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scratchnet.ops import Array

from ..answers import Results, worst_element
from ..examination import same_failure
from ..report import Cause, Report
from ..snippets import MOST_SPELT_OUT, literal, show, snippet
from ..trial import Breakage, Trial
from ..verdict import Survey, locate, observed_cause, ordinary
from .candidate import Case, output_names
from .causes import Inquiry
from .fill import KINKS

if TYPE_CHECKING:
    from .exam import Exam

FREE_KINDS = ("real", "root", "constant")  # inputs that stay valid whatever their values


def _significant(digits: int) -> Callable[[Array], Array]:
    return np.vectorize(lambda value: float(f"{value:.{digits}g}"), otypes=[float])


def _simpler(array: Array, free: bool) -> Iterator[Array]:
    changes: list[Callable[[Array], Array]] = [np.zeros_like, np.ones_like, np.sign, np.round]
    for change in [*changes * free, _significant(1), _significant(2), _significant(4)]:
        yield np.asarray(change(array) + 0.0, array.dtype)


def _simplified(exam: "Exam", trial: Trial) -> Trial:
    """Each array becomes the plainest numbers that still show the same failure."""

    def finite(one: Trial) -> bool:
        return not one.moments or bool(np.isfinite(one.moments[0].yours[one.culprit or ""]).all())

    def first_that_fails(cases: Iterator[Case]) -> Trial:
        others = (exam.judge(case, trial.draw) for case in cases)
        alike = (t for t in others if same_failure(trial, t) and finite(t) == finite(trial))
        return next(alike, trial)

    if exam.accepted.keys() & {"probabilities", "gradient_for_logits"}:
        return trial  # rounding would break the rows' sum of 1
    for index, g in enumerate(trial.case.upstream):
        before, after = trial.case.upstream[:index], trial.case.upstream[index + 1 :]
        plainer: Iterator[Array] = (simple for simple in _simpler(g, True) if simple.any())
        trial = first_that_fails(
            replace(trial.case, upstream=[*before, s, *after]) for s in plainer
        )
    for item in exam.problem.inputs:
        case, array = trial.case, trial.case.inputs[item.name]
        if array.dtype.kind == "f":
            plainer = _simpler(array, item.kind in FREE_KINDS)
            trial = first_that_fails(
                replace(case, inputs=case.inputs | {item.name: s}) for s in plainer
            )
    return trial


def _slope(exam: "Exam", case: Case, name: str, index: tuple[int, ...], step: float) -> float:
    def weighted_output(shift: float) -> float:
        inputs = {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in case.inputs.items()}
        inputs[name][index] += shift
        outputs: Results = {}
        exam.candidate.forward(replace(case, inputs=inputs), outputs)
        names = output_names(len(case.upstream))
        return sum(float((outputs[n] * g).sum()) for n, g in zip(names, case.upstream))

    return (weighted_output(step) - weighted_output(-step)) / (2 * step)


def _witness(exam: "Exam", trial: Trial) -> str:
    """Whose side finite differences of the user's own forward take."""
    moment = trial.moments[0]
    name = next((name for name in moment.wrong if name.startswith("grad ")), "")
    worst = worst_element(name, moment.yours[name], moment.answers[name]) if name else None
    if worst is None or trial.case.drop_rate is not None:
        return ""
    where = name.removeprefix("grad "), tuple(worst.index)
    step = float(np.finfo(exam.request.dtype).eps) ** (1 / 3)
    try:
        slope, check = (_slope(exam, trial.case, *where, size) for size in (step, 3 * step))
    except (Breakage, ValueError):
        return ""
    mine, torchs, noise = abs(slope - worst.yours), abs(slope - worst.torch), abs(slope - check)
    if torchs + noise < mine / 4 or (np.isnan(mine) and torchs <= 4 * noise):
        return "Finite differences of your own forward agree with torch."
    if mine + noise < torchs / 4:
        return (
            "Finite differences of your own forward agree with your backward: look at the forward."
        )
    if 4 * noise < min(mine, torchs):
        return "Finite differences of your own forward agree with neither your backward nor torch."
    return "Finite differences are too coarse here to take a side."


def _fails_on(survey: Survey) -> str:
    regimes = list(dict.fromkeys(trial.draw["regime"] for trial in survey.failures))
    if "ordinary" in regimes:
        return "It fails on ordinary inputs."
    where = "at kinks or ties" if set(regimes) <= set(KINKS) else "at extremes or special inputs"
    names = ", ".join("Hypothesis's raw arrays" if name == "raw" else name for name in regimes[:5])
    return f"Ordinary inputs pass. It fails only {where}: {names}."


def _spelt_out(case: Case) -> bool:
    return case.size <= MOST_SPELT_OUT and case.drop_rate is None


def example_of(case: Case) -> dict[str, Any]:
    upstream = case.upstream[0] if len(case.upstream) == 1 else tuple(case.upstream)
    options = {name: case.options[name] for name in case.passed}
    return (
        case.inputs | options | {"upstream": upstream} | ({"view": case.view} if case.view else {})
    )


def diagnose(exam: "Exam", survey: Survey, report: Report) -> None:
    trial = found = survey.telling
    case: Case = trial.case
    if not exam.example:
        report.fails_on = _fails_on(survey)
        smaller = exam.shrunk(trial)
        trial = _simplified(exam, smaller) if _spelt_out(smaller.case) else smaller
    locate(trial, report)
    if found.moments:
        report.witness = _witness(exam, found) if ordinary(found) else _witness(exam, trial)
    report.cause = observed_cause(found)
    if report.cause and case.drop_rate is not None and report.cause.kind == "leftover-state":
        report.cause = Cause("mask", "the backward draws a mask of its own, or keeps old state")
    contract = found.breakage and found.breakage.kind == "contract" and not found.moments
    if not (report.cause or exam.example or contract) and (found.moments or found.breakage):
        report.cause = Inquiry(exam, found, survey.failures).cause()
    example = example_of(trial.case)
    report.example = {name: show(value) for name, value in example.items()}
    for name in exam.problem.pinned:
        example.pop(name, None)
    report.snippet = snippet(
        exam.request, exam.accepted, example=literal(example) if _spelt_out(trial.case) else None
    )
