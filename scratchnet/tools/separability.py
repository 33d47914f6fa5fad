"""Whether one line can split a two-input truth table, with the line or the contradiction."""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np

from ..data.synthetic import CORNERS, truth_table


@dataclass(frozen=True)
class Separability:
    separable: bool
    line: tuple[float, float, float] | None  # w1, w2, b
    inequalities: tuple[str, ...]
    reason: str


def _sum_at(corner: tuple[int, int]) -> str:
    return " + ".join([name for name, on in zip(("w1", "w2"), corner) if on] + ["b"])


def separability(table: str) -> Separability:
    fires = dict(zip(CORNERS, truth_table(table).train.y.ravel().astype(bool)))
    inequalities = tuple(
        f"{corner} -> {int(on)}:  {_sum_at(corner)} {'>' if on else '<='} 0"
        for corner, on in fires.items()
    )
    ones, zeros = ([c for c in CORNERS if fires[c] == side] for side in (True, False))
    for high, low in product(combinations(ones, 2), combinations(zeros, 2)):
        if (np.add(*high) == np.add(*low)).all():
            total = _sum_at(tuple(np.add(*high))).replace("b", "2b")
            reason = (
                f"Adding the rows for {high[0]} and {high[1]} gives {total} > 0; "
                f"adding those for {low[0]} and {low[1]} gives {total} <= 0."
            )
            return Separability(False, None, inequalities, reason)
    # With two inputs, weights of -1, 0 or 1 reach every table that has no such contradiction.
    w1, w2, b = next(
        (w1, w2, b)
        for w1, w2, b in product((0, 1, -1), (0, 1, -1), (0.5, -0.5, 1.5, -1.5))
        if all((w1 * x1 + w2 * x2 + b > 0) == on for (x1, x2), on in fires.items())
    )
    return Separability(True, (w1, w2, b), inequalities, f"w1 = {w1}, w2 = {w2}, b = {b} fits.")
