"""Arithmetic, indexing and reductions: faulty samples."""

import numpy as np
import torch
from torch.nn import functional as F

from ..registry import faulty, op
from .parts import (
    ROWS,
    cumsum_op,
    division,
    indexed_add,
    normalize_forward,
    row_maximum,
    scale_and_shift,
)


@faulty("shape")
def broadcast_gradient_not_reduced():
    """The scale's gradient keeps a row for every example."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, g * x, g.sum(axis=1, keepdims=True)

    return scale_and_shift(backward)


@faulty("size-factor")
def broadcast_gradient_averaged():
    """The shift's gradient is a mean over its stretched axis."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, (g * x).sum(axis=0, keepdims=True), g.mean(axis=1, keepdims=True)

    return scale_and_shift(backward)


@faulty("factor")
def division_sign_lost():
    """The divisor's gradient lacks its minus sign."""

    def backward(g, cache):
        quotient, b = cache
        return g / b, (g * quotient).sum(axis=0) / b

    return division(backward)


@faulty("repeated-indices", "missing-term")
def indexed_add_drops_repeats():
    """An indexed += keeps only the last row for each index."""

    def forward(base, rows):
        out = base.copy()
        out[ROWS] += rows
        return out, None

    return indexed_add(forward)


@faulty("repeated-indices")
def gather_backward_drops_repeats():
    """The gradient of a row that was read three times is assigned, not added."""

    def backward(g, table):
        dtable = np.zeros_like(table)
        dtable[ROWS] = g
        return dtable

    return op(lambda t: (t[ROWS], t), backward, like=lambda t: t[ROWS], shapes="(4,d)->(6,d)")


@faulty("ties")
def maximum_given_to_every_tie():
    """Each tied maximum takes the whole gradient."""
    return row_maximum(lambda g, x: g[:, None] * (x == x.max(axis=1, keepdims=True)))


@faulty("transpose", "wrong-axis", "wrong-function", "other")
def cumsum_gradient_runs_forward():
    """The gradient is accumulated from the left, as the values were."""
    return cumsum_op(lambda x: (x.cumsum(1), None), lambda g, _: g.cumsum(1))


@faulty("missing-term")
def normalize_treats_the_length_as_constant():
    """Backward divides by the length and forgets that it depends on x."""

    def backward(g, cache):
        return g / cache[1].clip(1e-12)

    return op(normalize_forward, backward, like=F.normalize, shapes="(n,f)->(n,f)")


@faulty("swapped", "wrong-argument")
def product_rule_uses_its_own_factor():
    """Each factor's gradient is multiplied by itself instead of by the other."""

    def backward(g, cache):
        return g * cache[0], g * cache[1]

    return op(lambda a, b: (a * b, (a, b)), backward, like=torch.mul, shapes="(n,f),(n,f)->(n,f)")


@faulty("shape", "wrong-axis", "missing-term")
def channel_shift_reduced_over_the_batch_only():
    """A (c, 1) shift gets a gradient that still has the time axis."""

    def backward(g, _):
        return g, g.sum(0)

    return op(lambda x, b: (x + b, None), backward, like=torch.add, shapes="(n,c,t),(c,1)->(n,c,t)")


@faulty("shape", "missing-term")
def multiply_gate_without_unbroadcast():
    """The row of gains gets a gradient of the batch's shape."""
    import torch

    def backward(dz, cache):
        return dz * cache[1], dz * cache[0]

    return op(lambda x, y: (x * y, (x, y)), backward, like=torch.mul, shapes="(n,d),(1,d)->(n,d)")
