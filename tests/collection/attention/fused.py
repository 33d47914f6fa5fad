"""Correct attention, as tiled kernels, library functions and plain lessons."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op


def _swap(a):
    return np.swapaxes(a, -1, -2)


def _tiles(length, width):
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def _sum_to(grad, shape):
    grad = grad.sum(axis=tuple(range(grad.ndim - len(shape))))
    return grad.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def _spread(*arrays):
    batch = np.broadcast_shapes(*(a.shape[:-2] for a in arrays))
    return [np.broadcast_to(a, batch + a.shape[-2:]) for a in arrays]


@correct
def tiled_attention_with_online_softmax():
    """Attention in 32 by 48 tiles with a running peak and sum, recomputed in the backward."""

    def score_tile(q, k, rows, keys, settings):
        mask, is_causal, scale = settings
        s = q[..., rows, :] @ _swap(k[..., keys, :]) * scale
        if is_causal:
            seen = np.arange(keys.start, keys.stop) <= np.arange(rows.start, rows.stop)[:, None]
            s = np.where(seen, s, -np.inf)
        if mask is not None:
            s = np.where(mask[..., rows, keys], s, -np.inf)
        return s

    def forward(query, key, value, attn_mask=None, is_causal=False, scale=None):
        q, k, v = _spread(query, key, value)
        if scale is None:
            scale = q.shape[-1] ** -0.5
        if attn_mask is not None:
            attn_mask = np.broadcast_to(attn_mask, q.shape[:-1] + k.shape[-2:-1])
        settings = attn_mask, is_causal, scale
        out = np.zeros(q.shape[:-1] + v.shape[-1:], q.dtype)
        peak = np.full((*q.shape[:-1], 1), np.finfo(q.dtype).min)
        total = np.zeros_like(peak)
        for rows in _tiles(q.shape[-2], 32):
            at = (..., rows, slice(None))
            for keys in _tiles(k.shape[-2], 48):
                if is_causal and keys.start >= rows.stop:
                    break
                s = score_tile(q, k, rows, keys, settings)
                higher = np.maximum(peak[at], s.max(-1, keepdims=True))
                shrink, p = np.exp(peak[at] - higher), np.exp(s - higher)
                total[at] = total[at] * shrink + p.sum(-1, keepdims=True)
                out[at] = out[at] * shrink + p @ v[..., keys, :]
                peak[at] = higher
        total[total == 0] = 1
        out /= total
        return out, (query, key, value, out.copy(), peak, total, settings)

    def backward(g, cache):
        *inputs, out, peak, total, settings = cache
        q, k, v = _spread(*inputs)
        dq, dk, dv = (np.zeros(a.shape, a.dtype) for a in (q, k, v))
        delta = (g * out).sum(-1, keepdims=True)
        for keys in _tiles(k.shape[-2], 48):
            to = (..., keys, slice(None))
            for rows in _tiles(q.shape[-2], 32):
                at = (..., rows, slice(None))
                p = np.exp(score_tile(q, k, rows, keys, settings) - peak[at]) / total[at]
                ds = p * (g[at] @ _swap(v[to]) - delta[at]) * settings[2]
                dv[to] += _swap(p) @ g[at]
                dk[to] += _swap(ds) @ q[at]
                dq[at] += ds @ k[to]
        return tuple(_sum_to(d, a.shape) for d, a in zip((dq, dk, dv), inputs, strict=True))

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def split_key_attention_in_single_precision():
    """Each run of 64 keys gives a partial result in base two, and a second pass merges them."""

    def forward(query, key, value, scale=None):
        q, k, v = _spread(query, key, value)
        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
        runs = _tiles(k.shape[-2], 64)
        scores = [q @ _swap(k[..., run, :]) * (scale * math.log2(math.e)) for run in runs]
        peaks = np.stack([s.max(-1, keepdims=True) for s in scores])
        terms = [np.exp2(s - peak) for s, peak in zip(scores, peaks, strict=True)]
        sums = np.stack([t.sum(-1, keepdims=True) for t in terms])
        parts = np.stack([t @ v[..., run, :] for t, run in zip(terms, runs, strict=True)])
        shares = np.exp2(peaks - peaks.max(0))
        shares /= (shares * sums).sum(0)
        return (shares * parts).sum(0), (query, key, value, terms, shares, scale)

    def backward(g, cache):
        *inputs, terms, shares, scale = cache
        q, k, v = _spread(*inputs)
        p = np.concatenate([t * share for t, share in zip(terms, shares, strict=True)], axis=-1)
        dp = g @ _swap(v)
        ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
        dq = sum(ds[..., run] @ k[..., run, :] for run in _tiles(k.shape[-2], 64))
        grads = dq, _swap(ds) @ q, _swap(p) @ g
        return tuple(_sum_to(d, a.shape) for d, a in zip(grads, inputs, strict=True))

    return op(forward, backward, like="scaled_dot_product_attention", dtype="float32")


@correct
def masked_attention_with_broadcast_batches():
    """Einsum attention of any rank that skips masked keys and gives zeros for an empty row."""

    def forward(query, key, value, attn_mask=None, is_causal=False, scale=None):
        if scale is None:
            scale = 1 / math.sqrt(query.shape[-1])
        scores = np.einsum("...le,...se->...ls", query * scale, key)
        allowed = np.ones(scores.shape, bool)
        if attn_mask is not None:
            allowed = allowed & attn_mask
        if is_causal:
            allowed = np.tril(allowed)
        scores = np.broadcast_to(scores, allowed.shape)
        peak = scores.max(-1, keepdims=True, where=allowed, initial=-np.inf)
        p = np.exp(scores - peak, where=allowed, out=np.zeros(scores.shape, scores.dtype))
        p /= np.maximum(p.sum(-1, keepdims=True), 1)
        return np.einsum("...ls,...sv->...lv", p, value), (query, key, value, p, scale)

    def backward(g, cache):
        query, key, value, p, scale = cache
        weighted = p * np.einsum("...lv,...sv->...ls", g, value)
        ds = scale * (weighted - p * weighted.sum(-1, keepdims=True))
        return (
            _sum_to(np.einsum("...ls,...se->...le", ds, key), query.shape),
            _sum_to(np.einsum("...ls,...le->...se", ds, query), key.shape),
            _sum_to(np.einsum("...ls,...lv->...sv", p, g), value.shape),
        )

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def two_head_self_attention_module():
    """Self-attention with a packed input projection, two heads and an output projection."""

    class SelfAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = torch.nn.Linear(6, 18)
            self.mix = torch.nn.Linear(6, 6)

        def forward(self, x):
            q, k, v = self.packed(x).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4).unbind(0)
            heads = torch.softmax(q @ k.transpose(-1, -2) / math.sqrt(3), dim=-1) @ v
            return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(x, w_in, b_in, w_out, b_out):
        n, length, _ = x.shape
        q, k, v = (x @ w_in.T + b_in).reshape(n, length, 3, 2, 3).transpose(2, 0, 3, 1, 4)
        scores = q @ _swap(k) / math.sqrt(3)
        p = np.exp(scores - scores.max(-1, keepdims=True))
        p /= p.sum(-1, keepdims=True)
        joined = (p @ v).transpose(0, 2, 1, 3).reshape(n, length, 6)
        return joined @ w_out.T + b_out, (x, w_in, w_out, q, k, v, p, joined)

    def backward(g, cache):
        x, w_in, w_out, q, k, v, p, joined = cache
        n, length, _ = x.shape
        d_heads = (g @ w_out).reshape(n, length, 2, 3).transpose(0, 2, 1, 3)
        dp = d_heads @ _swap(v)
        ds = p * (dp - (dp * p).sum(-1, keepdims=True)) / math.sqrt(3)
        parts = np.stack([ds @ k, _swap(ds) @ q, _swap(p) @ d_heads])
        d_packed = parts.transpose(1, 3, 0, 2, 4).reshape(n, length, 18)
        both = (0, 1)
        return (
            d_packed @ w_in,
            np.tensordot(d_packed, x, (both, both)),
            d_packed.sum(both),
            np.tensordot(g, joined, (both, both)),
            g.sum(both),
        )

    return op(forward, backward, like=SelfAttention(), shapes="(n,l,6)->(n,l,6)")


@correct
def attention_one_sentence_at_a_time():
    """Unmasked attention with a loop over the batch and plain matrices inside it."""

    def forward(query, key, value):
        batch, _, width = query.shape
        outputs, tables = [], []
        for b in range(batch):
            scores = query[b].dot(key[b].T) / np.sqrt(width)
            table = np.exp(scores - scores.max(axis=1).reshape(-1, 1))
            table = table / table.sum(axis=1).reshape(-1, 1)
            tables.append(table)
            outputs.append(table.dot(value[b]))
        return np.array(outputs), (query, key, value, tables)

    def backward(g, cache):
        query, key, value, tables = cache
        dq, dk, dv = np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape)
        for b, table in enumerate(tables):
            d_table = g[b].dot(value[b].T)
            average = (d_table * table).sum(axis=1).reshape(-1, 1)
            d_scores = table * (d_table - average) / np.sqrt(query.shape[2])
            dq[b] = d_scores.dot(key[b])
            dk[b] = d_scores.T.dot(query[b])
            dv[b] = table.T.dot(g[b])
        return dq, dk, dv

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def causal_attention_by_slicing_the_past():
    """Each word of one sentence looks at a slice of the words up to itself, with no mask."""

    def reference(q, k, v):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q[None], k[None], v[None], is_causal=True)[0]

    def weights_at(t, q, k):
        scores = k[: t + 1] @ q[t] / math.sqrt(len(q[t]))
        e = np.exp(scores - scores.max())
        return e / e.sum()

    def forward(q, k, v):
        return np.array([weights_at(t, q, k) @ v[: t + 1] for t in range(len(q))]), (q, k, v)

    def backward(g, cache):
        q, k, v = cache
        dq, dk, dv = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
        for t in range(len(q)):
            w = weights_at(t, q, k)
            dw = v[: t + 1] @ g[t]
            ds = w * (dw - w @ dw) / math.sqrt(len(q[t]))
            dq[t] = ds @ k[: t + 1]
            dk[: t + 1] += np.outer(ds, q[t])
            dv[: t + 1] += np.outer(w, g[t])
        return dq, dk, dv

    return op(forward, backward, like=reference, shapes="(l,e),(l,e),(l,v)->(l,v)")
