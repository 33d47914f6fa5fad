"""Torch's value with its bound, and the one comparison by which everything is judged."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scratchnet.ops import Array

from .report import Element

PICTURE = (24, 48)


@dataclass
class Answer:
    value: Array  # not finite where torch has no answer
    bound: Array  # infinite where rounding could do anything
    stage: str


Answers = dict[str, Answer]
Results = dict[str, Array]


class Outcome(NamedTuple):
    used: float  # largest share of the bound; above 1 is wrong
    resolution: float

    @property
    def wrong(self) -> bool:
        return self.used > 1


def shares(yours: Array, answer: Answer) -> Array:
    """How much of its bound each element uses. NaN never passes where torch is finite."""
    gap = np.abs(yours - answer.value)
    share = np.where(gap <= answer.bound, np.fmin(gap / answer.bound, 1), gap / answer.bound)
    share = np.where(np.isinf(answer.bound) | (gap == 0), 0.0, share)
    return np.where(np.isfinite(answer.value), np.where(np.isnan(gap), math.inf, share), 0.0)


def compare(yours: Array, answer: Answer) -> Outcome:
    if yours.shape != answer.value.shape:
        return Outcome(math.inf, math.inf)
    if not yours.size:
        return Outcome(0.0, math.inf)
    scratch = np.subtract(yours, answer.value, out=np.empty(yours.shape))
    used = float(np.divide(np.abs(scratch, out=scratch), answer.bound, out=scratch).max())
    if not used <= 1:
        used = float(shares(yours, answer).max())
    np.divide(np.abs(answer.value, out=scratch), answer.bound, out=scratch)
    sharpest = float(np.fmax.reduce(scratch, axis=None))
    return Outcome(used, 1 / sharpest if sharpest > 1 else math.inf)


def agrees(yours: Array, answer: Answer) -> bool:
    return not compare(yours, answer).wrong


def worst_element(name: str, yours: Array, answer: Answer) -> Element | None:
    if yours.shape != answer.value.shape or not yours.size:
        return None
    share = shares(yours, answer)
    index = np.unravel_index(share.argmax(), share.shape)
    picture = np.minimum(share, 1e300).reshape(-1, share.shape[-1] if share.ndim else 1)
    for axis, most in enumerate(PICTURE):
        starts = np.arange(0, picture.shape[axis], -(-picture.shape[axis] // most))
        picture = np.maximum.reduceat(picture, starts, axis)
    numbers = (float(array[index]) for array in (yours, answer.value, answer.bound))
    mine, torchs, bound = numbers
    return Element(
        name, list(map(int, index)), mine, torchs, bound, list(share.shape), picture.tolist()
    )
