"""Correct attention: tiled, split, windowed, rotary, general and plain."""

import math

import numpy as np
import torch
import torch.nn.functional as F

from tests.collection.registry import correct, op


def tiles(size, width):
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def flip(a):
    return a.swapaxes(-1, -2)


def finite_or_zero(peak):
    return np.where(np.isneginf(peak), 0, peak)


def unbroadcast(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def scale_of(query, scale):
    return 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale)


def same_batch(*arrays):
    if len({a.shape[:-2] for a in arrays}) > 1:
        raise ValueError("the kernel does not broadcast its batch axes")


def attend(query, key, value, scale, allowed=True):
    scores = np.where(allowed, query @ flip(key) * scale, -np.inf)
    powers = np.exp(scores - finite_or_zero(scores.max(-1, keepdims=True)))
    total = powers.sum(-1, keepdims=True)
    p = powers / np.where(total == 0, 1, total)
    return p @ value, (query, key, value, p, scale)


def attend_backward(g, cache):
    query, key, value, p, scale = cache
    dp = g @ flip(value)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    grads = ds @ key, flip(ds) @ query, flip(p) @ g
    return tuple(unbroadcast(grad, a.shape) for grad, a in zip(grads, cache))


@correct
def flash_attention_with_masks_and_skipped_tiles():
    """Tiled online attention that skips tiles above the diagonal and zeroes empty rows."""

    def score_tiles(query, key, mask, causal, scale):
        for rows in tiles(query.shape[-2], 32):
            for keys in tiles(key.shape[-2], 16):
                if causal and keys.start >= rows.stop:
                    break
                allowed = mask[..., rows, keys]
                if causal:
                    i, j = np.ogrid[rows, keys]
                    allowed = allowed & (j <= i)
                scores = query[..., rows, :] @ flip(key[..., keys, :]) * scale
                yield np.s_[..., rows, :], np.s_[..., keys, :], np.where(allowed, scores, -np.inf)

    def forward(query, key, value, attn_mask=None, is_causal=False, scale=None):
        same_batch(query, key, value)
        shape = query.shape[:-1]
        mask = np.broadcast_to(True if attn_mask is None else attn_mask, (*shape, key.shape[-2]))
        if mask.dtype != bool:
            raise TypeError("the mask must be boolean")
        plan = query, key, mask, is_causal, scale_of(query, scale)
        peak, total = np.full((*shape, 1), -np.inf), np.zeros((*shape, 1))
        out = np.zeros((*shape, value.shape[-1]))
        for rows, keys, scores in score_tiles(*plan):
            raised = np.maximum(peak[rows], scores.max(-1, keepdims=True))
            shift = finite_or_zero(raised)
            fade, powers = np.exp(peak[rows] - shift), np.exp(scores - shift)
            total[rows] = total[rows] * fade + powers.sum(-1, keepdims=True)
            out[rows] = out[rows] * fade + powers @ value[keys]
            peak[rows] = raised
        total[total == 0] = 1
        out /= total
        return out, (plan, value, out, finite_or_zero(peak), total)

    def backward(g, cache):
        plan, value, out, peak, total = cache
        query, key, *_, scale = plan
        dq, dk, dv = np.zeros_like(query), np.zeros_like(key), np.zeros_like(value)
        delta = (g * out).sum(-1, keepdims=True)
        for rows, keys, scores in score_tiles(*plan):
            p = np.exp(scores - peak[rows]) / total[rows]
            ds = p * (g[rows] @ flip(value[keys]) - delta[rows]) * scale
            dq[rows] += ds @ key[keys]
            dk[keys] += flip(ds) @ query[rows]
            dv[keys] += flip(p) @ g[rows]
        return dq, dk, dv

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def attention_split_over_keys_then_combined():
    """Float32 attention whose splits of the keys work alone and are merged by their maxima."""

    def forward(query, key, value, scale=None):
        same_batch(query, key, value)
        scale, peaks, sums, outs = scale_of(query, scale), [], [], []
        for keys in tiles(key.shape[-2], 64):
            scores = query @ flip(key[..., keys, :]) * scale
            peaks.append(scores.max(-1, keepdims=True))
            powers = np.exp(scores - peaks[-1])
            sums.append(powers.sum(-1, keepdims=True))
            outs.append(powers @ value[..., keys, :])
        peak = np.max(peaks, axis=0)
        fades = np.exp(np.stack(peaks) - peak)
        total = (fades * np.stack(sums)).sum(0)
        out = (fades * np.stack(outs)).sum(0) / total
        return out, (query, key, value, out, peak, total, scale)

    def backward(g, cache):
        query, key, value, out, peak, total, scale = cache
        delta, dq, dk, dv = (g * out).sum(-1, keepdims=True), [], [], []
        for keys in tiles(key.shape[-2], 64):
            p = np.exp(query @ flip(key[..., keys, :]) * scale - peak) / total
            ds = p * (g @ flip(value[..., keys, :]) - delta) * scale
            dq.append(ds @ key[..., keys, :])
            dk.append(flip(ds) @ query)
            dv.append(flip(p) @ g)
        return np.sum(dq, axis=0), np.concatenate(dk, axis=-2), np.concatenate(dv, axis=-2)

    return op(forward, backward, like="scaled_dot_product_attention", dtype="float32")


