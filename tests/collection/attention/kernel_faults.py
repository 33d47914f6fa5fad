"""Faulty attention kernels: flash tiles, split keys, masks, windows and grouped heads."""

import numpy as np
import torch

from tests.collection.registry import faulty, op

SDPA = "scaled_dot_product_attention"


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _t(a):
    return a.swapaxes(-1, -2)


def _scale(q, scale=None):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _causal(q, k):
    return np.tri(q.shape[-2], k.shape[-2], dtype=bool)


def _softmax(scores):
    top = scores.max(-1, keepdims=True)
    e = np.exp(scores - np.where(np.isneginf(top), 0, top))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def _attend(q, k, v, scale=None, keep=True):
    scale = _scale(q, scale)
    p = _softmax(np.where(keep, q @ _t(k) * scale, -np.inf))
    return p @ v, (q, k, v, p, scale)


def _attend_backward(g, cache):
    q, k, v, p, scale = cache
    dp = g @ _t(v)
    ds = p * (dp - (dp * p).sum(-1, keepdims=True)) * scale
    return ds @ k, _t(ds) @ q, _t(p) @ g


@faulty("block", "missing-term")
def flash_accumulator_is_never_rescaled():
    """The running sum is corrected for a new maximum, but the output accumulator is not."""

    def forward(q, k, v):
        top = np.full((*q.shape[:-1], 1), -np.inf)
        total = np.zeros_like(top)
        acc = np.zeros((*q.shape[:-1], v.shape[-1]))
        for keys in _tiles(k.shape[-2], 64):
            scores = q @ _t(k[..., keys, :]) * _scale(q)
            new = np.maximum(top, scores.max(-1, keepdims=True))
            alpha, e = np.exp(top - new), np.exp(scores - new)
            total = alpha * total + e.sum(-1, keepdims=True)
            acc = acc + e @ v[..., keys, :]
            top = new
        return acc / total, (q, k, v)

    def backward(g, cache):
        return _attend_backward(g, _attend(*cache)[1])

    return op(forward, backward, like=SDPA)


@faulty("block", "mask")
def causal_mask_uses_rows_local_to_the_tile():
    """The causal test omits the query tile's offset, so queries past 32 see too few keys."""

    def forward(q, k, v, is_causal=False):
        keep = np.ones((q.shape[-2], k.shape[-2]), bool)
        if is_causal:
            for tile in _tiles(q.shape[-2], 32):
                rows = np.arange(tile.stop - tile.start)
                keep[tile] = rows[:, None] >= np.arange(k.shape[-2])
        return _attend(q, k, v, keep=keep)

    return op(forward, _attend_backward, like=SDPA)


@faulty("block", "missing-term")
def flash_backward_stores_dq_per_key_tile():
    """Each tile of 128 keys stores its part of dq instead of adding it, so the last one wins."""

    def forward(q, k, v, scale=None):
        out, cache = _attend(q, k, v, scale)
        return out, (out, *cache)

    def backward(g, cache):
        out, q, k, v, p, scale = cache
        delta = (g * out).sum(-1, keepdims=True)
        dq, dk, dv = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v)
        for keys in _tiles(k.shape[-2], 128):
            ds = p[..., keys] * (g @ _t(v[..., keys, :]) - delta) * scale
            dv[..., keys, :] = _t(p[..., keys]) @ g
            dk[..., keys, :] = _t(ds) @ q
            dq[...] = ds @ k[..., keys, :]
        return dq, dk, dv

    return op(forward, backward, like=SDPA, shapes="(n,h,l,e),(n,h,s,e),(n,h,s,e)")


@faulty("mask")
def fully_masked_query_averages_every_value():
    """Masked scores are set to -1e30, so a row with no key attends evenly to all of them."""

    def forward(q, k, v, attn_mask=None):
        scores = q @ _t(k) * _scale(q)
        if attn_mask is not None:
            scores = np.where(attn_mask, scores, -1e30)
        p = _softmax(scores)
        return p @ v, (q, k, v, p, _scale(q))

    return op(forward, _attend_backward, like=SDPA)


