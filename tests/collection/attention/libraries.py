"""Correct attention, as tiled kernels, as library ops and as an exercise."""

import math

import numpy as np
import torch

from tests.collection.registry import correct, op

ATTENTION = "scaled_dot_product_attention"


def tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def finite(top):
    return np.where(np.isneginf(top), 0, top)


def sum_to(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def flash_forward(q, k, v, scale, visible, block):
    """Online attention, where visible(rows, keys) gives the mask of a tile."""
    out = np.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)
    top = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)
    total = np.zeros_like(top)

    def scores():
        for rows in tiles(q.shape[-2], block):
            for keys in tiles(k.shape[-2], block):
                seen = visible(rows, keys)
                if seen.any():
                    i, j = (..., rows, slice(None)), (..., keys, slice(None))
                    yield i, j, np.where(seen, q[i] @ k[j].mT * scale, -np.inf)

    for i, j, s in scores():
        new = np.maximum(top[i], s.max(-1, keepdims=True))
        p, fade = np.exp(s - finite(new)), np.exp(top[i] - finite(new))
        total[i] = total[i] * fade + p.sum(-1, keepdims=True)
        out[i] = out[i] * fade + p @ v[j]
        top[i] = new
    total[total == 0] = 1
    out /= total
    return out, (q, k, v, scale, scores, out, finite(top), total)


def flash_backward(g, cache):
    q, k, v, scale, scores, out, top, total = cache
    dq, dk, dv = (np.zeros(a.shape, a.dtype) for a in (q, k, v))
    delta = (g * out).sum(-1, keepdims=True)
    for i, j, s in scores():
        p = np.exp(s - top[i]) / total[i]
        ds = p * (g[i] @ v[j].mT - delta[i]) * scale
        dq[i] += ds @ k[j]
        dk[j] += sum_to(ds.mT @ q[i], k[j].shape)
        dv[j] += sum_to(p.mT @ g[i], v[j].shape)
    return dq, dk, dv


def lag(rows, keys):
    return np.arange(rows.start, rows.stop)[:, None] - np.arange(keys.start, keys.stop)


def attend(q, k, v, attn_mask=None, is_causal=False, scale=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    s = q @ k.mT * scale
    if is_causal:
        s = np.where(np.tri(*s.shape[-2:], dtype=bool), s, -np.inf)
    if attn_mask is not None:
        s = np.where(attn_mask, s, -np.inf)
    e = np.exp(s - finite(s.max(-1, keepdims=True)))
    p = e / np.maximum(e.sum(-1, keepdims=True), 1)

    def pull(g):
        dp = g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
        return sum_to(ds @ k, q.shape), sum_to(ds.mT @ q, k.shape), sum_to(p.mT @ g, v.shape)

    return p @ v, pull


@correct
def flash_attention_skipping_masked_tiles():
    """Flash attention with a mask, causality and a scale, giving zeros for rows with no key."""

    def forward(q, k, v, attn_mask=None, is_causal=False, scale=None):
        mask = np.asarray(True if attn_mask is None else attn_mask)
        mask = np.broadcast_to(mask, (*mask.shape[:-2], q.shape[-2], k.shape[-2]))

        def visible(rows, keys):
            tile = mask[..., rows, keys]
            return tile & (lag(rows, keys) >= 0) if is_causal else tile

        scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        return flash_forward(q, k, v, scale, visible, block=32)

    return op(forward, flash_backward, like=ATTENTION)


@correct
def sliding_window_flash_attention():
    """Flash self-attention over the last five positions, which visits only tiles on the band."""

    def reference(q, k, v):
        behind = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
        band = (behind >= 0) & (behind < 5)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=band)

    def visible(rows, keys):
        if keys.start >= rows.stop or keys.stop + 4 <= rows.start:
            return np.False_
        return (lag(rows, keys) >= 0) & (lag(rows, keys) < 5)

    def forward(q, k, v):
        return flash_forward(q, k, v, q.shape[-1] ** -0.5, visible, block=16)

    return op(forward, flash_backward, like=reference, shapes="(n,l,e),(n,l,e),(n,l,v)->(n,l,v)")


