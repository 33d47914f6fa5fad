"""Turns arrays from torch's layout into the user's and back, under the accepted conventions."""

import numpy as np

from scratchnet.ops import Array

from .conventions import Accepted

# By convention: the role and number of axes that it applies to, and the order it puts them in.
_ORDERS = {
    "weights_in_out": ("parameter", (1, 0)),
    "weights_hwio": ("parameter", (2, 3, 1, 0)),
    "weights_ohwi": ("parameter", (0, 2, 3, 1)),
    "examples_as_columns": ("data", (1, 0)),
    "channels_last": ("data", (0, 2, 3, 1)),
}


class Layout:
    def __init__(self, accepted: Accepted) -> None:
        self.orders = {
            (role, len(order)): order for name, (role, order) in _ORDERS.items() if name in accepted
        }
        self.bias_axis = 0 if "bias_row" in accepted else 1 if "bias_column" in accepted else None
        self.one_hot = "one_hot_targets" in accepted

    def give(self, array: Array, role: str) -> Array:
        """Always a copy, so that the user's code cannot reach ours."""
        if order := self.orders.get((role, array.ndim)):
            array = array.transpose(order)
        elif role == "parameter" and array.ndim == 1 and self.bias_axis is not None:
            array = np.expand_dims(array, self.bias_axis)
        return array.copy()

    def give_labels(self, labels: Array, classes: int, dtype: str) -> Array:
        if not self.one_hot:
            return labels.copy()
        return self.give((labels[:, None] == np.arange(classes)).astype(dtype), "data")

    def take(self, array: Array, role: str, axes: int) -> Array:
        """`axes` is how many the array has in torch's layout."""
        if array.ndim == axes and (order := self.orders.get((role, axes))):
            return array.transpose(np.argsort(order))
        wrapped = role == "parameter" and (axes, array.ndim) == (1, 2)
        if wrapped and self.bias_axis is not None and array.shape[self.bias_axis] == 1:
            return array.reshape(-1)
        return array
