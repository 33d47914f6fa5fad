"""Softmax and its kin: sound samples that depart from torch's defaults."""

import numpy as np

from ..parts import log_softmax
from ..registry import convention, op


@convention
def softmax_down_the_columns():
    """Each example is a column."""

    def backward(g, y):
        return y * (g - np.einsum("cn,cn->n", g, y))

    return op(lambda x: (np.exp(log_softmax(x.T)).T,) * 2, backward, like="softmax")
