"""Numbers along a long axis that show, even in half precision, how its sum was formed."""

import numpy as np

from scratchnet.ops import Array

from ..core.example import Choices, kind_of
from ..core.precision import Precision

LONG = 32
FEW = "a few large terms in a long sum"
# With the powers of the ratio in the inputs and in the upstream gradient.
ABSORBING = {
    "one large input and many small": (1.0, 0.0),
    "one large upstream gradient and many small": (0.0, 1.0),
    "one large product and many small": (0.5, 0.5),
}
KINDS = (FEW, *ABSORBING)
RATIO = 128  # over eps: a total kept in half precision takes no notice of 64 such terms


def _along(array: Array, axis: int, factors: Array) -> Array:
    return np.asarray(array * np.expand_dims(factors, [*range(1, array.ndim - axis)]))


def few_places(length: int) -> Array:
    """Both ends, and both sides of the last edge of a block. A lost term lies there."""
    edge = 2 ** (length - 1).bit_length() // 2
    return np.isin(np.arange(length), [0, edge - 1, edge, length - 1])


def thinned(array: Array) -> Array:
    """With zeros at all but those few places."""
    for axis, length in enumerate(array.shape if array.dtype.kind == "f" else ()):
        array = _along(array, axis, few_places(length)) if length >= LONG else array
    return array


def shaped(array: Array, choices: Choices, precision: Precision, upstream: bool = False) -> Array:
    if (kind := kind_of(choices)) not in KINDS:
        return array
    long = [(axis, length) for axis, length in enumerate(array.shape) if length >= LONG]
    for axis, length in long[:1]:
        if kind == FEW:
            array = _along(array + np.sign(array), axis, np.where(few_places(length), 2, 2.0**-9))
        else:
            # One sign along the axis, and in float16 the whole of the room that there is.
            level = array.take([0], axis)
            array = np.sign(level) * (0.6 + np.minimum(np.abs(array + 3 * level) / 30, 0.4))
            sizes = np.where(np.arange(length), precision.eps / RATIO, 1) * 2.0**7
            array = _along(array, axis, sizes ** ABSORBING[kind][upstream])
    return array
