"""From the spread of a few probes to a bound that correct code exceeds at a stated rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...core.arrays import from_torch
from ...core.expected import Expectations, Expected, Key, Results
from ...core.precision import FALSE_ALARM_RATE, FLOAT64, Precision
from . import arithmetic, branches  # noqa: F401  they register their handlers
from .probe import Course, Probe, magnification

Run = Callable[[Probe], Mapping[Key, Tensor]]
ROUNDS = (8, 16)  # how many probes in all; the second round only where the first leaves doubt
HALF_ROUNDS = (16, 32)
BLURRED = 0.1  # a bound that is, on the whole, this share of the values
POOLED = 1 / 4  # of the spread that is usual for its row and column, which each element gets too
UNSQUARABLE = 1e-150  # a spread below this is lost when it is squared


def spreads_allowed(probes: int, elements: float) -> float:
    """Normal noise over a spread estimated from so many probes follows Student's t.

    Its two tails beyond x hold less than c / x ** probes. Each element gets its share of the rate.
    """
    density = math.gamma((probes + 1) / 2) / math.gamma(probes / 2) / math.sqrt(probes * math.pi)
    tails = 2 * density * probes ** ((probes - 1) / 2)
    return float((tails * elements * len(ROUNDS) / FALSE_ALARM_RATE) ** (1 / probes))


@dataclass(frozen=True)
class Spread:
    expected: Expectations  # with every decision as the course has it
    course: Course
    probes: int


def _blurred(value: np.ndarray, squares: np.ndarray, factor: float, share: float) -> bool:
    """Not a tensor that is zero but for its noise: no number of probes would help that."""
    noise, size = math.sqrt(squares.sum()), float(np.linalg.norm(value))
    return noise < size < noise * factor / share


def _pool(squares: np.ndarray) -> None:
    """Errors may cancel at one element in torch's formula, and not in another formula."""
    if squares.size > 1:
        table = np.nan_to_num(squares, posinf=0.0).reshape(-1, squares.shape[-1])
        rows, columns = table.mean(1, keepdims=True), table.mean(0)
        if rows.any():
            columns = columns / rows.mean() if len(rows) > 1 else np.ones_like(columns)
            squares += np.multiply(rows, columns * POOLED**2, out=table).reshape(squares.shape)


def spread_of(precision: Precision, run: Run, centre: Results, course: Course) -> Spread:
    """`course` was laid down by a run without noise."""
    squares = {key: np.zeros(value.shape) for key, value in centre.items()}
    elements = max(sum(value.size for value in centre.values()), 1)
    # In float64 the reference rounds as much as the candidate does.
    scale = math.sqrt(1 + (FLOAT64.eps / precision.eps) ** 2) / magnification(precision)
    rounds, share = (HALF_ROUNDS, precision.decisive) if precision.half else (ROUNDS, BLURRED)
    for done, probes in zip((0, *rounds), rounds):
        for seed in range(done, probes):
            found = dict(run(Probe(precision, course, seed)))
            for key, value in centre.items():
                gap = from_torch([found.pop(key)])[0] - value
                squares[key] += np.square(gap, out=np.asarray(gap))
        factor = spreads_allowed(probes, elements) * scale / math.sqrt(probes)
        if not any(_blurred(centre[key], squares[key], factor, share) for key in centre):
            break
    expected = {}
    for key, bound in squares.items():
        _pool(bound)
        np.sqrt(bound, out=bound)
        bound *= factor
        bound += max(
            precision.underflow * (16 if precision.half else 1 / precision.eps), UNSQUARABLE
        )
        expected[key] = Expected(centre[key], np.fmin(bound, np.inf, out=bound), probed=True)
    return Spread(expected, course, probes)
