"""Torch's value with its bound, and the one comparison by which everything is judged."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from scratchnet.ops import Array

from .precision import FLOAT64

Stage = Literal["forward", "backward", "update"]
# In the order of the flow, with the word that stands before a tensor's name.
STAGES: dict[Stage, str] = {"forward": "", "backward": "grad ", "update": "update "}


def layer_of(name: str) -> str:
    return name.rpartition(".")[0]


class Key(NamedTuple):
    """Which tensor is meant."""

    stage: Stage
    name: str  # a parameter's begins with its layer, as in a state_dict

    def __str__(self) -> str:
        return STAGES[self.stage] + self.name

    @classmethod
    def output_of(cls, layer: str) -> "Key":
        return cls("forward", f"{layer}.output")

    @property
    def layer(self) -> str:
        return layer_of(self.name)


OUTPUT = Key("forward", "output")


@dataclass(frozen=True)
class Expected:
    value: Array  # not finite where torch has no answer
    bound: Array  # infinite where rounding could do anything
    ties: Array | None = None  # numbers the groups of elements whose total is fixed
    probed: bool = False  # the bound is from probes, and not the worst case
    turned: bool = False  # the value is that of a valid subgradient which is not torch's


Expectations = dict[Key, Expected]
Results = dict[Key, Array]


class Probed(NamedTuple):
    expected: Expectations
    work: float  # roughly what it cost, in small steps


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
    share = np.where(np.isnan(gap), math.inf, share)
    return np.asarray(np.where(np.isfinite(expected.value), share, 0.0))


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


def largest_of(stage: Stage, expected: Expectations) -> float:
    sizes = [np.abs(e.value).max(initial=0) for key, e in expected.items() if key.stage == stage]
    return float(np.fmax.reduce(sizes))


def scale_of(key: Key, expected: Expectations) -> tuple[float, bool]:
    """The largest value, and whether it is zero by symmetry. Then the rest of its stage count."""
    own = float(np.fmax.reduce(np.abs(expected[key].value), axis=None, initial=0))
    if own > 1e-6:  # spares a pass over all the others
        return own, False
    largest = largest_of(key.stage, expected)
    return (largest, True) if own <= FLOAT64.eps**0.75 * (largest or 1.0) else (own, False)


def relative_error(key: Key, yours: Array, expected: Expectations) -> float:
    """The largest error, over the tensor's scale."""
    if yours.shape != expected[key].value.shape:
        return math.inf
    gap = float(np.fmax.reduce(np.abs(yours - expected[key].value), axis=None, initial=0))
    return gap / (scale_of(key, expected)[0] or 1.0) if np.isfinite(yours).all() else math.inf


def like(true: Expected, value: Array) -> Expected:
    """For the result of a planted bug, which rounds about as much as torch does without it."""
    size = np.linalg.norm(true.value)
    growth = np.fmax(np.linalg.norm(value) / size if size > true.bound.max() else 1, 1)
    return Expected(value, np.full(value.shape, 2 * growth * true.bound.max()), probed=true.probed)


def agrees(yours: Array, expected: Expected) -> bool:
    return not compare(yours, expected).wrong


def is_subgradient(yours: Array, strict: Expected, span: Expected) -> bool:
    """However tied maxima share a gradient, together they get all of it, once."""
    if not agrees(yours, span) or span.ties is None:
        return agrees(yours, span)
    slack = strict.bound + np.abs(yours) * (np.spacing(np.ones((), yours.dtype)) * yours.size)
    mine, value, bound = (np.bincount(span.ties, a.ravel()) for a in (yours, strict.value, slack))
    return agrees(mine, Expected(value, bound))
