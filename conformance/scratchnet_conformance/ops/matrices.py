"""Matrices on which linear algebra is well behaved, in the last two axes of an input."""

import numpy as np
from numpy.random import Generator

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require

KINDS = ("well_conditioned", "positive_definite", "symmetric", "lower", "upper")
CONDITION = 5


def _spectrum(rng: Generator, shape: tuple[int, ...]) -> Array:
    """Spaced apart, since the gradients of singular vectors and eigenvectors divide by the gaps."""
    places = np.arange(shape[-1]) + rng.uniform(0.25, 0.75, shape)
    return np.asarray(rng.permuted(1 + (CONDITION - 1) * places / shape[-1], axis=-1))


def matrix(rng: Generator, kind: str, values: Array) -> Array:
    """As large as `values` are, within what the determinant of a few rows can hold."""
    require(values.ndim >= 2, f"shapes=: a {kind} matrix needs two axes")
    *batch, rows, columns = values.shape
    require(rows == columns or kind == KINDS[0], f"shapes=: a {kind} matrix must be square")
    rank, size = min(rows, columns), np.clip(np.abs(values).mean(), 1e-3, 1e3) / 3
    left, right = (np.linalg.qr(rng.normal(size=(*batch, n, rank))).Q for n in (rows, columns))
    spectrum = _spectrum(rng, (*batch, rank))[..., None, :]
    if kind == "well_conditioned":
        return np.asarray(size * (left * spectrum) @ right.mT)
    signs = rng.choice((-1, 1), spectrum.shape) if kind == "symmetric" else 1
    product = (left * spectrum * signs) @ left.mT
    product = (product + product.mT) / 2
    if kind in ("lower", "upper"):
        product = np.linalg.cholesky(product, upper=kind == "upper")
    return np.asarray(size * product)
