"""Large inputs are stored as a seed. They follow from a hash, which no release of NumPy changes."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.arrays import cast
from ..core.example import Example

FEWEST = 64  # elements that are worth a seed


@dataclass(frozen=True)
class Noise:
    seed: str
    shape: tuple[int, ...]
    dtype: str

    def array(self) -> Array:
        """Triangular from -4 to 4, and never 0."""
        stream = hashlib.shake_128(self.seed.encode()).digest(4 * math.prod(self.shape))
        pairs = np.frombuffer(stream, "<u2").reshape(*self.shape, 2).sum(-1)
        return cast((pairs - 65534.5) / 2**14, self.dtype)  # type: ignore[no-any-return]


def seeded(example: Example, free: list[str], dtype: str) -> Example:
    """With noise for the large ones among the `free` inputs, and among what each step is fed."""

    def stand_in(name: str, array: Any) -> Any:
        large = array is not None and array.size > FEWEST and np.isfinite(array).all()
        return Noise(f"{example.choices['seed']} {name}", array.shape, dtype) if large else array

    inputs = {name: stand_in(name, a) if name in free else a for name, a in example.inputs.items()}
    batches = [
        [stand_in(f"{step} {place}", array) for place, array in enumerate(batch)]
        for step, batch in enumerate(example.batches)
    ]
    return replace(example, inputs=inputs, batches=batches)


def unfolded(example: Example) -> Example:
    def array(value: Any) -> Any:
        return value.array() if isinstance(value, Noise) else value

    inputs = {name: array(value) for name, value in example.inputs.items()}
    batches = [type(batch)(map(array, batch)) for batch in example.batches]  # type: ignore[call-arg]
    return replace(example, inputs=inputs, batches=batches)
