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
COLUMNS = Variant("examples_as_columns", "each example is a column")
CHANNELS_LAST = Variant("channels_last", "images are (batch, height, width, channels)")
ONE_HOT = Variant("one_hot_targets", "targets are one-hot rows")
DENSE_LAYOUTS = (WEIGHTS_IN_OUT, BIAS_ROW, BIAS_COLUMN, COLUMNS)
LAYOUTS = (*DENSE_LAYOUTS, HWIO, OHWI, CHANNELS_LAST, ONE_HOT)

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
        self.bias_axis = 0 if BIAS_ROW in variants else 1 if BIAS_COLUMN in variants else None
        self.one_hot, self.dtype = ONE_HOT in variants, dtype

    def give(self, array: Array, parameter: bool = False) -> Array:
        """Always a copy, so that the user's code cannot reach ours."""
        if order := self.orders.get((parameter, array.ndim)):
            array = array.transpose(order)
        elif parameter and array.ndim == 1 and self.bias_axis is not None:
            array = np.expand_dims(array, self.bias_axis)
        return handed(array, self.dtype)

    def give_labels(self, labels: Array, classes: int) -> Array:
        if not self.one_hot:
            return labels.copy()
        return self.give(cast(1.0 * (labels[..., None] == np.arange(classes)), self.dtype))

    def take(self, array: Array, axes: int, parameter: bool = False) -> Array:
        """`axes` is how many the array has in torch's layout."""
        if array.ndim == axes and (order := self.orders.get((parameter, axes))):
            return array.transpose(np.argsort(order))
        wrapped = parameter and (axes, array.ndim) == (1, 2)
        if wrapped and self.bias_axis is not None and array.shape[self.bias_axis] == 1:
            return array.reshape(-1)
        return array
