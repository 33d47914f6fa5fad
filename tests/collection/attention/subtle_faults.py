"""Attention, tiled and plain, each with one fault."""

import numpy as np

from tests.collection.registry import faulty, op

SDPA = "scaled_dot_product_attention"


def _t(a):
    return a.swapaxes(-1, -2)


def _softmax(scores):
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _score_grad(g, v, p):
    dp = g @ _t(v)
    return p * (dp - (dp * p).sum(-1, keepdims=True))


def _backward(g, cache):
    q, k, v, p, scale = cache
    ds = _score_grad(g, v, p) * scale
    return ds @ k, _t(ds) @ q, _t(p) @ g


@faulty("block", "missing-term")
def online_attention_keeps_a_stale_accumulator():
    """When a later key tile raises the maximum, the sum is rescaled but the output is not."""

    def forward(q, k, v):
        scale = q.shape[-1] ** -0.5
        top = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)
        total = np.zeros_like(top)
        acc = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
        for start in range(0, k.shape[1], 64):
            scores = q @ _t(k[:, start : start + 64]) * scale
            new_top = np.maximum(top, scores.max(-1, keepdims=True))
            shrink = np.exp(top - new_top)
            e = np.exp(scores - new_top)
            total = total * shrink + e.sum(-1, keepdims=True)
            acc = acc + e @ v[:, start : start + 64]
            top = new_top
        return acc / total, (q, k, v, scale)

    def backward(g, cache):
        q, k, v, scale = cache
        return _backward(g, (q, k, v, _softmax(q @ _t(k) * scale), scale))

    return op(forward, backward, like=SDPA)


@faulty("block", "missing-term", "accumulation")
def key_gradient_keeps_only_the_last_query_tile():
    """Each tile of 128 queries stores its key gradient over that of the tiles before it."""

    def forward(q, k, v, scale=None):
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return _softmax(q @ _t(k) * scale) @ v, (q, k, v, scale)

    def backward(g, cache):
        q, k, v, scale = cache
        dq, dk, dv = (np.zeros(a.shape, a.dtype) for a in (q, k, v))
        for start in range(0, q.shape[1], 128):
            rows = slice(start, start + 128)
            p = _softmax(q[:, rows] @ _t(k) * scale)
            ds = _score_grad(g[:, rows], v, p) * scale
            dq[:, rows] = ds @ k
            dk[...] = _t(ds) @ q[:, rows]
            dv += _t(p) @ g[:, rows]
        return dq, dk, dv

    return op(forward, backward, like=SDPA)


@faulty("size-factor", "wrong-argument", "wrong-axis")
def scores_are_scaled_by_the_value_width():
    """Scores are divided by the root of the values' width instead of the keys' width."""

    def forward(q, k, v):
        scale = v.shape[-1] ** -0.5
        p = _softmax(q @ _t(k) * scale)
        return p @ v, (q, k, v, p, scale)

    return op(forward, _backward, like=SDPA)


@faulty("wrong-axis", "wrong-argument")
def attention_backward_centres_over_queries():
    """The softmax step of the backward sums over the queries instead of over the keys."""

    def forward(q, k, v):
        p = _softmax(q @ _t(k) / q.shape[-1] ** 0.5)
        return p @ v, (q, k, v, p)

    def backward(g, cache):
        q, k, v, p = cache
        dp = g @ _t(v)
        ds = p * (dp - (dp * p).sum(axis=1, keepdims=True)) / q.shape[-1] ** 0.5
        return ds @ k, _t(ds) @ q, _t(p) @ g

    return op(forward, backward, like=SDPA)
