"""Rounding averages out, and a fault does not.

In half precision a gradient that is 1% too large lies within the bound of each element. So each
ordinary example gives the slope and the mean of its error, and these are tested together.
"""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import Step
from ..core.example import Choices, Example
from ..core.expected import Expectations, Key, scale_of
from ..core.precision import FALSE_ALARM_RATE, Precision

SOUND = 0.75  # in eps: what rounded constants and truncation give every example alike
FEWEST = 6
COUNTS = (8, 16, 32, 64, 128)  # of the largest tensors, which have the least noise


class Lean(NamedTuple):
    """Of one tensor in one example."""

    elements: int
    slope: float  # of the error on the value
    mean: float  # of the error, over the mean size of the values
    allowed: float
    choices: Choices


# By tensor, and by what the step was fed. The same batch again would round the same way again.
Leans = dict[tuple[Key, int], Lean]


def leans_of(example: Example, step: Step, expected: Expectations, precision: Precision) -> Leans:
    """Not of updates, where a step that is too small to store is soundly lost."""
    batch = example.batches[(step.number or 1) - 1]
    fed = zlib.crc32(b"".join(array.tobytes() for array in batch if array is not None))
    leans = {}
    for key in (key for key in expected if key in step.results and key.stage != "update"):
        value, yours = expected[key].value, step.results[key]
        if yours.shape != value.shape or scale_of(key, expected)[1]:
            continue
        error, energy = yours - value, np.vdot(value, value)
        # Units that flip, or values that underflow, take away at most the error's own energy.
        lost = np.vdot(error, error) / energy
        slope, mean = np.vdot(error, value) / energy, error.sum() / np.abs(value).sum()
        if np.isfinite([lost, slope, mean]).all():
            allowed = SOUND * precision.eps + lost
            leans[key, fed] = Lean(value.size, slope, mean, allowed, example.choices)
    return leans


class Bias(NamedTuple):
    key: Key
    text: str
    choices: Choices  # of one example that has it


def _needed(excess: Array, tests: int) -> float:
    """The mean beyond which Student's test fails: its tail is below (var / mean square)^(ν/2)."""
    ratio = (FALSE_ALARM_RATE / tests) ** (2 / (len(excess) - 1))
    return float(excess.std() * math.sqrt(1 / ratio - 1))


@dataclass
class Biases:
    leans: Leans = field(default_factory=dict)

    def _groups(self) -> Iterator[tuple[Key, list[Lean]]]:
        by_key: dict[Key, list[Lean]] = {}
        for (key, _), lean in self.leans.items():
            by_key.setdefault(key, []).append(lean)
        for key, leans in by_key.items():
            leans.sort(key=lambda lean: -lean.elements)
            for count in dict.fromkeys(min(count, len(leans)) for count in COUNTS):
                yield from [(key, leans[:count])] * (count >= FEWEST)

    def found(self) -> list[Bias]:
        groups, found = list(self._groups()), {}
        for key, leans in groups:
            allowed = np.array([lean.allowed for lean in leans])
            for figure in ("slope", "mean"):
                values = np.array([getattr(lean, figure) for lean in leans])
                excess = values * np.sign(size := values.mean()) - allowed
                if key not in found and excess.mean() > _needed(excess, 2 * len(groups)):
                    what = f"{1 + size:.4g} times torch's"
                    what = what if figure == "slope" else f"off by {size:+.2%} of its size"
                    text = f"{key} is {what}, on average over {len(leans)} examples"
                    found[key] = Bias(key, text, leans[0].choices)
        return [*found.values()]

    def visible(self) -> float:
        """The smallest common factor that would have been seen in each tensor, less 1."""
        groups, least = list(self._groups()), {key: math.inf for key, _ in self.leans}
        for key, leans in groups:
            excess = np.array([lean.slope - lean.allowed for lean in leans])
            least[key] = min(least[key], _needed(excess, 2 * len(groups)) - excess.mean())
        return max(least.values(), default=math.inf)
