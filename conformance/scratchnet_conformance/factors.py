"""Explanations that need only the numbers: a factor, or a limit at which values were cut off."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from scratchnet.ops import Array

from .answers import Answer, agrees, shares
from .report import Cause

ENOUGH = 3  # wrong examples that an explanation must account for


class Sample(NamedTuple):
    yours: Array
    answer: Answer
    # Numbers that a factor might be, by the kind of slip and their name.
    suspects: Mapping[tuple[str, str], float] = {}


def _factors_allowed(sample: Sample) -> tuple[float, float]:
    """The range of c for which yours = c × torch's, within rounding."""
    value, bound = sample.answer.value, sample.answer.bound
    sharp = np.abs(value) > 2 * bound
    ends = [sample.yours[sharp] / (value[sharp] + side * bound[sharp]) for side in (-1, 1)]
    low, high = np.minimum(*ends).max(initial=-math.inf), np.maximum(*ends).min(initial=math.inf)
    return float(low), float(high)


def _fits(sample: Sample, factor: float) -> bool:
    answer = sample.answer
    scaled = Answer(answer.value * factor, answer.bound * max(abs(factor), 1.0), answer.stage)
    return agrees(sample.yours, scaled)


def _comparable(samples: Sequence[Sample]) -> bool:
    return all(sample.yours.shape == sample.answer.value.shape for sample in samples) and (
        sum(not agrees(sample.yours, sample.answer) for sample in samples) >= ENOUGH
    )


def factor_cause(name: str, samples: Sequence[Sample]) -> Cause | None:
    if not _comparable(samples):
        return None
    if not any(sample.yours.any() for sample in samples):
        return Cause("missing-term", f"{name} is always zero", len(samples))
    lows, highs = zip(*map(_factors_allowed, samples))
    low, high = max(lows), min(highs)
    constant = None
    if low <= high and math.isfinite(high - low):
        spellings = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
        constant = next(c for c in spellings if low <= c <= high)
    named = None
    for (kind, suspect), power in ((s, p) for s in samples[0].suspects for p in (-1, 1)):
        numbers = [sample.suspects.get((kind, suspect), math.nan) for sample in samples]
        if all(n and _fits(s, n**power) for s, n in zip(samples, numbers)):
            text = f"{name} is torch's {'divided by' if power < 0 else 'times'} {suspect}"
            if kind == "size-factor" and "√" not in suspect and "-" not in suspect:
                text += ": a mean where a sum belongs" if power < 0 else ": a sum for a mean"
            named = Cause(kind, text, len(samples))
            break
    if constant is None or not all(_fits(sample, constant) for sample in samples):
        return named
    text = (
        f"{name} has the wrong sign" if constant == -1 else f"{name} is {constant!r} times torch's"
    )
    # With one batch size throughout, the numbers cannot tell a constant from that size.
    if named:
        return Cause(named.kind, f"{named.text}, unless by the constant {constant!r}", named.fits)
    return Cause("factor", text, len(samples))


def clipping_cause(name: str, samples: Sequence[Sample]) -> Cause | None:
    if not _comparable(samples):
        return None
    wrong = [shares(sample.yours, sample.answer) > 1 for sample in samples]
    stuck = np.concatenate([sample.yours[mask] for sample, mask in zip(samples, wrong)])
    levels = np.unique(stuck)
    if len(levels) <= 2 and np.isfinite(levels).all() and levels.all():
        true = np.concatenate([sample.answer.value[mask] for sample, mask in zip(samples, wrong)])
        seen = np.concatenate([sample.yours.ravel() for sample in samples])
        at_an_end = np.isin(levels, (seen.min(), seen.max())).all()
        if at_an_end and len(np.unique(true)) > len(levels) and (np.abs(true) > 0).any():
            places = " and ".join(f"{level:.6g}" for level in levels)
            return Cause("clipping", f"{name} is clipped: it stops at {places}", len(samples))
    norms = [np.linalg.norm(s.yours) for s, mask in zip(samples, wrong) if mask.any()]
    limit = float(f"{norms[0]:.3g}")
    shrunk = (min(1.0, limit / float(np.linalg.norm(s.answer.value))) for s in samples)
    if (
        limit > 0
        and all(s.answer.value.any() for s in samples)
        and all(map(_fits, samples, shrunk))
    ):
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

    errors = [sample.yours - sample.answer.value for sample in samples]
    return follows(pairwise(errors)) or follows(zip(errors, (s.answer.value for s in samples)))


def noise_cause(samples: Sequence[Sample]) -> Cause | None:
    """For consecutive steps in float64."""
    cause = single_precision_cause(samples)
    return cause if cause and not _systematic(samples) else None


def single_precision_cause(samples: Sequence[Sample]) -> Cause | None:
    """For float64: every error is within float32's bound, and typically not far within."""
    if not _comparable(samples):
        return None
    widening = float(np.finfo("float32").eps / np.finfo("float64").eps)
    used = [float(shares(sample.yours, sample.answer).max()) for sample in samples]
    if max(used) > widening or np.median(used) < math.sqrt(widening):
        return None
    text = "only about half the digits are right, as after a float32 step or a shortened constant"
    return Cause("lost-precision", text, len(samples))