@faulty("mask", "ignored-option")
def flash_recomputation_forgets_the_causal_mask():
    """The backward rebuilds the probabilities from the scores without the causal mask."""

    def forward(q, k, v, is_causal=False, scale=None):
        keep = _causal(q, k) if is_causal else True
        return _attend(q, k, v, scale, keep)[0], (q, k, v, _scale(q, scale), keep)

    def backward(g, cache):
        q, k, v, scale, _keep = cache
        p = _softmax(q @ _t(k) * scale)
        return _attend_backward(g, (q, k, v, p, scale))

    return op(forward, backward, like=SDPA, dtype="float32")


@faulty("block", "missing-term")
def split_key_merge_ignores_each_maximum():
    """Splits of 256 keys are merged by their local sums, without aligning their maxima."""

    def forward(q, k, v):
        parts, tops, totals = [], [], []
        for keys in _tiles(k.shape[-2], 256):
            scores = q @ _t(k[..., keys, :]) * _scale(q)
            tops.append(scores.max(-1, keepdims=True))
            e = np.exp(scores - tops[-1])
            totals.append(e.sum(-1, keepdims=True))
            parts.append(e @ v[..., keys, :] / totals[-1])
        shares = np.stack(totals)
        return (shares * np.stack(parts)).sum(0) / shares.sum(0), (q, k, v)

    def backward(g, cache):
        return _attend_backward(g, _attend(*cache)[1])

    return op(forward, backward, like=SDPA)


@faulty("memory-order", "wrong-axis", "swapped", "indexing")
def grouped_heads_fold_gradients_in_the_wrong_order():
    """Key heads are repeated side by side, but their gradients are folded as if tiled."""

    def reference(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def forward(q, k, v):
        return _attend(q, k.repeat(2, axis=1), v.repeat(2, axis=1))

    def fold(d):
        return d.reshape(len(d), 2, -1, *d.shape[2:]).sum(1)

    def backward(g, cache):
        dq, dk, dv = _attend_backward(g, cache)
        return dq, fold(dk), fold(dv)

    return op(forward, backward, like=reference, shapes="(n,4,l,e),(n,2,s,e),(n,2,s,e)")


@faulty("block", "mask")
def sliding_window_skips_a_tile_it_still_needs():
    """The first key tile of a window is found by rounding up, which loses the window's start."""
    window, block = 8, 16

    def band(length):
        return np.tri(length, dtype=bool) & ~np.tri(length, k=-window, dtype=bool)

    def reference(q, k, v):
        mask = torch.as_tensor(band(q.shape[-2]), device=q.device)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def forward(q, k, v):
        keep = band(q.shape[-2])
        for rows in _tiles(q.shape[-2], block):
            first = (max(rows.start - window + 1, 0) + block - 1) // block
            keep[rows, : first * block] = False
        return _attend(q, k, v, keep=keep)

    return op(forward, _attend_backward, like=reference, shapes="(n,l,e),(n,l,e),(n,l,e)")


@faulty("block", "mask")
def masked_attention_judges_a_tile_by_its_corners():
    """A 16 by 16 tile whose four corners may attend is taken as full, and goes unmasked."""

    def forward(q, k, v, attn_mask=None):
        if attn_mask is None:
            return _attend(q, k, v)
        keep = np.broadcast_to(attn_mask, (*q.shape[:-1], k.shape[-2])).copy()
        for rows in _tiles(q.shape[-2], 16):
            for keys in _tiles(k.shape[-2], 16):
                tile = keep[..., rows, keys]
                if tile.shape[-2:] == (16, 16):
                    full = tile[..., ::15, ::15].all((-1, -2), keepdims=True)
                    tile |= full
        return _attend(q, k, v, keep=keep)

    return op(forward, _attend_backward, like=SDPA)
