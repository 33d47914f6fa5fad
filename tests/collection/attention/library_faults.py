"""Attention with one bug each, mostly in tiled kernels with an online softmax."""

import numpy as np
import torch

from tests.collection.registry import faulty, op

ATTENTION = "scaled_dot_product_attention"


def tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def flip(x):
    return x.swapaxes(-1, -2)


def scores(q, k, scale=None):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return q @ flip(k) * scale, scale


def softmax(s):
    """A row with every key masked gives zeros."""
    top = s.max(-1, keepdims=True)
    e = np.exp(s - np.where(np.isneginf(top), 0, top))
    return e / np.maximum(e.sum(-1, keepdims=True), 1)


def attend(q, k, v, allowed=True, scale=None):
    s, scale = scores(q, k, scale)
    p = softmax(np.where(allowed, s, -np.inf))
    return p @ v, (q, k, v, p, scale)


def plain_forward(q, k, v):
    return attend(q, k, v)


def score_gradient(g, v, p):
    dp = g @ flip(v)
    return p * (dp - (dp * p).sum(-1, keepdims=True))


def plain_backward(g, cache):
    q, k, v, p, scale = cache
    ds = score_gradient(g, v, p) * scale
    return ds @ k, flip(ds) @ q, flip(p) @ g


@faulty("block", "missing-term")
def flash_forward_rescales_its_sum_but_not_its_accumulator():
    """When a later tile of 64 keys raises the maximum, the output so far keeps its old scale."""

    def forward(q, k, v):
        s, scale = scores(q, k)
        top, total, acc = -np.inf, 0.0, 0.0
        for keys in tiles(k.shape[-2], 64):
            new_top = np.maximum(top, s[..., keys].max(-1, keepdims=True))
            shrink, e = np.exp(top - new_top), np.exp(s[..., keys] - new_top)
            total = total * shrink + e.sum(-1, keepdims=True)
            acc = acc + e @ v[..., keys, :]
            top = new_top
        return acc / total, (q, k, v, np.exp(s - top) / total, scale)

    return op(forward, plain_backward, like=ATTENTION)


@faulty("block", "mask", "missing-term", "wrong-argument")
def causal_kernel_masks_with_rows_local_to_the_query_tile():
    """The causal test omits the query tile's offset, so queries past 32 see too few keys."""

    def forward(q, k, v, is_causal=False):
        allowed = np.ones((q.shape[-2], k.shape[-2]), dtype=bool)
        if is_causal:
            for rows in tiles(q.shape[-2], 32):
                positions = np.arange(rows.stop - rows.start)
                allowed[rows] = positions[:, None] >= np.arange(k.shape[-2])
        return attend(q, k, v, allowed)

    return op(forward, plain_backward, like=ATTENTION)


@faulty("block", "mask", "missing-term")
def causal_backward_starts_one_query_tile_too_late():
    """Key tiles of 64 meet query tiles of 128, and rounding up skips the diagonal's d_k and d_v."""

    def forward(q, k, v, is_causal=False):
        allowed = np.tri(q.shape[-2], k.shape[-2], dtype=bool) if is_causal else True
        out, cache = attend(q, k, v, allowed)
        return out, (*cache, is_causal)

    def backward(g, cache):
        q, k, v, p, scale, is_causal = cache
        ds = score_gradient(g, v, p) * scale
        dk, dv = np.zeros_like(k), np.zeros_like(v)
        for keys in tiles(k.shape[-2], 64):
            first = (keys.start + 127) // 128 if is_causal else 0
            for rows in tiles(q.shape[-2], 128)[first:]:
                dk[..., keys, :] += flip(ds[..., rows, keys]) @ q[..., rows, :]
                dv[..., keys, :] += flip(p[..., rows, keys]) @ g[..., rows, :]
        return ds @ k, dk, dv

    return op(forward, backward, like=ATTENTION)


