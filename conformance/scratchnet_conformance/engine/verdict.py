"""From a survey to one verdict, and from a failed attempt to the place where it went wrong."""

from dataclasses import replace
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import BreakageKind
from ..core.expected import STAGES, Expected, Key, shares
from ..core.precision import PRECISIONS
from ..core.report import Cause, Element, Place, Report
from ..core.statuses import TensorResult, listed
from .attempt import Attempt, merge
from .check import Plan
from .survey import Survey

PICTURE = (24, 48)
OUTRANKING = ("mutation", "leftover-state", "out-of-bounds", "dtype")  # wrong numbers follow
# Causes that are seen directly, and need no fitting.
SEEN: dict[BreakageKind, Cause] = {
    cause.kind: cause  # type: ignore[misc]
    for cause in (
        Cause("mutation", "an in-place operation on an array that belongs to the caller"),
        Cause(
            "leftover-state", "state left over from the last call, such as a gradient never reset"
        ),
        Cause("out-of-bounds", "a store that no mask keeps inside its tensor, or a wrong stride"),
        Cause("dtype", "a cast that is missing, or an output that is allocated in a fixed dtype"),
        Cause("dropped-batch", "a loop that skips a batch, such as a short last one"),
        Cause("mask", "a mask that is not drawn once, element by element with probability p"),
    )
}


def conclude(survey: Survey, report: Report) -> None:
    report.examples, report.steps, report.curves = survey.examples, survey.steps, survey.curves
    report.tensors = sorted(survey.tensors.values(), key=lambda t: list(STAGES).index(t.stage))
    report.notes += survey.notes
    report.other_subgradient = survey.other_subgradient
    if survey.other_subgradient:
        report.notes.append("at a kink or tie you take a valid subgradient that is not torch's.")
    if survey.torch_side_off:
        report.torch_side_off = True
        report.notes.append(survey.torch_side_off)
    for key in (loose := survey.loose):
        survey.tensors[key].status = "undecided"
    # A loop need not yield its gradients, since its updates answer for them.
    optional = "backward" if survey.steps else None
    unchecked = [
        t.name for t in report.tensors if t.status == "not checked" and t.stage != optional
    ]
    if survey.failures:
        report.verdict = "fault"
    elif biases := survey.biases.found():
        for bias in biases:
            survey.tensors[bias.key].status = "wrong"
        report.verdict, report.headline, report.stage = "fault", biases[0].text, biases[0].key.stage
        report.fails_on = "Each element could be rounding, but rounding does not lean one way."
    elif early := survey.ended_early:
        report.headline = (
            f"torch's own loss is NaN or out of range at step {early.steps + 1} of "
            f"{len(early.example.batches)}, so the rest went unchecked; see that batch"
        )
    elif unchecked:
        report.headline = f"your code gave no {listed(unchecked)}"
    elif loose or not report.tensors:
        names = listed(map(str, loose), 4) or "all"
        report.headline = f"nothing moved, or rounding could hide an error, in {names}"
        report.fails_on = _advice(loose, survey, report) if loose else ""
    else:
        plan = survey.plan or Plan((), {})
        report.covered, report.limits = plan.covered(), [*plan.limits, *survey.limits]
        if (factor := survey.biases.visible()) < 0.1:
            report.covered.append(f"a factor of 1 + {factor:.2g} on any tensor, by averaging")
        report.verdict, report.headline = "pass", coverage(report)


def _advice(loose: list[Key], survey: Survey, report: Report) -> str:
    furthest = max((survey.tensors[key] for key in loose), key=lambda tensor: tensor.error)
    seen = f"The largest error there is {furthest.error:.0e} of its tensor, in {furthest.name}."
    steps = []
    if all(key.stage == "update" for key in loose):
        yielded = all(t.status != "not checked" for t in report.tensors if t.stage == "backward")
        steps += ["raise the rate, so that each weight moves" if yielded else "yield the gradients"]
    elif survey.steps:
        steps += ["start from smaller weights, or use batches that do not saturate the model"]
    else:
        steps += ["give inputs that do not saturate it, or check its layers singly"]
    steps += [f"check in {PRECISIONS[report.dtype].wider}"] * (report.dtype != "float64")
    seen = seen if furthest.error else "No error was seen there."
    return f"{seen} To decide, {'; or '.join(steps)}."