@correct
def sliding_window_attention_with_shared_key_heads():
    """Causal attention over the last five keys, in bands, with two query heads per key head."""

    def reference(query, key, value):
        steps = torch.arange(query.shape[1], device=query.device)
        lag = steps[:, None] - steps
        key, value = key.repeat_interleave(2, dim=0), value.repeat_interleave(2, dim=0)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=(lag >= 0) & (lag < 5))

    def forward(query, key, value):
        out, saved = np.empty((*query.shape[:2], value.shape[2])), []
        for head in range(4):
            for rows in tiles(query.shape[1], 16):
                band = slice(max(rows.start - 4, 0), rows.stop)
                i, j = np.ogrid[rows, band]
                mine, shared = (head, rows), (head // 2, band)
                blocks, allowed = (query[mine], key[shared], value[shared]), (j <= i) & (j > i - 5)
                out[mine], cache = attend(*blocks, scale_of(query, None), allowed)
                saved.append((mine, shared, cache))
        return out, (saved, query.shape, key.shape, value.shape)

    def backward(g, cache):
        saved, *shapes = cache
        dq, dk, dv = (np.zeros(shape) for shape in shapes)
        for mine, shared, block in saved:
            dq[mine], dk_band, dv_band = attend_backward(g[mine], block)
            dk[shared] += dk_band
            dv[shared] += dv_band
        return dq, dk, dv

    return op(forward, backward, like=reference, shapes="(4,t,e),(2,t,e),(2,t,v)")


@correct
def rotary_kernel_runs_backwards_with_negated_sines():
    """A float32 rotary embedding whose backward is the same kernel turning the other way."""

    def reference(x, angle):
        first, second = x.chunk(2, dim=-1)
        angle = torch.cat([angle, angle], dim=-1)
        return x * angle.cos() + torch.cat([-second, first], dim=-1) * angle.sin()

    def rotate(x, cos, sin):
        half, out = cos.shape[1], np.empty_like(x)
        for steps in tiles(len(cos), 32):
            first, second = x[:, steps, :half], x[:, steps, half:]
            out[:, steps, :half] = first * cos[steps] - second * sin[steps]
            out[:, steps, half:] = second * cos[steps] + first * sin[steps]
        return out

    def forward(x, angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return rotate(x, cos, sin), (cos, sin)

    def backward(g, cache):
        cos, sin = cache
        return rotate(g, cos, -sin)

    return op(forward, backward, like=reference, shapes="(n,t,2*f),constant(t,f)", dtype="float32")


@correct
def attention_broadcasts_heads_and_masks():
    """Library attention with any batch axes, broadcasting, boolean masks and empty rows."""

    def forward(query, key, value, attn_mask=None, is_causal=False, scale=None):
        allowed = np.ones((query.shape[-2], key.shape[-2]), bool)
        if is_causal:
            allowed = np.tril(allowed)
        if attn_mask is not None:
            allowed = allowed & attn_mask
        return attend(query, key, value, scale_of(query, scale), allowed)

    shapes = "(n,h,l,e),(n,h,s,e),(n,h,s,v)"
    return op(forward, attend_backward, like="scaled_dot_product_attention", shapes=shapes)


@correct
def self_attention_layer_with_a_packed_projection():
    """Library two-headed self-attention with one packed projection, held to a module."""

    class SelfAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.packed = torch.nn.Linear(6, 18)
            self.mix = torch.nn.Linear(6, 6, bias=False)

        def forward(self, x):
            query, key, value = self.packed(x).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4)
            heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
            return self.mix(heads.transpose(1, 2).flatten(2))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(12)
        module = SelfAttention()

    def forward(x, packed, bias, mix):
        n, t, _ = x.shape
        parts = (x @ packed.T + bias).reshape(n, t, 3, 2, 3).transpose(2, 0, 3, 1, 4)
        heads, inner = attend(*parts, 3**-0.5, np.tri(t, dtype=bool))
        joined = heads.swapaxes(1, 2).reshape(n, t, 6)
        return joined @ mix.T, (x, packed, mix, joined, inner)

    def backward(g, cache):
        x, packed, mix, joined, inner = cache
        n, t, _ = x.shape
        d_parts = attend_backward((g @ mix).reshape(n, t, 2, 3).swapaxes(1, 2), inner)
        dz = np.stack(d_parts).transpose(1, 3, 0, 2, 4).reshape(n, t, 18)
        d_packed, d_mix = np.einsum("nto,nti->oi", dz, x), np.einsum("nto,nti->oi", g, joined)
        return dz @ packed, d_packed, dz.sum((0, 1)), d_mix

    return op(forward, backward, like=module, shapes="(n,t,6)")


@correct
def attention_one_query_at_a_time():
    """A learner's attention that loops over queries and, if causal, slices off the future."""

    def forward(query, key, value, is_causal=False):
        n, length, e = query.shape
        if len(key) != n or len(value) != n:
            raise ValueError("one set of keys and values for each example")
        out, weights = np.zeros((n, length, value.shape[2])), {}
        for b in range(n):
            for i in range(length):
                seen = i + 1 if is_causal else key.shape[1]
                scores = key[b, :seen] @ query[b, i] / math.sqrt(e)
                powers = np.exp(scores - scores.max())
                weights[b, i] = powers / powers.sum()
                out[b, i] = weights[b, i] @ value[b, :seen]
        return out, (query, key, value, weights)

    def backward(g, cache):
        query, key, value, weights = cache
        dq, dk, dv = np.zeros(query.shape), np.zeros(key.shape), np.zeros(value.shape)
        for (b, i), p in weights.items():
            seen = len(p)
            dp = value[b, :seen] @ g[b, i]
            ds = p * (dp - p @ dp) / math.sqrt(query.shape[2])
            dq[b, i] = ds @ key[b, :seen]
            dk[b, :seen] += np.outer(ds, query[b, i])
            dv[b, :seen] += np.outer(p, g[b, i])
        return dq, dk, dv

    return op(forward, backward, like="scaled_dot_product_attention")
