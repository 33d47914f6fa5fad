"""Whether gradients at tied maxima are a real subgradient of the whole computation.

A span for each element cannot tell: every rival may take all of a gradient, but not all at once.
So valid subgradients are sampled. Whatever they all have in common, the candidate's must have too.
"""

import math
from collections.abc import Callable

import numpy as np

from scratchnet.ops import Array

from ..core.expected import Expectations, Expected, Key, Results, agrees
from ..core.precision import FLOAT64, Precision
from .bound import Bound
from .bound.kinks import Pick

DIRECTIONS = 24  # the most in which samples may differ, for their plane to be found
SURE = 20  # a path is missed once in e²⁰ times
MOST_SAMPLES, LARGE = 300, 3000
Run = Callable[[Bound], Expectations]


class Samples:
    def __init__(self, precision: Precision, run: Run) -> None:
        self.precision, self.run, self.odds = precision, run, 1
        self.drawn: list[Expectations] = []
        self.grow(2)

    def grow(self, count: int) -> None:
        for seed in range(len(self.drawn), count):
            self.drawn.append(self.run(Bound(self.precision, True, pick=(pick := Pick(seed)))))
            self.odds = max(self.odds, pick.odds)

    @property
    def spare(self) -> int:
        """Samples that must show nothing new. A few do, where every path gets a random share."""
        return 3 if self.odds == 1 else SURE * self.odds

    def fixed(self, key: Key) -> Expected:
        """The elements that no choice changes. The others have no bound."""
        values = np.stack([sample[key].value for sample in self.drawn])
        bound = np.max([sample[key].bound for sample in self.drawn], axis=0)
        return Expected(values[0], np.where(np.ptp(values, axis=0) <= bound, 3 * bound, np.inf))

    def plane(self, yours: Results) -> tuple[int, bool]:
        """The dimension of the plane through the samples, and whether `yours` lies in it."""

        def flat(arrays: list[Array]) -> Array:
            return np.concatenate([array.ravel() for array in arrays])

        values = np.stack([flat([sample[key].value for key in yours]) for sample in self.drawn])
        bound = np.max(
            [flat([sample[key].bound for key in yours]) for sample in self.drawn], axis=0
        )
        bound += np.abs(values).max(0) * math.sqrt(FLOAT64.eps)  # the rounding of the fit itself
        known = np.isfinite(bound)
        steps, gap = (
            ((a - values[0]) / bound)[..., known] for a in (values[1:], flat([*yours.values()]))
        )
        _, sizes, axes = np.linalg.svd(steps, full_matrices=False)
        axes = axes[sizes > 1]
        off = np.linalg.norm(gap - gap @ axes.T @ axes)
        return len(axes), bool(off <= 2 * math.sqrt(gap.size) + 4 * math.sqrt(len(steps)))


def impossible(yours: Results, precision: Precision, run: Run) -> list[Key]:
    """The gradients that no way of sharing the ties gives."""
    samples = Samples(precision, run)
    if all(agrees(array, samples.drawn[0][key]) for key, array in yours.items()):
        return []
    small = sum(array.size for array in yours.values()) <= LARGE
    for count in (4, 12, DIRECTIONS) if small else ():
        samples.grow(count)
        if samples.plane(yours)[1]:
            return []
    if samples.spare > (MOST_SAMPLES if small else SURE * 3):
        return []
    samples.grow(len(samples.drawn) + samples.spare)
    if wrong := [key for key, array in yours.items() if not agrees(array, samples.fixed(key))]:
        return wrong
    for group in [*({key: array} for key, array in yours.items()), yours] if small else ():
        dimension, inside = samples.plane(group)
        if not inside and dimension < DIRECTIONS:
            return list(group)
    return []
