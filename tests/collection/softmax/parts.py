"""Softmax and its kin: what the samples share."""

import numpy as np
import torch

from ..parts import softmax
from ..registry import op


def softmax_forward(x):
    y = softmax(x)
    return y, y


def log_softmax_backward(g, y, axis=-1):
    return g - np.exp(y) * g.sum(axis, keepdims=True)


def logsumexp_op(forward, backward):
    return op(forward, backward, like=lambda x: torch.logsumexp(x, 1), shapes="(n,f)->(n)")
