"""Attention kernels and layers, each with one fault."""

import math

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import faulty, op

ATTENTION = "scaled_dot_product_attention"


def flip(a):
    return a.swapaxes(-1, -2)


def softmax(scores):
    top = scores.max(-1, keepdims=True)
    e = np.exp(scores - np.where(np.isneginf(top), 0, top))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def attend(q, k, v, scale, allowed=True):
    p = softmax(np.where(allowed, q @ flip(k) * scale, -np.inf))
    return p @ v, (q, k, v, p, scale)


def attend_backward(g, cache):
    q, k, v, p, scale = cache
    dp = g @ flip(v)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    return ds @ k, flip(ds) @ q, flip(p) @ g


@faulty("block", "missing-term")
def streaming_accumulator_is_not_rescaled():
    """When a later key tile raises the maximum, the sum is rescaled but the output is not."""

    def forward(q, k, v):
        scale = q.shape[-1] ** -0.5
        top = np.full((*q.shape[:2], 1), -np.inf)
        total = np.zeros_like(top)
        acc = np.zeros((*q.shape[:2], v.shape[-1]))
        for start in range(0, k.shape[1], 64):
            s = q @ flip(k[:, start : start + 64]) * scale
            new_top = np.maximum(top, s.max(-1, keepdims=True))
            shrink, e = np.exp(top - new_top), np.exp(s - new_top)
            total = total * shrink + e.sum(-1, keepdims=True)
            acc = acc + e @ v[:, start : start + 64]
            top = new_top
        return acc / total, (q, k, v, scale)

    def backward(g, cache):
        return attend_backward(g, attend(*cache)[1])

    return op(forward, backward, like=ATTENTION)


@faulty("block", "mask", "indexing")
def causal_mask_uses_rows_within_the_tile():
    """The causal test omits the query tile's offset, so queries past 32 see too few keys."""

    def forward(q, k, v, is_causal=False):
        allowed = np.ones((q.shape[1], k.shape[1]), bool)
        if is_causal:
            for start in range(0, len(allowed), 32):
                rows = np.arange(min(32, len(allowed) - start))
                allowed[start : start + 32] = rows[:, None] >= np.arange(k.shape[1])
        return attend(q, k, v, q.shape[-1] ** -0.5, allowed)

    return op(forward, attend_backward, like=ATTENTION)


@faulty("mask")
def finite_fill_lets_empty_rows_attend_everywhere():
    """Masked scores get a finite value, so a row with no keys averages all the values."""

    def forward(q, k, v, attn_mask=None):
        scale = q.shape[-1] ** -0.5
        scores = q @ flip(k) * scale
        if attn_mask is not None:
            scores = np.where(attn_mask, scores, -1e30)
        p = softmax(scores)
        return p @ v, (q, k, v, p, scale)

    return op(forward, attend_backward, like=ATTENTION)


@faulty("block", "missing-term")
def softmax_correction_is_summed_per_key_tile():
    """The backward's row correction covers only the current tile of 128 keys."""

    def forward(q, k, v, scale=None):
        return attend(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale)

    def backward(g, cache):
        q, k, v, p, scale = cache
        dq, dk, dv = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape)
        for start in range(0, k.shape[1], 128):
            keys = slice(start, start + 128)
            part, dp = p[..., keys], g @ flip(v[:, keys])
            delta = (part * dp).sum(-1, keepdims=True)
            ds = part * (dp - delta) * scale
            dq += ds @ k[:, keys]
            dk[:, keys] = flip(ds) @ q
            dv[:, keys] = flip(part) @ g
        return dq, dk, dv

    return op(forward, backward, like=ATTENTION)


@faulty("transpose", "memory-order", "indexing", "wrong-axis")
def heads_are_merged_without_moving_their_axis():
    """The heads' outputs are reshaped straight back, which mixes heads with positions."""

    def split(a):
        return a.reshape(*a.shape[:2], 2, -1).swapaxes(1, 2)

    def merge(a):
        return a.swapaxes(1, 2).reshape(len(a), a.shape[2], -1)

    def forward(q, k, v):
        out, cache = attend(split(q), split(k), split(v), (q.shape[-1] // 2) ** -0.5)
        return out.reshape(q.shape), cache

    def backward(g, cache):
        return tuple(merge(d) for d in attend_backward(split(g), cache))

    def two_heads(q, k, v):
        parts = [a.unflatten(-1, (2, -1)).transpose(1, 2) for a in (q, k, v)]
        return F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    return op(forward, backward, like=two_heads, shapes="(n,l,2*e),(n,s,2*e),(n,s,2*e)")


@faulty("indexing", "swapped")
def grouped_queries_pick_their_keys_by_remainder():
    """Query head h uses key head h % count instead of h // group size."""

    def forward(q, k, v):
        owner = np.arange(q.shape[1]) % k.shape[1]
        out, cache = attend(q, k[:, owner], v[:, owner], q.shape[-1] ** -0.5)
        return out, (cache, owner, k.shape, v.shape)

    def backward(g, cache):
        inner, owner, k_shape, v_shape = cache
        dq, wide_k, wide_v = attend_backward(g, inner)
        dk, dv = np.zeros(k_shape), np.zeros(v_shape)
        for head, source in enumerate(owner):
            dk[:, source] += wide_k[:, head]
            dv[:, source] += wide_v[:, head]
        return dq, dk, dv

    def grouped(q, k, v):
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        return F.scaled_dot_product_attention(q, k, v)

    return op(forward, backward, like=grouped, shapes="(2,2*h,l,e),(2,h,s,e),(2,h,s,e)")


@faulty("size-factor", "wrong-argument", "wrong-axis")
def another_scores_are_scaled_by_the_value_width():
    """Scores are divided by the root of the values' width instead of the keys' width."""

    def forward(q, k, v):
        return attend(q, k, v, 1 / math.sqrt(v.shape[-1]))

    return op(forward, attend_backward, like=ATTENTION)
