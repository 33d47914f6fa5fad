"""Dropout: sound samples that depart from torch's defaults."""

import numpy as np

from ..registry import convention, op
from .parts import dropout_op


@convention
def dropout_scaled_at_test_time():
    """Training only masks; evaluation multiplies by the keep probability."""
    rng = np.random.default_rng(4)

    def forward(x, p=0.5, training=True):
        factor = rng.random(x.shape) >= p if training else 1 - p
        return x * factor, factor

    return op(forward, lambda g, factor: g * factor, like="dropout")


@convention
def dropout_vanilla():
    """Activations are scaled at test time."""
    return dropout_op(lambda p: 1, lambda p: 1 - p)