@correct
def attention_split_over_keys_and_merged():
    """Float32 attention in which each split of the keys attends alone before a weighted merge."""

    def forward(q, k, v, scale=None):
        scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        splits = tiles(k.shape[-2], 48)
        scores = [q @ k[..., t, :].mT * scale for t in splits]
        tops = [s.max(-1, keepdims=True) for s in scores]
        local = [np.exp(s - m) for s, m in zip(scores, tops)]
        fades = np.exp(np.stack(tops) - np.max(tops, axis=0))
        fades /= sum(f * e.sum(-1, keepdims=True) for f, e in zip(fades, local))
        out = sum(f * (e @ v[..., t, :]) for f, e, t in zip(fades, local, splits))
        return out, (q, k, v, scale, splits, [f * e for f, e in zip(fades, local)])

    def backward(g, cache):
        q, k, v, scale, splits, weights = cache
        dps = [g @ v[..., t, :].mT for t in splits]
        delta = sum((p * dp).sum(-1, keepdims=True) for p, dp in zip(weights, dps))
        dss = [p * (dp - delta) * scale for p, dp in zip(weights, dps)]
        dq = sum(ds @ k[..., t, :] for ds, t in zip(dss, splits))
        dk = np.concatenate([ds.mT @ q for ds in dss], axis=-2)
        dv = np.concatenate([p.mT @ g for p in weights], axis=-2)
        return sum_to(dq, q.shape), sum_to(dk, k.shape), sum_to(dv, v.shape)

    return op(forward, backward, like=ATTENTION, dtype="float32")


@correct
def attention_broadcasting_heads_and_masks():
    """Attention of any rank with broadcast batches and masks, and zeros for fully masked rows."""
    return op(attend, lambda g, pull: pull(g), like=ATTENTION)


@correct
def two_head_causal_self_attention_module():
    """Causal self-attention of two heads from one packed projection, held to a module."""

    class SelfAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = torch.nn.Linear(4, 12, bias=False)

        def forward(self, x):
            parts = [p.unflatten(-1, (2, 2)).transpose(-2, -3) for p in self.packed(x).chunk(3, -1)]
            y = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
            return y.transpose(-2, -3).flatten(-2)

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(12)
        module = SelfAttention()

    def split(x):
        return x.reshape(*x.shape[:-1], 2, 2).swapaxes(-2, -3)

    def join(x):
        return x.swapaxes(-2, -3).reshape(*x.shape[:-3], -1, 4)

    def forward(x, weight):
        y, pull = attend(*map(split, np.split(x @ weight.T, 3, -1)), is_causal=True)
        return join(y), (x, weight, pull)

    def backward(g, cache):
        x, weight, pull = cache
        d = np.concatenate([join(part) for part in pull(split(g))], -1)
        return d @ weight, d.reshape(-1, 12).T @ x.reshape(-1, 4)

    return op(forward, backward, like=module, shapes="(n,l,4)->(n,l,4)")


@correct
def attention_one_sequence_at_a_time():
    """Three-axis attention in a loop over the batch, hiding the future row by row."""

    def forward(q, k, v, is_causal=False):
        weights = np.zeros((len(q), q.shape[1], k.shape[1]))
        for b in range(len(q)):
            scores = np.dot(q[b], k[b].T) / np.sqrt(q.shape[-1])
            if is_causal:
                for i in range(len(scores)):
                    scores[i, i + 1 :] = -np.inf
            e = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights[b] = e / e.sum(axis=-1, keepdims=True)
        return np.array([weights[b].dot(v[b]) for b in range(len(q))]), (q, k, v, weights)

    def backward(g, cache):
        q, k, v, weights = cache
        dq, dk, dv = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
        for b, p in enumerate(weights):
            dp = g[b].dot(v[b].T)
            ds = p * (dp - np.sum(dp * p, axis=1)[:, None]) / np.sqrt(k.shape[2])
            dq[b], dk[b], dv[b] = ds.dot(k[b]), ds.T.dot(q[b]), p.T.dot(g[b])
        return dq, dk, dv

    return op(forward, backward, like=ATTENTION)