def coverage(report: Report) -> str:
    text = f"{report.steps} steps in " if report.steps else ""
    text += f"{report.examples} example{'s' * (report.examples != 1)}"
    kind = "probes'" if report.bound == "probes" else "worst-case"
    text += f", {report.used:.0%} of the {kind} bound used"
    text += f", errors down to {report.resolution:.0e} visible" * (report.resolution < 1)
    return text + f"; not for {', '.join(report.limits)}" * bool(report.limits)


def folded(reports: list[Report]) -> list[Report]:
    """A @given test makes a report for each example. Here its passes are added up."""
    groups: dict[tuple[str, str], list[Report]] = {}
    for report in (report for report in reports if report.passed):
        groups.setdefault((report.subject, report.dtype), []).append(report)
    totals = []
    for group in groups.values():
        tensors: dict[Any, TensorResult] = {}
        for report in group:
            merge(tensors, {tensor.name: replace(tensor) for tensor in report.tensors})
        counts: Any = {k: sum(vars(r)[k] for r in group) for k in ("examples", "steps", "seconds")}
        notes = list(dict.fromkeys(note for report in group for note in report.notes))
        total = replace(group[0], tensors=[*tensors.values()], notes=notes, **counts)
        totals.append(total)
        total.headline, total.torch_side_off = coverage(total), any(r.torch_side_off for r in group)
    return totals


def worst_element(key: Key, yours: Array, expected: Expected) -> Element | None:
    if yours.shape != expected.value.shape or not yours.size:
        return None
    share = shares(yours, expected)
    index = np.unravel_index(share.argmax(), share.shape)
    picture = np.minimum(share, 1e300).reshape(-1, share.shape[-1] if share.ndim else 1)
    for axis, most in enumerate(PICTURE):
        starts = np.arange(0, picture.shape[axis], -(-picture.shape[axis] // most))
        picture = np.maximum.reduceat(picture, starts, axis)
    mine, torchs, bound = (float(a[index]) for a in (yours, expected.value, expected.bound))
    place = list(map(int, index))
    shape = list(share.shape)
    return Element(str(key), place, mine, torchs, bound, shape, picture.tolist(), expected.probed)


def locate(attempt: Attempt, report: Report) -> None:
    breakage, key = attempt.breakage, attempt.culprit
    if key and not (breakage and breakage.kind in OUTRANKING):
        yours, expected = attempt.pair
        report.step, report.stage = attempt.failing[0].step.number, key.stage
        report.element = worst_element(key, yours, expected)
        report.headline = f"{key} is wrong"
        if yours.shape != expected.value.shape:
            report.headline = f"{key} has shape {yours.shape}; expected {expected.value.shape}"
    elif breakage:
        report.headline, report.stage = breakage.text, breakage.stage
        report.step = attempt.steps + 1 if attempt.steps else None
        report.traceback = breakage.trace
    else:
        report.headline = "; ".join(sorted(convention.text for convention in attempt.needs))
    if report.step is not None:
        report.headline = f"at step {report.step}, {report.headline}"


def name_the_layer(place: Place, report: Report) -> None:
    report.layers, report.stage = place.layers, place.stage
    report.where = f"{place.text} {report.where}".strip()
    if place.layers:
        names = [name or "the model itself" for name in place.layers]
        either = " or ".join(filter(None, [listed(names[:-1]), names[-1]]))
        report.headline += f"; the fault is in the {place.stage} of {either}"


def seen_cause(attempt: Attempt) -> Cause | None:
    """In a run, a breakage after a wrong step may only be a consequence of that."""
    if attempt.breakage is None or (attempt.steps and attempt.failing):
        return None
    return SEEN.get(attempt.breakage.kind)