@faulty("mask")
def finite_mask_value_makes_an_empty_row_attend_to_everything():
    """Masked scores become -1e30, so a query with no key gets the mean of the values, not zeros."""

    def forward(q, k, v, attn_mask=None):
        s, scale = scores(q, k)
        allowed = True if attn_mask is None else attn_mask
        p = softmax(np.where(allowed, s, -1e30))
        return p @ v, (q, k, v, p * allowed, scale)

    return op(forward, plain_backward, like=ATTENTION)


@faulty("block", "missing-term", "accumulation")
def flash_backward_stores_the_query_gradient_of_each_key_tile():
    """The query's gradient is stored, not added, so only the last tile of 128 keys counts."""

    def backward(g, cache):
        q, k, v, p, scale = cache
        ds = score_gradient(g, v, p) * scale
        dq, dk = np.zeros_like(q), np.zeros_like(k)
        for keys in tiles(k.shape[-2], 128):
            dk[..., keys, :] = flip(ds[..., keys]) @ q
            dq[...] = ds[..., keys] @ k[..., keys, :]
        return dq, dk, flip(p) @ g

    return op(plain_forward, backward, like=ATTENTION)


@faulty("block", "wrong-function", "wrong-argument", "missing-term", "accumulation")
def split_keys_are_merged_by_their_maxima_alone():
    """Splits of 256 keys are weighted by their largest score instead of their log-sum-exp."""

    def forward(q, k, v):
        s, scale = scores(q, k)
        splits = tiles(k.shape[-2], 256)
        outputs = [softmax(s[..., keys]) @ v[..., keys, :] for keys in splits]
        logs = [np.maximum.reduce(s[..., keys], axis=-1) for keys in splits]
        shares = softmax(np.stack(logs, axis=-1))
        out = sum(shares[..., i, None] * part for i, part in enumerate(outputs))
        return out, (q, k, v, softmax(s), scale)

    return op(forward, plain_backward, like=ATTENTION)


@faulty("lost-precision", "overflow")
def flash_kernel_saves_its_log_sum_exp_in_half_precision():
    """A float32 kernel recomputes probabilities from a log-sum-exp that it kept as float16."""

    def forward(q, k, v):
        s, _ = scores(q, k)
        top = s.max(-1, keepdims=True)
        lse = top + np.log(np.exp(s - top).sum(-1, keepdims=True, dtype=np.float64))
        return softmax(s) @ v, (q, k, v, lse.astype(np.float16))

    def backward(g, cache):
        q, k, v, lse = cache
        s, scale = scores(q, k)
        return plain_backward(g, (q, k, v, np.exp(s - lse).astype(q.dtype), scale))

    return op(forward, backward, like=ATTENTION, dtype="float32")


@faulty("memory-order", "wrong-axis", "swapped", "broadcasting", "repeated-indices", "indexing")
def grouped_query_backward_folds_heads_by_remainder():
    """Query head h reads key head h // 2, but its gradient is added to key head h % 2."""

    def reference(q, k, v):
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    def forward(q, k, v):
        return attend(q, np.repeat(k, 2, axis=1), np.repeat(v, 2, axis=1))

    def fold(d):
        return d.reshape(len(d), 2, 2, *d.shape[2:]).sum(1)

    def backward(g, cache):
        dq, dk, dv = plain_backward(g, cache)
        return dq, fold(dk), fold(dv)

    return op(forward, backward, like=reference, shapes="(n,4,l,e),(n,2,s,e),(n,2,s,e)->(n,4,l,e)")


@faulty("missing-term", "factor", "size-factor", "ignored-option")
def attention_lesson_scales_the_query_gradient_but_not_the_keys():
    """The scores' scale reaches the gradient of the queries and is left out of that of the keys."""

    def forward(q, k, v, scale=None):
        return attend(q, k, v, scale=scale)

    def backward(g, cache):
        q, k, v, p, scale = cache
        ds = score_gradient(g, v, p)
        return ds @ k * scale, flip(ds) @ q, flip(p) @ g

    return op(forward, backward, like=ATTENTION)
