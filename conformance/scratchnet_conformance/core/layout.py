"""Conventions of layout, which turn arrays from torch's into the candidate's and back."""

import numpy as np

from scratchnet.ops import Array

from .arrays import cast, handed
from .variant import Variant, Variants

WEIGHTS_IN_OUT = Variant("weights_in_out", "weights are stored as (in, out)", group="weights")
HWIO = Variant("weights_hwio", "kernels are stored as (height, width, in, out)", group="weights")
OHWI = Variant("weights_ohwi", "kernels are stored as (out, height, width, in)", group="weights")
BIAS_ROW = Variant("bias_row", "biases have shape (1, n)", group="bias")
BIAS_COLUMN = Variant("bias_column", "biases have shape (n, 1)", group="bias")
BIAS_CHANNELS = Variant(
    "bias_like_images", "biases have the four axes of the images, three of length 1", group="bias"
)
BIAS_PLANES = Variant("bias_planes", "biases have shape (n, 1, 1)", group="bias")
COLUMNS = Variant("examples_as_columns", "each example is a column")
CHANNELS_LAST = Variant("channels_last", "images are (batch, height, width, channels)")
ONE_HOT = Variant("one_hot_targets", "targets are one-hot rows")
DENSE_LAYOUTS = (WEIGHTS_IN_OUT, BIAS_ROW, BIAS_COLUMN, COLUMNS)
IMAGE_BIASES = (BIAS_CHANNELS, BIAS_PLANES)
LAYOUTS = (*DENSE_LAYOUTS, HWIO, OHWI, CHANNELS_LAST, ONE_HOT, *IMAGE_BIASES)

# By convention: whether it applies to parameters or to data, and the order of their axes.
_ORDERS = {
    WEIGHTS_IN_OUT: (True, (1, 0)),
    HWIO: (True, (2, 3, 1, 0)),
    OHWI: (True, (0, 2, 3, 1)),
    COLUMNS: (False, (1, 0)),
    CHANNELS_LAST: (False, (0, 2, 3, 1)),
}


class Layout:
    def __init__(self, variants: Variants, dtype: str) -> None:
        orders = (_ORDERS[variant] for variant in variants if variant in _ORDERS)
        self.orders = {(parameter, len(order)): order for parameter, order in orders}
        shapes: dict[Variant, tuple[int, ...]]
        shapes = {BIAS_ROW: (1, -1), BIAS_COLUMN: (-1, 1), BIAS_PLANES: (-1, 1, 1)}
        shapes[BIAS_CHANNELS] = (1, 1, 1, -1) if CHANNELS_LAST in variants else (1, -1, 1, 1)
        self.bias_shape = next((shapes[v] for v in variants if v in shapes), (-1,))
        self.one_hot, self.dtype = ONE_HOT in variants, dtype

    def give(self, array: Array, parameter: bool = False) -> Array:
        """Always a copy, so that the user's code cannot reach ours."""
        if order := self.orders.get((parameter, array.ndim)):
            array = array.transpose(order)
        elif parameter and array.ndim == 1:
            array = array.reshape(self.bias_shape)
        return handed(array, self.dtype)

    def give_labels(self, labels: Array, classes: int) -> Array:
        if not self.one_hot:
            return labels.copy()
        return self.give(cast(1.0 * (labels[..., None] == np.arange(classes)), self.dtype))

    def take(self, array: Array, axes: int, parameter: bool = False) -> Array:
        """`axes` is how many the array has in torch's layout."""
        if array.ndim == axes and (order := self.orders.get((parameter, axes))):
            return array.transpose(np.argsort(order).tolist())
        if parameter and axes == 1 and array.shape == array.reshape(self.bias_shape).shape:
            return array.reshape(-1)
        return array
