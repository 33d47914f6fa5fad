"""Torch's value with its bound, and the one comparison by which everything is judged."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from scratchnet.ops import Array

Stage = Literal["forward", "backward", "update"]
# In the order of the flow, with the word that stands before a tensor's name.
STAGES: dict[Stage, str] = {"forward": "", "backward": "grad ", "update": "update "}


class Key(NamedTuple):
    """Which tensor is meant."""

    stage: Stage
    name: str  # a parameter's begins with its layer, as in a state_dict

    def __str__(self) -> str:
        return STAGES[self.stage] + self.name


@dataclass(frozen=True)
class Expected:
    value: Array  # not finite where torch has no answer
    bound: Array  # infinite where rounding could do anything
    ties: Array | None = None  # numbers the groups of elements whose total is fixed


Expectations = dict[Key, Expected]
Results = dict[Key, Array]


class Outcome(NamedTuple):
    used: float  # largest share of the bound; above 1 is wrong
    resolution: float  # smallest relative error that would have been seen

    @property
    def wrong(self) -> bool:
        return self.used > 1


def shares(yours: Array, expected: Expected) -> Array:
    """How much of its bound each element uses. NaN never passes where torch is finite."""
    gap, bound = np.abs(yours - expected.value), expected.bound
    share = np.where(gap <= bound, np.fmin(gap / bound, 1), gap / bound)
    share = np.where(np.isinf(bound) | (gap == 0), 0.0, share)
    return np.where(np.isfinite(expected.value), np.where(np.isnan(gap), math.inf, share), 0.0)


def compare(yours: Array, expected: Expected) -> Outcome:
    if yours.shape != expected.value.shape:
        return Outcome(math.inf, math.inf)
    if not yours.size:
        return Outcome(0.0, math.inf)
    scratch = np.subtract(yours, expected.value, out=np.empty(yours.shape))
    used = float(np.divide(np.abs(scratch, out=scratch), expected.bound, out=scratch).max())
    if not used <= 1:
        used = float(shares(yours, expected).max())
    np.divide(np.abs(expected.value, out=scratch), expected.bound, out=scratch)
    sharpest = float(np.fmax.reduce(scratch, axis=None))
    return Outcome(used, 1 / sharpest if sharpest > 1 else math.inf)


def distance(yours: Array, expected: Expected) -> float:
    """The largest error, relative to the largest value. Infinite for a wrong shape or a NaN."""
    if yours.shape != expected.value.shape:
        return math.inf
    known = np.isfinite(expected.value)
    gap, size = (
        np.abs(a).max(initial=0) for a in ((yours - expected.value)[known], expected.value[known])
    )
    relative = gap / (size + np.abs(yours[known]).max(initial=0)) if gap else 0.0
    return float(relative) if np.isfinite(relative) else math.inf


def agrees(yours: Array, expected: Expected) -> bool:
    return not compare(yours, expected).wrong


def is_subgradient(yours: Array, strict: Expected, span: Expected) -> bool:
    """However tied maxima share a gradient, together they get all of it, once."""
    if not agrees(yours, span) or span.ties is None:
        return agrees(yours, span)
    slack = strict.bound + np.abs(yours) * (np.spacing(np.ones((), yours.dtype)) * yours.size)
    mine, value, bound = (np.bincount(span.ties, a.ravel()) for a in (yours, strict.value, slack))
    return agrees(mine, Expected(value, bound))
