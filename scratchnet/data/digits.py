"""MNIST as the milestones take it: from a path, already read, or the built-in sample."""

import math
import os
from dataclasses import replace

from ..plumbing.errors import require
from .examples import Data
from .mnist import load_mnist

Source = Data | str | os.PathLike[str] | None


def _shaped(data: Data, shape: tuple[int, ...]) -> Data:
    train, test = (
        part and replace(part, x=part.x.reshape(-1, *shape)) for part in (data.train, data.test)
    )
    return replace(data, train=train or data.train, test=test)


def digit_rows(data: Source = None) -> Data:
    """Each image is one row of pixels."""
    data = data if isinstance(data, Data) else load_mnist(data)
    return _shaped(data, (data.inputs,))


def digit_images(data: Source = None) -> Data:
    """Each is (channels, height, width), with the one channel of grey."""
    side = math.isqrt((rows := digit_rows(data)).inputs)
    require(side**2 == rows.inputs, f"{rows.inputs} inputs are not the pixels of a square image")
    return _shaped(rows, (1, side, side))
