"""Arithmetic, indexing and reductions: correct samples."""

import numpy as np
import torch
from torch.nn import functional as F

from ..registry import correct, op
from .parts import (
    ROWS,
    cumsum_op,
    division,
    indexed_add,
    normalize_forward,
    norms,
    row_maximum,
    scale_and_shift,
)


@correct
def broadcast_scale_and_shift():
    """Each gradient is summed over the axis along which its input was stretched."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, (g * x).sum(axis=0, keepdims=True), g.sum(axis=1, keepdims=True)

    return scale_and_shift(backward)


@correct
def broadcast_division():
    """The divisor's gradient is written with the quotient."""

    def backward(g, cache):
        quotient, b = cache
        return g / b, -np.einsum("nf,nf->f", g, quotient) / b

    return division(backward)


@correct
def indexed_add_unbuffered():
    """np.add.at adds a row once for each time that its index occurs."""

    def forward(base, rows):
        out = base.copy()
        np.add.at(out, ROWS, rows)
        return out, None

    return indexed_add(forward)


@correct
def maximum_shared_between_ties():
    """Tied maxima share the gradient equally, as in torch.amax."""

    def backward(g, x):
        winners = (x == x.max(axis=1, keepdims=True)).astype(x.dtype)
        return g[:, None] * winners / winners.sum(axis=1, keepdims=True)

    return row_maximum(backward)


@correct
def maximum_given_to_the_first_tie():
    """The first maximum takes the whole gradient: not torch's choice, but a valid subgradient."""

    def backward(g, x):
        dx = np.zeros_like(x)
        dx[np.arange(len(x)), x.argmax(axis=1)] = g
        return dx

    return row_maximum(backward)


def project(g, unit, length, eps):
    """The gradient through x / max(length, eps)."""
    return (g - (length >= eps) * unit * (g * unit).sum(-1, keepdims=True)) / length.clip(eps)


@correct
def cumsum_by_doubling():
    """A parallel scan forward, and a triangular matrix backward."""

    def forward(x):
        y, gap = x.copy(), 1
        while gap < x.shape[1]:
            y[:, gap:] = y[:, gap:] + y[:, :-gap]
            gap *= 2
        return y, None

    return cumsum_op(forward, lambda g, _: g @ np.tri(g.shape[1], dtype=g.dtype))


@correct
def normalize_by_projection():
    """Backward removes the radial part of the upstream gradient."""

    def backward(g, cache):
        return project(g, *cache, 1e-12)

    return op(normalize_forward, backward, like=F.normalize, shapes="(n,f)->(n,f)")


@correct
def cosine_from_one_dot_product():
    """Divides the raw dot product by both lengths, where torch normalises first."""

    def forward(a, b):
        la, lb = norms(a).clip(1e-8), norms(b).clip(1e-8)
        cosine = (a * b).sum(1, keepdims=True) / (la * lb)
        return cosine[:, 0], (a, b, la, lb, cosine)

    def backward(g, cache):
        a, b, la, lb, cosine = cache
        # As in torch, a length below eps is clamped in value but keeps its slope.
        ua, ub = (v / np.where(norms(v) > 0, norms(v), 1) for v in (a, b))
        da, db = b / (la * lb) - cosine * ua / la, a / (la * lb) - cosine * ub / lb
        return g[:, None] * da, g[:, None] * db

    return op(forward, backward, like=F.cosine_similarity, shapes="(n,f),(n,f)->(n)")


@correct
def bilinear_einsum_by_outer_features():
    """A three-way float32 einsum as one matrix product on outer-product features."""

    def forward(a, weight, b):
        features = (a[:, :, None] * b[:, None, :]).reshape(len(a), -1)
        return features @ weight.reshape(len(weight), -1).T, (a, weight, b, features)

    def backward(g, cache):
        a, weight, b, features = cache
        back = np.tensordot(g, weight, 1)
        dw = (g.T @ features).reshape(weight.shape)
        return (back * b[:, None, :]).sum(2), dw, (back * a[:, :, None]).sum(1)

    def like(a, weight, b):
        return torch.einsum("ni,oij,nj->no", a, weight, b)

    return op(forward, backward, like=like, shapes="(n,i),(o,i,j),(n,j)->(n,o)", dtype="float32")
