"""Explanations that need only the numbers: a factor, or a limit at which values were cut off."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Expected, agrees, shares
from ..core.report import Cause, CauseKind
from .diagnosis import ENOUGH, Evidence

LARGEST_COUNT, MOST_ELEMENTS = 400, 50
MEAN_FOR_SUM = ", as when a mean stands for a sum"
SUM_FOR_MEAN = ", as when a sum stands for a mean or a term is added that many times"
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
        if evidence.key and np.isfinite(comparison.expected[evidence.key].value).any()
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
        if any(numbers) and all(_fits(s, n and n**power) for s, n in zip(samples, numbers)):
            text = f"{name} is torch's {'divided by' if power < 0 else 'times'} {suspect}"
            if kind == "size-factor" and not {*"√-/"} & {*suspect} and "over" not in suspect:
                text += MEAN_FOR_SUM if power < 0 else SUM_FOR_MEAN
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


def counts(evidence: Evidence) -> Cause | None:
    """Wherever it is wrong, it is torch's times a simple fraction, and not always the same one."""
    fractions: set[Fraction] = set()
    for sample in (samples := samples_of(evidence)):
        yours, value, bound = sample.yours, sample.expected.value, sample.expected.bound
        for place in np.flatnonzero(shares(yours, sample.expected) > 1)[:MOST_ELEMENTS]:
            ratio = Fraction(float(yours.flat[place] / value.flat[place]))
            simple = ratio.limit_denominator(LARGEST_COUNT)
            room = bound.flat[place] / abs(value.flat[place]) * max(float(simple), 1)
            if not (0 < simple <= LARGEST_COUNT and abs(ratio - simple) <= room < 1e-5):
                return None
            fractions.add(simple)
    simplest = sorted(fractions, key=lambda f: f.numerator + f.denominator)[:ENOUGH]
    text = f"{evidence.key} is off by simple fractions ({', '.join(map(str, simplest))})"
    text += ", as when a count is wrong"
    return Cause("size-factor", text, len(samples)) if len(simplest) == ENOUGH else None
