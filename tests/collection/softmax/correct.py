"""Softmax and its kin: correct samples."""

import numpy as np

from ..parts import log_probs, log_softmax, softmax, softmax_along_dim, softmax_backward
from ..registry import correct, op
from .parts import log_softmax_backward, logsumexp_op, softmax_forward


@correct
def softmax_through_logsumexp():
    """The exponential of the input less its logsumexp, along any axis."""

    def forward(x, dim=-1):
        top = x.max(dim, keepdims=True)
        y = np.exp(x - (top + np.log(np.exp(x - top).sum(dim, keepdims=True))))
        return y, (y, dim)

    return op(forward, lambda g, cache: softmax_backward(g, *cache), like="softmax")


@correct
def softmax_full_jacobian():
    """Builds each row's Jacobian and multiplies by it."""

    def backward(g, y):
        return np.stack([(np.diag(p) - np.outer(p, p)) @ row for row, p in zip(g, y)])

    return op(softmax_forward, backward, like="softmax")


@correct
def softmax_three_axes_float32():
    """Moves the chosen axis last and contracts it with einsum."""

    def forward(x, dim=-1):
        y = softmax(np.moveaxis(x, dim, -1))
        return np.moveaxis(y, -1, dim), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.moveaxis(g, dim, -1)
        return np.moveaxis(g * y - y * np.einsum("...k,...k", g, y)[..., None], -1, dim)

    return op(forward, backward, like="softmax", shapes="(n,t,f)", dtype="float32")


@correct
def log_softmax_shifted():
    """The usual shift by the maximum, along any axis."""

    def forward(x, dim=-1):
        y = log_softmax(x, dim)
        return y, (y, dim)

    return op(forward, lambda g, cache: log_softmax_backward(g, *cache), like="log_softmax")


@correct
def log_softmax_pairwise_float32():
    """The normaliser is a running logaddexp."""

    def forward(x):
        shifted = x - x.max(-1, keepdims=True)
        y = shifted - np.logaddexp.reduce(shifted, axis=-1, keepdims=True)
        return y, y

    return op(forward, log_softmax_backward, like="log_softmax", dtype="float32")


@correct
def logsumexp_with_log1p():
    """Leaves the largest term out of the sum, and caches the softmax."""

    def forward(x):
        e = np.exp(x - x.max(1, keepdims=True))
        rest = np.sort(e, axis=1)[:, :-1].sum(1)
        return x.max(1) + np.log1p(rest), e / (1 + rest[:, None])

    return logsumexp_op(forward, lambda g, p: g[:, None] * p)


@correct
def softmax_online():
    """A running maximum rescales a running sum; backward builds each row's Jacobian."""

    def forward(x, dim=-1):
        x = np.moveaxis(x, dim, 0)
        top, total = x[0], np.ones_like(x[0])
        for value in x[1:]:
            new = np.maximum(top, value)
            shift = np.where(np.isneginf(new), 0, new)
            top, total = new, total * np.exp(top - shift) + np.exp(value - shift)
        y = np.moveaxis(np.exp(x - top) / total, 0, dim)
        return y, (y, dim)

    def backward(g, cache):
        y, dim = cache
        y, g = np.moveaxis(y, dim, -1), np.moveaxis(g, dim, -1)
        dx = np.empty(y.shape, y.dtype)
        for row in np.ndindex(y.shape[:-1]):
            dx[row] = (np.diag(y[row]) - np.outer(y[row], y[row])) @ g[row]
        return np.moveaxis(dx, -1, dim)

    return op(forward, backward, like="softmax")


@correct
def log_softmax_in_extended_precision():
    """Folds logaddexp along the axis in long double, then casts back."""

    def forward(x, dim=-1):
        z = x.astype(np.longdouble)
        z -= z.max(dim, keepdims=True)
        z -= np.logaddexp.reduce(z, axis=dim, keepdims=True)
        return z.astype(x.dtype), (z, dim)

    def backward(g, cache):
        z, dim = cache
        return (g - np.exp(z) * g.sum(dim, keepdims=True, dtype=z.dtype)).astype(g.dtype)

    return op(forward, backward, like="log_softmax")


@correct
def softmax_jacobian_per_sample():
    """Backward builds one Jacobian for each row."""

    def backward(g, cache):
        return np.array([(np.diagflat(p) - np.outer(p, p)) @ d for p, d in zip(cache[0], g)])

    return op(lambda x: softmax_along_dim(x), backward, like="softmax")


@correct
def log_softmax_any_axis_float32():
    """The axis travels in the cache."""

    def forward(x, dim=-1):
        out = log_probs(x, dim)
        return out, (out, dim)

    def backward(g, cache):
        return g - np.exp(cache[0]) * g.sum(axis=cache[1], keepdims=True)

    return op(forward, backward, like="log_softmax", dtype="float32")
