"""Inputs with their targets, and the mini-batches cut from them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ..ops import Array
from ..plumbing.errors import InputError, require

Batch = tuple[Array, Array]


@dataclass(frozen=True)
class Examples:
    x: Array  # (examples, features), or (examples, channels, height, width)
    y: Array  # (examples,) class labels, or (examples, outputs) targets
    # Images stay bytes, an eighth of their size in float64, and are scaled batch by batch.
    full_scale: int = 1

    def __len__(self) -> int:
        return len(self.x)

    def inputs(self, rows: slice | Array, dtype: str) -> Array:
        x = (self.x[rows] if isinstance(rows, slice) else self.x.take(rows, 0)).astype(dtype)
        if self.full_scale != 1:
            x /= self.full_scale
        return x


@dataclass(frozen=True)
class Data:
    name: str
    train: Examples
    test: Examples | None
    outputs: int

    @property
    def inputs(self) -> int:
        return int(self.train.x[0].size)

    def batch(self, rows: slice | Array, dtype: str, labels: bool) -> Batch:
        """Without `labels`, a class becomes a row of targets with a single 1."""
        y = self.train.y[rows]
        if labels:
            require(y.ndim == 1, "cross-entropy needs class labels; for one output use bce")
        elif y.ndim == 1:
            y = (y[:, None] == np.arange(self.outputs)).astype(dtype)
        else:
            y = y.astype(dtype)
        return self.train.inputs(rows, dtype), y

    def batches(
        self, size: int, epochs: int, rng: np.random.Generator, dtype: str, labels: bool
    ) -> Iterator[Batch]:
        """Every example once an epoch, in a new order each time; the last batch may be short."""
        if size >= len(self.train):
            whole = self.batch(slice(None), dtype, labels)
            yield from (whole for _ in range(epochs))
            return
        for _ in range(epochs):
            order = rng.permutation(len(self.train))
            for start in range(0, len(order), size):
                yield self.batch(order[start : start + size], dtype, labels)


def _examples(x: ArrayLike, y: ArrayLike, part: str) -> Examples:
    try:
        inputs, targets = np.asarray(x), np.asarray(y)
        finite = np.isfinite(inputs).all() and np.isfinite(targets).all()
    except (TypeError, ValueError) as error:
        raise InputError(f"the {part} data are not rectangular arrays of numbers") from error
    require(finite, f"the {part} data hold NaN or infinity")
    require(
        inputs.ndim == 2 and inputs.size,
        f"the {part} inputs must be (examples, features), not {inputs.shape}",
    )
    require(
        targets.ndim in (1, 2) and len(targets) == len(inputs),
        f"{len(inputs)} {part} inputs, but targets of shape {targets.shape}",
    )
    if targets.ndim == 1:
        require(
            (targets >= 0).all() and (targets % 1 == 0).all(),
            f"the {part} labels must be whole numbers from 0; give targets as (examples, outputs)",
        )
        targets = targets.astype(np.int64)
    return Examples(inputs, targets)


def from_arrays(
    x: ArrayLike, y: ArrayLike, test_x: ArrayLike | None = None, test_y: ArrayLike | None = None
) -> Data:
    """A flat `y` holds class labels; a `y` of shape (examples, outputs) holds targets."""
    train = _examples(x, y, "training")
    outputs = train.y.shape[1] if train.y.ndim == 2 else max(int(train.y.max()) + 1, 2)
    if test_x is None and test_y is None:
        return Data("your arrays", train, None, outputs)
    if test_x is None or test_y is None:
        raise InputError("test_x and test_y go together")
    test = _examples(test_x, test_y, "test")
    require(
        test.x.shape[1:] == train.x.shape[1:] and test.y.shape[1:] == train.y.shape[1:],
        f"test shapes {test.x.shape}, {test.y.shape} do not go with "
        f"training shapes {train.x.shape}, {train.y.shape}",
    )
    require(test.y.ndim == 2 or test.y.max() < outputs, "a test label never occurs in training")
    return Data("your arrays", train, test, outputs)
