"""Attention and transformer blocks: what the samples share."""

import numpy as np
from torch import nn

from examples import transformer_block

from ..parts import seeded, softmax, softmax_backward
from ..registry import op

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


def transformer_like(backward):
    heads = transformer_block.HEADS
    module = seeded(lambda: nn.TransformerEncoderLayer(8, heads, 12, dropout=0.0, batch_first=True))
    return op(transformer_block.forward, backward, like=module, shapes="(n,t,8)")


def attention(backward_scale):
    """Two heads of width 3. The outputs are the values and the heads' mean weights."""
    heads = np.s_[..., :3], np.s_[..., 3:]

    def forward(query, key, value, w_in, b_in, w_out, b_out):
        inputs, ws = (query, key, value), np.split(w_in, 3)
        q, k, v = (x @ w.T + b for x, w, b in zip(inputs, ws, np.split(b_in, 3)))
        ps = []
        for head in heads:
            scores = q[head] @ k[head].mT * 3**-0.5
            e = np.exp(scores - scores.max(-1, keepdims=True))
            ps.append(e / e.sum(-1, keepdims=True))
        mixed = np.concatenate([p @ v[head] for p, head in zip(ps, heads)], -1)
        return (mixed @ w_out.T + b_out, sum(ps) / 2), (inputs, ws, q, k, v, ps, mixed, w_out)

    def backward(upstream, cache):
        g, g_weights = upstream
        inputs, ws, q, k, v, ps, mixed, w_out = cache
        d_mixed = g @ w_out
        dq, dk, dv = ds = [np.zeros_like(a) for a in (q, k, v)]
        for p, head in zip(ps, heads):
            dp = d_mixed[head] @ v[head].mT + g_weights / 2
            d_scores = p * (dp - (dp * p).sum(-1, keepdims=True)) * backward_scale
            dq[head], dk[head] = d_scores @ k[head], d_scores.mT @ q[head]
            dv[head] = p.mT @ d_mixed[head]
        return (
            *(d @ w for d, w in zip(ds, ws)),
            np.vstack([np.einsum("nto,nti->oi", d, x) for d, x in zip(ds, inputs)]),
            np.hstack([d.sum((0, 1)) for d in ds]),
            np.einsum("nto,nti->oi", g, mixed),
            g.sum((0, 1)),
        )

    like = seeded(lambda: nn.MultiheadAttention(6, 2, batch_first=True))
    return op(forward, backward, like=like, shapes="(n,t,6),(n,s,6),(n,s,6)")
