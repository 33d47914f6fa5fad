"""Correct attention: tiled, split, broadcast, looped and with several heads."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def spans(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def flip(a):
    return np.swapaxes(a, -1, -2)


def finite_or_zero(top):
    return np.where(np.isneginf(top), 0, top)


def softmax_or_zeros(scores):
    e = np.exp(scores - finite_or_zero(scores.max(-1, keepdims=True)))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def through_softmax(p, dp):
    return p * (dp - (p * dp).sum(-1, keepdims=True))


def sum_to(a, shape):
    a = a.sum(tuple(range(a.ndim - len(shape))))
    return a.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


@correct
def attention_in_tiles_with_a_running_maximum():
    """Tiled attention with masks that skips hidden tiles and recomputes the scores."""

    def score_tiles(q, k, allowed, scale):
        for rows in spans(q.shape[-2], 32):
            for keys in spans(k.shape[-2], 48):
                seen = allowed[..., rows, keys]
                if seen.any():
                    scores = q[..., rows, :] @ flip(k[..., keys, :]) * scale
                    yield rows, keys, np.where(seen, scores, -np.inf)

    def forward(query, key, value, attn_mask=None, is_causal=False, scale=None):
        shapes = query.shape, key.shape, value.shape
        batch = np.broadcast_shapes(*(shape[:-2] for shape in shapes))
        q, k, v = (np.broadcast_to(a, batch + a.shape[-2:]) for a in (query, key, value))
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        allowed = np.ones((q.shape[-2], k.shape[-2]), bool)
        if is_causal:
            allowed = np.tril(allowed)
        if attn_mask is not None:
            allowed = allowed & attn_mask
        top = np.full((*q.shape[:-1], 1), -np.inf)
        total = np.zeros(top.shape)
        out = np.zeros((*q.shape[:-1], v.shape[-1]))
        for rows, keys, scores in score_tiles(q, k, allowed, scale):
            at = np.s_[..., rows, :]
            new_top = np.maximum(top[at], scores.max(-1, keepdims=True))
            shift = finite_or_zero(new_top)
            fade, e = np.exp(top[at] - shift), np.exp(scores - shift)
            total[at] = fade * total[at] + e.sum(-1, keepdims=True)
            out[at] = fade * out[at] + e @ v[..., keys, :]
            top[at] = new_top
        total[total == 0] = 1
        out /= total
        return out, (q, k, v, allowed, scale, finite_or_zero(top), total, out.copy(), shapes)

    def backward(g, cache):
        q, k, v, allowed, scale, top, total, out, shapes = cache
        dq, dk, dv = (np.zeros(a.shape) for a in (q, k, v))
        centre = (g * out).sum(-1, keepdims=True)
        for rows, keys, scores in score_tiles(q, k, allowed, scale):
            at, to = np.s_[..., rows, :], np.s_[..., keys, :]
            p = np.exp(scores - top[at]) / total[at]
            ds = p * (g[at] @ flip(v[to]) - centre[at]) * scale
            dq[at] += ds @ k[to]
            dk[to] += flip(ds) @ q[at]
            dv[to] += flip(p) @ g[at]
        return sum_to(dq, shapes[0]), sum_to(dk, shapes[1]), sum_to(dv, shapes[2])

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def attention_merged_from_separate_key_ranges():
    """Single precision attention worked out for each range of 64 keys and then merged."""

    def forward(query, key, value, scale=None):
        scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
        tops, pieces, outs = [], [], []
        for keys in spans(key.shape[-2], 64):
            scores = (query * scale) @ flip(key[..., keys, :])
            tops.append(scores.max(-1, keepdims=True))
            pieces.append(np.exp(scores - tops[-1]))
            outs.append(pieces[-1] @ value[..., keys, :])
        shares = np.exp(np.stack(tops) - np.max(tops, axis=0))
        totals = np.stack([piece.sum(-1, keepdims=True) for piece in pieces])
        shares /= (shares * totals).sum(0)
        p = np.concatenate([shares[i] * piece for i, piece in enumerate(pieces)], -1)
        out = sum(shares[i] * part for i, part in enumerate(outs))
        return out, (query, key, value, p, scale)

    def backward(g, cache):
        q, k, v, p, scale = cache
        ds = through_softmax(p, g @ flip(v)) * scale
        dq = sum(ds[..., keys] @ k[..., keys, :] for keys in spans(k.shape[-2], 64))
        return sum_to(dq, q.shape), sum_to(flip(ds) @ q, k.shape), sum_to(flip(p) @ g, v.shape)

    return op(forward, backward, like="scaled_dot_product_attention", dtype="float32")


@correct
def attention_by_einsum_over_any_leading_axes():
    """Masked attention on batches of heads, giving zeros where a row sees no key."""

    def forward(query, key, value, attn_mask=None, is_causal=False):
        scores = np.einsum("...le,...se->...ls", query, key) / math.sqrt(key.shape[-1])
        if attn_mask is not None:
            scores = scores + np.where(attn_mask, 0.0, -np.inf)
        if is_causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
        p = softmax_or_zeros(scores)
        return np.einsum("...ls,...sv->...lv", p, value), (query, key, value, p)

    def backward(g, cache):
        q, k, v, p = cache
        ds = through_softmax(p, np.einsum("...lv,...sv->...ls", g, v)) / math.sqrt(k.shape[-1])
        return (
            sum_to(np.einsum("...ls,...se->...le", ds, k), q.shape),
            sum_to(np.einsum("...ls,...le->...se", ds, q), k.shape),
            sum_to(np.einsum("...ls,...lv->...sv", p, g), v.shape),
        )

    shapes = "(n,h,l,e),(n,h,s,e),(n,h,s,v)"
    return op(forward, backward, like="scaled_dot_product_attention", shapes=shapes)


@correct
def attention_for_one_query_at_a_time():
    """Attention with no masks, as a loop over sentences and their queries."""

    def weights_for(query, keys):
        scores = keys @ query / math.sqrt(len(query))
        e = np.exp(scores - max(scores))
        return e / e.sum()

    def forward(query, key, value):
        sentences, length, _ = query.shape
        if not sentences == len(key) == len(value):
            raise ValueError("each sentence needs its own keys and values")
        out = np.zeros((sentences, length, value.shape[2]))
        for b in range(sentences):
            for i in range(length):
                out[b, i] = weights_for(query[b, i], key[b]) @ value[b]
        return out, (query, key, value)

    def backward(g, cache):
        query, key, value = cache
        dq, dk, dv = np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape)
        sentences, length, width = query.shape
        for b in range(sentences):
            for i in range(length):
                w = weights_for(query[b, i], key[b])
                dw = value[b] @ g[b, i]
                dscores = w * (dw - w @ dw) / math.sqrt(width)
                dq[b, i] = dscores @ key[b]
                dk[b] += np.outer(dscores, query[b, i])
                dv[b] += np.outer(w, g[b, i])
        return dq, dk, dv

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def self_attention_with_two_heads_and_packed_weights():
    """Self-attention with one projection for queries, keys and values, and one for output."""

    class SelfAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.MultiheadAttention(6, 2, batch_first=True)

        def forward(self, x):
            return self.inner(x, x, x, need_weights=False)[0]

    def split(a):
        return a.reshape(*a.shape[:-1], 2, 3).swapaxes(-2, -3)

    def join(a):
        a = a.swapaxes(-2, -3)
        return a.reshape(*a.shape[:-2], 6)

    def parameter_gradients(g, x):
        g = g.reshape(-1, g.shape[-1])
        return g.T @ x.reshape(-1, x.shape[-1]), g.sum(0)

    def forward(x, w_in, b_in, w_out, b_out):
        q, k, v = map(split, np.split(x @ w_in.T + b_in, 3, axis=-1))
        p = softmax_or_zeros(q @ flip(k) / math.sqrt(3))
        mixed = join(p @ v)
        return mixed @ w_out.T + b_out, (x, w_in, w_out, q, k, v, p, mixed)

    def backward(g, cache):
        x, w_in, w_out, q, k, v, p, mixed = cache
        heads = split(g @ w_out)
        ds = through_softmax(p, heads @ flip(v)) / math.sqrt(3)
        packed = np.concatenate([join(ds @ k), join(flip(ds) @ q), join(flip(p) @ heads)], -1)
        return packed @ w_in, *parameter_gradients(packed, x), *parameter_gradients(g, mixed)

    return op(forward, backward, like=SelfAttention(), shapes="(n,l,6)->(n,l,6)")


@correct
def sliding_window_attention_reads_only_its_band():
    """Each query sees itself and four keys before it, and each tile loads only those keys."""
    window = 5

    def bands(q, k):
        for rows in spans(q.shape[-2], 16):
            keys = slice(max(0, rows.start - window + 1), rows.stop)
            lag = np.arange(rows.start, rows.stop)[:, None] - np.arange(keys.start, keys.stop)
            at, to = np.s_[..., rows, :], np.s_[..., keys, :]
            scores = q[at] @ flip(k[to]) / math.sqrt(q.shape[-1])
            yield at, to, softmax_or_zeros(np.where((lag >= 0) & (lag < window), scores, -np.inf))

    def forward(q, k, v):
        if not q.shape[:-1] == k.shape[:-1] == v.shape[:-1]:
            raise ValueError("the batches and lengths must be equal")
        out = np.empty(v.shape)
        for at, to, p in bands(q, k):
            out[at] = p @ v[to]
        return out, (q, k, v)

    def backward(g, cache):
        q, k, v = cache
        dq, dk, dv = (np.zeros(a.shape) for a in cache)
        for at, to, p in bands(q, k):
            ds = through_softmax(p, g[at] @ flip(v[to])) / math.sqrt(q.shape[-1])
            dq[at] = ds @ k[to]
            dk[to] += flip(ds) @ q[at]
            dv[to] += flip(p) @ g[at]
        return dq, dk, dv

    def reference(q, k, v):
        band = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
        band = band.tril().triu(1 - window)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=band)

    return op(forward, backward, like=reference, shapes="(n,l,e),(n,l,e),(n,l,v)->(n,l,v)")
