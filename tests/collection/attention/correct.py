"""Attention and transformer blocks: correct samples."""

import math

import numpy as np

from examples import transformer_block

from ..parts import softmax
from ..registry import correct, op
from .parts import (
    ATTENTION,
    allowed_pairs,
    attention,
    attention_backward,
    attention_forward,
    transformer_like,
    transposed,
)


@correct
def attention_all_options():
    """Boolean masks, causality and a given scale."""
    return op(attention_forward, attention_backward, like=ATTENTION)


@correct
def attention_einsum_float32():
    """Scales the queries first; backward takes the softmax's row term from the output."""

    def forward(q, k, v, is_causal=False):
        root = math.sqrt(q.shape[-1])
        scores = np.einsum("bld,bsd->bls", q / root, k)
        weights = softmax(np.where(allowed_pairs(q, k, None, is_causal), scores, -np.inf))
        y = np.einsum("bls,bse->ble", weights, v)
        return y, (q, k, v, weights, y, root)

    def backward(g, cache):
        q, k, v, weights, y, root = cache
        d = weights * (np.einsum("ble,bse->bls", g, v) - (g * y).sum(-1, keepdims=True))
        return d @ k / root, transposed(d) @ q / root, np.einsum("bls,ble->bse", weights, g)

    return op(forward, backward, like=ATTENTION, dtype="float32")


@correct
def attention_online_softmax():
    """Keys stream past in blocks under a running maximum; backward recomputes the weights."""

    def forward(q, k, v, scale=None):
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        top, total, y = -np.inf, 0.0, 0.0
        for start in range(0, k.shape[1], 4):
            scores = q @ transposed(k[:, start : start + 4]) * scale
            previous, top = top, np.maximum(top, scores.max(-1, keepdims=True))
            shrink, e = np.exp(previous - top), np.exp(scores - top)
            total = total * shrink + e.sum(-1, keepdims=True)
            y = y * shrink + e @ v[:, start : start + 4]
        return y / total, (q, k, v, scale)

    def backward(g, cache):
        q, k, v, scale = cache
        return attention_backward(g, (q, k, v, softmax(q @ transposed(k) * scale), scale))

    return op(forward, backward, like=ATTENTION)


@correct
def transformer():
    """The transformer block of the examples."""
    return transformer_like(transformer_block.backward)


@correct
def attention_recomputed_in_backward():
    """Scales the queries first, normalises last, and rebuilds the weights in backward."""

    def unnormalised(q, k, is_causal):
        scores = q @ k.mT
        if is_causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return e, e.sum(-1, keepdims=True)

    def forward(q, k, v, is_causal=False, scale=None):
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        e, total = unnormalised(q * scale, k, is_causal)
        out = e @ v / total
        return out, (q * scale, k, v, out, is_causal, scale)

    def backward(g, cache):
        q, k, v, out, is_causal, scale = cache
        p = np.divide(*unnormalised(q, k, is_causal))
        ds = p * (g @ v.mT - (g * out).sum(-1, keepdims=True))
        return ds @ k * scale, ds.mT @ q, p.mT @ g

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def attention_one_head_at_a_time():
    """Multi-head attention over column slices, with a gradient for the returned weights."""
    return attention(3**-0.5)
