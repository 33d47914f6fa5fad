"""Symptoms that narrow a fault down without saying what the slip was. They are tried last."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..core.expected import Expected, agrees, shares
from ..core.report import Cause
from ..engine.attempt import Attempt
from ..explain.diagnosis import ENOUGH, Evidence, Explanation, Symptom


def _reordered(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    values, widest = np.sort(expected.value, None), expected.bound.max()
    # Sorted numbers fit anyway, if the bound is about as wide as the error or as their spacing.
    gaps = np.abs(yours - expected.value).max(), np.ptp(values) / values.size
    return 10 * widest < min(gaps) and agrees(np.sort(yours, None), Expected(values, widest))


def _halves_exchanged(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    return any(agrees(np.roll(yours, n // 2, axis), expected) for axis, n in enumerate(yours.shape))


def _misplaced(axis: int, attempt: Attempt) -> bool:
    """Totals of zero, as a softmax's gradient has, would show nothing."""
    yours, expected = attempt.pair
    slack = np.abs(expected.value) * (yours.shape[axis] * attempt.precision.eps)
    total = Expected(expected.value.sum(axis), (expected.bound + slack).sum(axis))
    return agrees(yours.sum(axis), total) and not agrees(0 * total.value, total)


def _without_zeros(evidence: Evidence, name: str, attempt: Attempt) -> bool:
    inputs = attempt.example.inputs
    filled = np.where(
        inputs[name] == 0,
        np.random.default_rng(0).uniform(0.5, 1, inputs[name].shape),
        inputs[name],
    )
    return evidence.cured(
        replace(attempt.example, inputs=inputs | {name: filled.astype(inputs[name].dtype)})
    )


def _all_alike(evidence: Evidence, name: str, attempt: Attempt) -> bool:
    inputs = attempt.example.inputs | {name: np.ones_like(attempt.example.inputs[name])}
    again = evidence.check.attempt(replace(attempt.example, inputs=inputs))
    key = attempt.failing[0].wrong[0]
    return not again.failed and again.tensors[key].resolution < attempt.precision.decisive


def _threshold(evidence: Evidence) -> Cause | None:
    """Of an op whose result has the shape of its one input."""
    sizes, wrong = [], []
    for attempt in evidence.attempts:
        for comparison in evidence.comparisons(attempt) if evidence.key else ():
            (x,) = attempt.example.inputs.values()
            share = shares(*comparison.pair(evidence.key))  # type: ignore[arg-type]
            sizes += np.abs(x).reshape(share.shape).ravel().tolist()
            wrong += (share > 1).ravel().tolist()
    start = float(np.compress(wrong, sizes).min())
    below = int(np.count_nonzero(np.array(sizes) < start))
    if start < 1 or min(below, sum(wrong)) < 10 * ENOUGH:
        return None
    text = f"only inputs of size {start:.3g} or more are wrong, as when a shortcut starts too soon"
    return Cause("threshold", text, len(evidence.wrong))


def specific(evidence: Evidence) -> Iterator[Explanation]:
    example, key = evidence.failure.example, evidence.failure.failing[0].wrong[0]
    if key.name in example.updated:
        yield Symptom("running-statistics", f"{key} is not updated as torch does it", bool)
    text = f"{key} has the right numbers in the wrong order"
    yield Symptom("swapped", f"the two halves of {key} are exchanged", _halves_exchanged)
    yield Symptom("memory-order", text, _reordered)
    reals = [name for name, array in example.inputs.items() if array.dtype.kind == "f"]
    for name in (name for name in reals if not example.inputs[name].all()):
        text = f"an exact zero in {name} is mishandled: with other numbers there all is right"
        yield Symptom("zeros", text, partial(_without_zeros, evidence, name))
    if not example.ordinary:
        yield _threshold
    # Only for a scale. A matrix of ones makes so much alike that it cures faults far from it.
    scales = [name for name in reals[1:] if example.inputs[name].ndim == 1 and len(reals) < 4]
    for name in (name for name in scales if name != key.name and key.stage == "backward"):
        text = f"the backward applies {name} wrongly: all is right when {name} is all ones"
        yield Symptom("wrong-argument", text, partial(_all_alike, evidence, name))


def vague(evidence: Evidence) -> Iterator[Explanation]:
    failure, key = evidence.failure, evidence.failure.failing[0].wrong[0]
    for axis in range(failure.pair[0].ndim) if key.stage == "backward" else ():
        text = f"shares of {key} are misplaced along axis {axis}, though their totals are right"
        yield Symptom("wrong-axis", text, partial(_misplaced, axis))
