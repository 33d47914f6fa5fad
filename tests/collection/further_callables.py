"""Ops that are checked against a torch callable."""

import numpy as np
import torch
import torch.nn.functional as F

from .further_forms import logistic
from .registry import correct, faulty, op


def norms(x):
    return np.sqrt(np.square(x).sum(-1, keepdims=True))


def project(g, unit, length, eps):
    """The gradient through x / max(length, eps)."""
    return (g - (length >= eps) * unit * (g * unit).sum(-1, keepdims=True)) / length.clip(eps)


def normalize_forward(x):
    unit = x / norms(x).clip(1e-12)
    return unit, (unit, norms(x))


def cumsum_op(forward, backward):
    return op(forward, backward, like=lambda x: torch.cumsum(x, 1), shapes="(n,f)->(n,f)")


def logsumexp_op(forward, backward):
    return op(forward, backward, like=lambda x: torch.logsumexp(x, 1), shapes="(n,f)->(n)")


@correct
def group_norm_on_a_reshape():
    """Two groups become rows of a reshaped array."""

    def forward(x, weight, bias):
        rows = x.reshape(2 * len(x), -1)
        centred = rows - rows.mean(1, keepdims=True)
        inverse = ((centred**2).mean(1, keepdims=True) + 1e-5) ** -0.5
        unit = centred * inverse
        return unit.reshape(x.shape) * weight[:, None] + bias[:, None], (unit, inverse, weight)

    def backward(g, cache):
        unit, inverse, weight = cache
        h = (g * weight[:, None]).reshape(unit.shape)
        dx = inverse * (h - h.mean(1, keepdims=True) - unit * (h * unit).mean(1, keepdims=True))
        return dx.reshape(g.shape), (g * unit.reshape(g.shape)).sum((0, 2)), g.sum((0, 2))

    def like(x, weight, bias):
        return torch.group_norm(x, 2, weight, bias)

    return op(forward, backward, like=like, shapes="(n,6,t),(6),(6)->(n,6,t)")


@correct
def conv1d_by_correlate():
    """np.correlate and np.convolve on one pair of channels at a time."""

    def forward(x, weight):
        x = np.pad(x, [(0, 0), (0, 0), (1, 1)])
        y = [[sum(map(np.correlate, signal, kernel)) for kernel in weight] for signal in x]
        return np.array(y), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dw = np.zeros_like(x), np.zeros_like(weight)
        for n, o, c in np.ndindex(len(x), *weight.shape[:2]):
            dx[n, c] += np.convolve(g[n, o], weight[o, c])
            dw[o, c] += np.correlate(x[n, c], g[n, o])
        return dx[..., 1:-1], dw

    def like(x, weight):
        return F.conv1d(x, weight, padding=1)

    return op(forward, backward, like=like, shapes="(n,c,t),(o,c,3)->(n,o,t)")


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
def logsumexp_with_log1p():
    """Leaves the largest term out of the sum, and caches the softmax."""

    def forward(x):
        e = np.exp(x - x.max(1, keepdims=True))
        rest = np.sort(e, axis=1)[:, :-1].sum(1)
        return x.max(1) + np.log1p(rest), e / (1 + rest[:, None])

    return logsumexp_op(forward, lambda g, p: g[:, None] * p)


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
def mish_as_a_rational_function():
    """tanh(softplus(x)) is written in the two sigmoids, with no tanh."""

    def forward(x):
        s, c = logistic(x), logistic(-x)
        gate = s * (1 + c) / (1 + c * c)
        return x * gate, gate + x * s * (2 * c / (1 + c * c)) ** 2

    return op(forward, lambda g, slope: g * slope, like=F.mish, shapes="(n,f)->(n,f)")


@correct
def hardtanh_passes_gradient_at_its_corners():
    """At exactly 1 or -1 the slope is 1, where torch picks 0."""

    def forward(x):
        y = np.clip(x, -1, 1)
        return y, y == x

    return op(forward, lambda g, inside: g * inside, like=F.hardtanh, shapes="(n,f)->(n,f)")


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


@faulty("transpose", "wrong-axis", "wrong-function", "other")
def cumsum_gradient_runs_forward():
    """The gradient is accumulated from the left, as the values were."""
    return cumsum_op(lambda x: (x.cumsum(1), None), lambda g, _: g.cumsum(1))


@faulty("overflow", "wrong-axis", "lost-precision")
def logsumexp_shifted_by_the_batch_maximum():
    """One shift serves all rows, so a row far below the others underflows."""

    def forward(x):
        e = np.exp(x - x.max())
        return x.max() + np.log(e.sum(1)), e / e.sum(1, keepdims=True)

    return logsumexp_op(forward, lambda g, p: g[:, None] * p)


@faulty("missing-term")
def normalize_treats_the_length_as_constant():
    """Backward divides by the length and forgets that it depends on x."""

    def backward(g, cache):
        return g / cache[1].clip(1e-12)

    return op(normalize_forward, backward, like=F.normalize, shapes="(n,f)->(n,f)")


@faulty("mask", "missing-term", "wrong-function")
def relu6_gradient_ignores_the_ceiling():
    """The mask is ReLU's, so gradient flows above 6."""

    def forward(x):
        return np.clip(x, 0, 6), x > 0

    return op(forward, lambda g, mask: g * mask, like=F.relu6, shapes="(n,f)->(n,f)")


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
