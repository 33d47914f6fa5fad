"""Scaled dot-product attention."""

import math

import numpy as np

from .activations_softmax import softmax, softmax_backward
from .registry import correct, faulty, op

ATTENTION = "scaled_dot_product_attention"


def transposed(a):
    return a.swapaxes(-1, -2)


def allowed_pairs(q, k, attn_mask, is_causal):
    shape = q.shape[1], k.shape[1]
    allowed = np.tri(*shape, dtype=bool) if is_causal else np.ones(shape, bool)
    return allowed if attn_mask is None else allowed & attn_mask


def attention_forward(q, k, v, attn_mask=None, is_causal=False, scale=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    allowed = allowed_pairs(q, k, attn_mask, is_causal)
    # A query that may see no key gets zeros, as in torch.
    blind = ~allowed.any(-1, keepdims=True)
    weights = softmax(np.where(allowed | blind, scale * (q @ transposed(k)), -np.inf)) * ~blind
    return weights @ v, (q, k, v, weights, scale)


def attention_backward(g, cache):
    q, k, v, weights, scale = cache
    d_scores = scale * softmax_backward(g @ transposed(v), weights)
    return d_scores @ k, transposed(d_scores) @ q, transposed(weights) @ g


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


@faulty("size-factor", "factor", "ignored-option")
def attention_backward_unscaled():
    """Backward leaves the scale out of the query and key gradients."""
    return op(
        attention_forward, lambda g, cache: attention_backward(g, (*cache[:4], 1.0)), like=ATTENTION
    )


@faulty("transpose", "exception")
def attention_key_gradient_not_transposed():
    """The key gradient uses the score gradient as it stands."""

    def backward(g, cache):
        q, k, v, weights, scale = cache
        d_scores = scale * softmax_backward(g @ transposed(v), weights)
        return d_scores @ k, d_scores @ q, transposed(weights) @ g

    return op(attention_forward, backward, like=ATTENTION)


@faulty("misused-option", "mask")
def attention_mask_inverted():
    """True in the mask hides a key, where torch lets it through."""

    def forward(q, k, v, attn_mask=None):
        return attention_forward(q, k, v, None if attn_mask is None else ~attn_mask)

    return op(forward, attention_backward, like=ATTENTION)


@faulty("misused-option", "mask", "other")
def attention_mask_penalty_too_small():
    """Future keys lose 1e4 from their score, which large scores overcome."""

    def forward(q, k, v, is_causal=False):
        scale = q.shape[-1] ** -0.5
        penalty = 1e4 * ~allowed_pairs(q, k, None, is_causal)
        weights = softmax(scale * (q @ transposed(k)) - penalty)
        return weights @ v, (q, k, v, weights, scale)

    return op(forward, attention_backward, like=ATTENTION)
