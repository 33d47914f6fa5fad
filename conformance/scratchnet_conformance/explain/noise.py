"""Errors that are rounding, though of a narrower float type than the one that is checked."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.expected import distance, relative_error, shares
from ..core.precision import FLOAT32, FLOAT64
from ..core.report import Cause
from .diagnosis import ENOUGH, Evidence
from .factors import Sample, samples_of

HALF = (1e-5, 1e-2)  # the typical errors of float16 and bfloat16 lie between


def _cosines(pairs: Iterable[tuple[Array, Array]]) -> list[float]:
    alike = ((a.ravel(), b.ravel()) for a, b in pairs if a.shape == b.shape and a.any() and b.any())
    return [a @ b / (np.linalg.norm(a) * np.linalg.norm(b)) for a, b in alike]


def _systematic(samples: Sequence[Sample]) -> bool:
    """Rounding is noise. An error that follows the value, or the last step's error, is not."""
    errors = [sample.yours - sample.expected.value for sample in samples]
    followed = pairwise(errors), zip(errors, (s.expected.value for s in samples))
    return any(abs(np.mean(_cosines(pairs) or [0])) > 0.8 for pairs in followed)


def single_precision(evidence: Evidence) -> Cause | None:
    """In float64, every error is within float32's bound, and typically not far within."""
    if evidence.check.call.precision != FLOAT64 or not (samples := samples_of(evidence)):
        return None
    widening = FLOAT32.eps / FLOAT64.eps
    used = [float(shares(sample.yours, sample.expected).max()) for sample in samples]
    if max(used) > widening or np.median(used) < math.sqrt(widening):
        return None
    if max(distance(sample.yours, sample.expected) for sample in samples) > FLOAT32.decisive / 10:
        return None  # a loose bound holds gross errors too
    first = evidence.failure.failing[0]
    errors = (relative_error(key, first.step.results[key], first.expected) for key in first.wrong)
    if evidence.failure.probing and max(errors) > FLOAT32.plain_rounding:
        return None  # a loss can be nearly right by chance
    if evidence.failure.steps and _systematic(samples):
        return None
    text = "only about half the digits are right, as after a float32 step or a shortened constant"
    return Cause("lost-precision", text, len(samples))


def half_precision(evidence: Evidence) -> Cause | None:
    """A wrong formula gives much the same error on slightly other numbers. Rounding does not."""
    if evidence.check.precision.half:
        return None
    rng, pairs = np.random.default_rng(0), []
    distances = [distance(sample.yours, sample.expected) for sample in samples_of(evidence)]
    if not (distances and HALF[0] < (typical := float(np.median(distances))) < HALF[1]):
        return None

    def nudged(array: Any) -> Any:
        real = isinstance(array, np.ndarray) and array.dtype.kind == "f"
        return np.asarray(array * rng.uniform(0.95, 1, array.shape), array.dtype) if real else array

    for attempt in evidence.wrong:
        example = attempt.example
        inputs = {name: nudged(array) for name, array in example.inputs.items()}
        batches = [[*map(nudged, batch)] for batch in example.batches]
        again = evidence.check.attempt(replace(example, inputs=inputs, batches=batches))
        for both in zip(evidence.comparisons(attempt), evidence.comparisons(again)):
            results = [comparison.pair(evidence.key) for comparison in both]  # type: ignore[arg-type]
            slight = max(distance(*result) for result in results) < HALF[1]
            if slight and both[0].step.number == both[1].step.number:
                pairs.append(tuple(yours - expected.value for yours, expected in results))
    if len(cosines := _cosines(pairs)) < 3 * ENOUGH or np.mean(cosines) > 0.3:  # type: ignore[arg-type]
        return None
    text = f"the errors are noise of about {typical:.0e}, as when something is kept in float16"
    return Cause("lost-precision", text, len(cosines))


NARROWER_TYPES = single_precision, half_precision
