"""The data sets that are made on the spot."""

import math
from collections.abc import Sequence

import numpy as np

from ..plumbing.errors import require
from .examples import Data, Examples

CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))
PATCH = 8


def one_example(inputs: Sequence[float], target: float) -> Data:
    require(
        np.ndim(inputs) == 1 and len(inputs) and np.isfinite([*inputs, target]).all(),
        f"inputs and target must be finite numbers: {inputs}, {target}",
    )
    return Data("one example", Examples(np.array([inputs]), np.array([[target]])), None, 1)


def truth_table(table: str) -> Data:
    """`table` lists the outputs for inputs 00, 01, 10 and 11: AND is "0001"."""
    require(
        isinstance(table, str) and len(table) == 4 and set(table) <= {"0", "1"},
        f"a truth table is four digits of 0 or 1, such as 0110, not {table!r}",
    )
    targets = np.array([[int(bit)] for bit in table])
    return Data(f"truth table {table}", Examples(np.array(CORNERS), targets), None, 1)


def _patches(count: int, noise: float, boost: float, rng: np.random.Generator) -> Examples:
    labels = rng.integers(0, 2, count)
    rows, columns = np.indices((PATCH, PATCH))
    patches = np.empty((count, PATCH, PATCH))
    for patch, has_ball in zip(patches, labels):
        patch[...] = rng.normal(0.3, noise, patch.shape)
        if has_ball:
            row, column = rng.integers(2, 6, 2)
            patch[(rows - row) ** 2 + (columns - column) ** 2 <= 2.5] += boost
    return Examples(patches.clip(0, 1).reshape(count, -1), labels[:, None])


def ball_patches(noise: float, boost: float, rng: np.random.Generator) -> Data:
    """Grey 8 x 8 patches, half of them with a brighter disc somewhere near the middle."""
    require(0 <= noise < math.inf, f"the noise must be 0 or more, not {noise}")
    require(math.isfinite(boost), f"the boost must be a number, not {boost}")
    train, test = (_patches(count, noise, boost, rng) for count in (400, 200))
    return Data(f"ball patches, noise {noise:g}, boost {boost:g}", train, test, 1)
