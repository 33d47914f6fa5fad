"""Explanations that need only the numbers: a factor, or a limit at which values were cut off."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Expected, agrees, distance, shares
from ..core.precision import FLOAT32, FLOAT64
from ..core.report import Cause, CauseKind
from .diagnosis import ENOUGH, Evidence

# Numbers that a factor might be, by the kind of cause and their name.
Quantities = Mapping[tuple[CauseKind, str], float]


class Sample(NamedTuple):
    yours: Array
    expected: Expected
    example: Example
    step: Step


def samples_of(evidence: Evidence) -> list[Sample]:
    """None unless the shapes are right and enough of the numbers are wrong."""
    samples = [
        Sample(*comparison.pair(evidence.key), attempt.example, comparison.step)
        for attempt in evidence.attempts
        for comparison in evidence.comparisons(attempt)
        if evidence.key
    ]
    shaped = all(sample.yours.shape == sample.expected.value.shape for sample in samples)
    wrong = sum(not agrees(sample.yours, sample.expected) for sample in samples)
    return samples if shaped and wrong >= ENOUGH else []


def _factors_allowed(sample: Sample) -> tuple[float, float]:
    """The range of c for which yours = c × torch's, within rounding."""
    value, bound = sample.expected.value, sample.expected.bound
    sharp = np.abs(value) > 2 * bound
    ends = [sample.yours[sharp] / (value[sharp] + side * bound[sharp]) for side in (-1, 1)]
    low, high = np.minimum(*ends).max(initial=-math.inf), np.maximum(*ends).min(initial=math.inf)
    return float(low), float(high)


def _fits(sample: Sample, times: float) -> bool:
    value, bound = sample.expected.value, sample.expected.bound
    return agrees(sample.yours, Expected(value * times, bound * max(abs(times), 1.0)))


def factor(evidence: Evidence, quantities: Callable[[Example, Step], Quantities]) -> Cause | None:
    if not (samples := samples_of(evidence)):
        return None
    name = evidence.key
    if not any(sample.yours.any() for sample in samples):
        return Cause("missing-term", f"{name} is always zero", len(samples))
    lows, highs = zip(*map(_factors_allowed, samples))
    low, high = max(lows), min(highs)
    constant = None
    if low <= high and math.isfinite(high - low):
        spellings = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
        constant = next(c for c in spellings if low <= c <= high)
    named, suspects = None, [quantities(sample.example, sample.step) for sample in samples]
    for (kind, suspect), power in ((s, p) for s in suspects[0] for p in (-1, 1)):
        numbers = [own.get((kind, suspect), math.nan) for own in suspects]
        if all(n and _fits(s, n**power) for s, n in zip(samples, numbers)):
            text = f"{name} is torch's {'divided by' if power < 0 else 'times'} {suspect}"
            if kind == "size-factor" and "√" not in suspect and not {"-", "/"} & {*suspect}:
                text += ": a mean where a sum belongs" if power < 0 else ": a sum for a mean"
            named = Cause(kind, text, len(samples))
            break
    if constant is None or not all(_fits(sample, constant) for sample in samples):
        return named
    text = f"{name} " + ("has the wrong sign" if constant == -1 else f"is {constant} times torch's")
    # With one batch size throughout, the numbers cannot tell a constant from that size.
    if named:
        return Cause(
            named.kind,
            f"{named.text}. A constant factor of {constant!r} fits too; other sizes would tell",
            named.fits,
        )
    return Cause("factor", text, len(samples))


def clipping(evidence: Evidence) -> Cause | None:
    if not (samples := samples_of(evidence)):
        return None
    name = evidence.key
    wrong = [shares(sample.yours, sample.expected) > 1 for sample in samples]
    stuck = np.concatenate([sample.yours[mask] for sample, mask in zip(samples, wrong)])
    levels = np.unique(stuck)
    if len(levels) <= 2 and np.isfinite(levels).all() and levels.all():
        true = np.concatenate([sample.expected.value[mask] for sample, mask in zip(samples, wrong)])
        seen = np.concatenate([sample.yours.ravel() for sample in samples])
        at_an_end = np.isin(levels, (seen.min(), seen.max())).all()
        if at_an_end and len(np.unique(true)) > len(levels) and (np.abs(true) > 0).any():
            places = " and ".join(f"{level:.6g}" for level in levels)
            return Cause("clipping", f"{name} is clipped: it stops at {places}", len(samples))
    norms = [np.linalg.norm(s.yours) for s, mask in zip(samples, wrong) if mask.any()]
    limit = float(f"{norms[0]:.3g}")
    shrunk = (min(1.0, limit / float(np.linalg.norm(s.expected.value))) for s in samples)
    measurable = limit > 0 and all(s.expected.value.any() for s in samples)
    if measurable and all(map(_fits, samples, shrunk)):
        return Cause("clipping", f"{name} is clipped to a norm of {limit:g}", len(samples))
    return None


def _systematic(samples: Sequence[Sample]) -> bool:
    """Rounding is noise. An error that follows the value, or the last step's error, is not."""

    def follows(pairs: Iterable[tuple[Array, Array]]) -> bool:
        alike = [
            (a.ravel(), b.ravel()) for a, b in pairs if a.shape == b.shape and a.any() and b.any()
        ]
        cosines = [a @ b / (np.linalg.norm(a) * np.linalg.norm(b)) for a, b in alike]
        return bool(cosines) and abs(float(np.mean(cosines))) > 0.8

    errors = [sample.yours - sample.expected.value for sample in samples]
    return follows(pairwise(errors)) or follows(zip(errors, (s.expected.value for s in samples)))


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
    if evidence.failure.steps and _systematic(samples):
        return None
    text = "only about half the digits are right, as after a float32 step or a shortened constant"
    return Cause("lost-precision", text, len(samples))
