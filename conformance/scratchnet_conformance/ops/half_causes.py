"""Causes for code that is wrong only in half precision."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..core.report import Cause
from ..core.variant import HALF_SUMS
from ..engine.attempt import Attempt, Reference
from ..explain.diagnosis import ENOUGH, Evidence, Symptom
from ..explain.live import LiveCheck
from .long_sums import ABSORBING, LONG, thinned


def _in_float32(evidence: Evidence, attempt: Attempt) -> bool | None:
    """Whether the code then meets half precision's bound. None if it takes no float32."""
    first, wide = attempt.failing[0], evidence.check.widened()
    again = Attempt(attempt.example, attempt.precision)
    again.follow(wide.run(attempt.example), Reference(lambda _: first.expected), None, 0)
    tensor = again.tensors.get(first.wrong[0])
    return None if tensor is None or tensor.status == "not checked" else tensor.status == "ok"


def long_sum(check: LiveCheck, evidence: Evidence) -> Cause | None:
    """It needs many terms: few are right, even if they lie as far apart as the many."""
    axes = [axis for axis, _ in evidence.failure.example.choices["stretch"]]
    wrong = [a for a in evidence.wrong if max(map(_longest, a.example.inputs.values())) >= LONG]
    if axes and len(wrong) < ENOUGH:  # it only just showed, and may more clearly in another way
        others = [{**evidence.failure.example.choices, "kind": kind} for kind in ABSORBING]
        again = map(check.attempt, check.reseeded(others, ENOUGH * len(others)))
        wrong += [attempt for attempt in again if attempt.culprit == evidence.key]
    if not axes or len(wrong) < ENOUGH or not all(a.distance < 1 for a in wrong):
        return None
    for attempt in wrong:
        example, short = attempt.example, {**attempt.example.choices, "stretch": ()}
        few = replace(example, batches=[[*map(thinned, example.upstream)]])
        fewer = replace(few, inputs={name: thinned(x) for name, x in example.inputs.items()})
        loosely = check.under(HALF_SUMS).attempt(example)
        if loosely.failed or not evidence.cured(check.example(short)):
            return None
        if not (evidence.cured(few) or evidence.cured(fewer)):
            return None
    text = f"a long sum along {' or '.join(axes)} is kept in {check.call.dtype}"
    return Cause("half-sum", f"{text}: add it up in float32, or accept 'half_sums'", len(wrong))


def _longest(array: Any) -> int:
    return max(np.shape(array), default=0)


def lost_digits(evidence: Evidence) -> Symptom:
    dtype = evidence.check.call.dtype
    text = "the same numbers are right in float32, so some step depends on the dtype: most often a"
    text += f" running sum, a statistic or a position that is kept in {dtype}"
    return Symptom("lost-precision", text, lambda attempt: _in_float32(evidence, attempt))
