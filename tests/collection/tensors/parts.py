"""Arithmetic, indexing and reductions: what the samples share."""

import numpy as np
import torch

from ..registry import op

ROWS = [2, 0, 2, 3, 2, 0]


def scale_and_shift(backward):
    def forward(x, scale, shift):
        return x * scale + shift, (x, scale)

    return op(forward, backward, like=lambda x, a, b: x * a + b, shapes="(n,f),(1,f),(n,1)->(n,f)")


def division(backward):
    def forward(a, b):
        return a / b, (a / b, b)

    return op(forward, backward, like=torch.div, shapes="(n,f),positive(f)->(n,f)")


def indexed_add(forward):
    def like(base, rows):
        return base.index_add(0, torch.tensor(ROWS, device=base.device), rows)

    return op(forward, lambda g, cache: (g.copy(), g[ROWS]), like=like, shapes="(4,d),(6,d)->(4,d)")


def row_maximum(backward):
    def forward(x):
        return x.max(axis=1), x

    return op(forward, backward, like=lambda x: x.amax(dim=1), shapes="(n,f)->(n)")


def norms(x):
    return np.sqrt(np.square(x).sum(-1, keepdims=True))


def normalize_forward(x):
    unit = x / norms(x).clip(1e-12)
    return unit, (unit, norms(x))


def cumsum_op(forward, backward):
    return op(forward, backward, like=lambda x: torch.cumsum(x, 1), shapes="(n,f)->(n,f)")
