"""Tiled and plain attention, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op

SDPA = "scaled_dot_product_attention"


def _t(a):
    return a.swapaxes(-1, -2)


def _softmax(scores):
    top = scores.max(-1, keepdims=True)
    e = np.exp(scores - np.where(np.isneginf(top), 0, top))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1, total)


def _backward(g, cache):
    q, k, v, scores, scale = cache
    p = _softmax(scores)
    dp = g @ _t(v)
    ds = p * (dp - (dp * p).sum(-1, keepdims=True)) * scale
    return ds @ k, _t(ds) @ q, _t(p) @ g


def _torch_attention(q, k, v):
    return torch.softmax(q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5, -1) @ v


@faulty("block", "missing-term")
def flash_forward_rescales_its_sum_but_not_its_output():
    """When a later key tile raises the running maximum, the output so far is not rescaled."""

    def forward(q, k, v):
        scale = q.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        top, total, out = -np.inf, 0, 0
        for start in range(0, k.shape[-2], 64):
            tile = scores[..., start : start + 64]
            new_top = np.maximum(top, tile.max(-1, keepdims=True))
            shrink, e = np.exp(top - new_top), np.exp(tile - new_top)
            total = total * shrink + e.sum(-1, keepdims=True)
            out = out + e @ v[..., start : start + 64, :]
            top = new_top
        return out / total, (q, k, v, scores, scale)

    return op(forward, _backward, like=SDPA)


@faulty("block", "mask")
def causal_kernel_numbers_queries_within_their_tile():
    """The causal test lacks the tile's offset, so queries past the first 32 see too few keys."""

    def forward(q, k, v, is_causal=False):
        scale = q.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        keys = np.arange(k.shape[-2])
        if is_causal:
            for start in range(0, q.shape[-2], 32):
                tile = scores[..., start : start + 32, :]
                rows = np.arange(tile.shape[-2])
                tile[..., keys > rows[:, None]] = -np.inf
        return _softmax(scores) @ v, (q, k, v, scores, scale)

    return op(forward, _backward, like=SDPA)


@faulty("mask", "block", "overflow")
def flash_forward_is_poisoned_by_a_masked_first_tile():
    """A row whose first 16 keys are masked takes -inf from -inf, and its later keys are lost."""

    def forward(q, k, v, attn_mask=None):
        scale = q.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        if attn_mask is not None:
            scores = np.where(attn_mask, scores, -np.inf)
        top, total, out = -np.inf, 0, 0
        with np.errstate(invalid="ignore"):
            for start in range(0, k.shape[-2], 16):
                tile = scores[..., start : start + 16]
                new_top = np.maximum(top, tile.max(-1, keepdims=True))
                shift = new_top
                shrink, e = np.exp(top - shift), np.exp(tile - shift)
                total = total * shrink + e.sum(-1, keepdims=True)
                out = out * shrink + e @ v[..., start : start + 16, :]
                top = new_top
            out = np.where(np.isneginf(top), 0, out / total)
        return out, (q, k, v, scores, scale)

    return op(forward, _backward, like=SDPA)


@faulty("memory-order", "wrong-argument", "swapped", "indexing")
def grouped_query_kernel_picks_its_key_head_by_remainder():
    """Query head h reads key head h % 2 where neighbouring heads should share h // 2."""

    def forward(q, k, v):
        owner = np.arange(4) % 2
        k, v, scale = k[owner], v[owner], q.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        return _softmax(scores) @ v, (owner, (q, k, v, scores, scale))

    def backward(g, cache):
        owner, inner = cache
        dq, dk, dv = _backward(g, inner)
        dk, dv = (np.stack([d[owner == h].sum(0) for h in range(2)]) for d in (dk, dv))
        return dq, dk, dv

    def grouped(q, k, v):
        return _torch_attention(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0))

    return op(forward, backward, like=grouped, shapes="(4,l,e),(2,s,e),(2,s,v)->(4,l,v)")


@faulty("mask", "ignored-option")
def attention_backward_recomputes_scores_without_the_mask():
    """To save memory the backward rebuilds the scores, and leaves the mask out when it does."""

    def masked_scores(q, k, mask):
        scores = q @ _t(k) * q.shape[-1] ** -0.5
        return scores if mask is None else np.where(mask, scores, -np.inf)

    def forward(q, k, v, attn_mask=None):
        return _softmax(masked_scores(q, k, attn_mask)) @ v, (q, k, v, attn_mask)

    def backward(g, cache):
        q, k, v, _mask = cache
        return _backward(g, (q, k, v, masked_scores(q, k, None), q.shape[-1] ** -0.5))

    return op(forward, backward, like=SDPA)


@faulty("size-factor", "wrong-argument", "wrong-axis", "misused-option")
def attention_takes_its_default_scale_from_the_values():
    """The default scale is one over the root of the value width, not of the key width."""

    def forward(q, k, v, scale=None):
        if scale is None:
            scale = v.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        return _softmax(scores) @ v, (q, k, v, scores, scale)

    return op(forward, _backward, like=SDPA)


@faulty("memory-order", "transpose")
def two_heads_are_joined_by_a_bare_reshape():
    """The heads' outputs are reshaped without moving the head axis back, which mixes tokens."""

    def split(a):
        return a.reshape(a.shape[0], a.shape[1], 2, -1).swapaxes(1, 2)

    def join(a):
        return a.swapaxes(1, 2).reshape(a.shape[0], a.shape[2], -1)

    def forward(q, k, v):
        shape = q.shape
        q, k, v = split(q), split(k), split(v)
        scale = q.shape[-1] ** -0.5
        scores = q @ _t(k) * scale
        return (_softmax(scores) @ v).reshape(shape), (q, k, v, scores, scale)

    def backward(g, cache):
        return tuple(join(d) for d in _backward(split(g), cache))

    def two_heads(*inputs):
        heads = [a.unflatten(-1, (2, -1)).transpose(1, 2) for a in inputs]
        return _torch_attention(*heads).transpose(1, 2).flatten(2)

    return op(forward, backward, like=two_heads, shapes="(n,l,2*e),(n,s,2*e),(n,s,2*e)")


@faulty("factor", "transpose")
def rotary_backward_turns_the_same_way_as_its_forward():
    """The backward reuses the forward rotation without negating the sine."""

    def turn(x, cos, sin):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(x, angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return turn(x, cos, sin), (cos, sin)

    def backward(g, cache):
        cos, sin = cache
        return turn(g, cos, sin)

    def rotary(x, angle):
        a, b = x.chunk(2, -1)
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return op(forward, backward, like=rotary, shapes="(n,l,2*f),constant(l,f)")
