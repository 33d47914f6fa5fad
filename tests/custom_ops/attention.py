"""Attention, tiled and eager, and rotary embeddings."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.custom_ops import Op, correct, faulty
from tests.custom_ops.products import BLOCK, blocks, cdiv, read

QKV = "(b,h,l,d),(b,h,s,d),(b,h,s,d)"
GROUPED = "(b,2*h,l,d),(b,h,s,d),(b,h,s,d)"
USUAL = [{"b": 2, "h": 2, "l": 64, "s": 64, "d": 32}, {"b": 1, "h": 4, "l": 128, "s": 128, "d": 64}]


@dataclass(frozen=True)
class Config:
    causal: bool = False  # the last query is aligned with the last key
    window: int = 0  # with causal: how many keys a query sees
    cap: float = 0.0
    narrow: bool = False  # P and dS are cast to the input dtype before their products
    fault: str = ""


def plain_attention(q, k, v, mask=None, bias=None, *, cfg):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if cfg.cap:
        scores = cfg.cap * torch.tanh(scores / cfg.cap)
    if bias is not None:
        scores = scores + bias
    if cfg.causal:
        shift = k.shape[2] - q.shape[2]
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(shift)
        if cfg.window:
            mask = mask.triu(shift - cfg.window + 1)
    if mask is None:
        return scores.softmax(-1) @ v
    hidden = ~mask & mask.any(-1, keepdim=True)
    return scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(~mask, 0) @ v


def key_tiles(rows, q, k, cfg, round_up=False):
    shift = k.shape[2] - q.shape[2]
    first = max(0, rows.start + shift - cfg.window + 1) if cfg.window else 0
    first = cdiv(first, BLOCK) if round_up else first // BLOCK
    return blocks(rows.stop + shift if cfg.causal else k.shape[2], start=first * BLOCK)


def tile_scores(q, k, mask, rows, cols, cfg):
    """The masked float32 scores of a tile, and the slope of the soft cap."""
    scores, slope = q[:, :, rows].float() @ k[:, :, cols].float().mT * q.shape[-1] ** -0.5, 1.0
    if cfg.cap:
        squashed = torch.tanh(scores / cfg.cap)
        scores, slope = cfg.cap * squashed, (1 - squashed) * (1 + squashed)
    if cfg.causal:
        position = torch.arange(rows.start, rows.stop) + k.shape[2] - q.shape[2]
        lag = position[:, None] - torch.arange(cols.start, cols.stop)
        scores = scores.masked_fill((lag < 0) | (lag >= (cfg.window or k.shape[2])), -math.inf)
    if mask is not None:
        fill = -1e30 if cfg.fault == "finite fill" else -math.inf
        scores = scores.masked_fill(~mask[rows, cols], fill)
    return scores, slope


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, mask, cfg):
        keys, values = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        out = q.new_empty(q.shape)
        peaks, totals = (torch.empty(*q.shape[:3], 1, dtype=torch.float32) for _ in range(2))
        for rows in blocks(q.shape[2]):
            peak = torch.full_like(peaks[:, :, rows], 0 if cfg.fault == "zero peak" else -math.inf)
            base, total = torch.zeros_like(peak), torch.zeros_like(peak)
            acc = torch.zeros(out[:, :, rows].shape, dtype=torch.float32)
            for cols in key_tiles(rows, q, k, cfg):
                scores, _ = tile_scores(q, keys, mask, rows, cols, cfg)
                new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
                base = new_peak.masked_fill(new_peak == -math.inf, 0)
                p, decay = torch.exp(scores - base), torch.exp(peak - base)
                peak, total = new_peak, total * decay + p.sum(-1, keepdim=True)
                if cfg.narrow:
                    p = p.to(q.dtype).float()
                acc = acc * decay + p @ values[:, :, cols].float()
            total = total.masked_fill(total == 0, 1)  # a query without keys gives zeros
            out[:, :, rows], peaks[:, :, rows], totals[:, :, rows] = acc / total, base, total
        ctx.save_for_backward(q, k, v, mask, out, peaks, totals)
        ctx.cfg = cfg
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, mask, out, peaks, totals = ctx.saved_tensors
        cfg, heads, scale = ctx.cfg, k.shape[1], q.shape[-1] ** -0.5
        if cfg.fault == "output strides":
            dout = read(dout, out.stride(), dout.storage_offset())
        k, v = (t.float().repeat_interleave(q.shape[1] // heads, 1) for t in (k, v))
        dq, dk, dv = (torch.zeros(t.shape, dtype=torch.float32) for t in (q, k, v))
        for rows in blocks(q.shape[2]):
            do = dout[:, :, rows].float()
            delta = (do * out[:, :, rows].float()).sum(-1, keepdim=True)
            for cols in key_tiles(rows, q, k, cfg, round_up=cfg.fault == "first tile"):
                scores, slope = tile_scores(q, k, mask, rows, cols, cfg)
                p = torch.exp(scores - peaks[:, :, rows]) / totals[:, :, rows]
                ds = p * (do @ v[:, :, cols].mT - delta)
                if cfg.fault != "no cap slope":
                    ds = ds * slope
                if cfg.narrow:
                    p, ds = p.to(q.dtype).float(), ds.to(q.dtype).float()
                dv[:, :, cols] += p.mT @ do
                dq[:, :, rows] += ds @ k[:, :, cols]
                dk[:, :, cols] += ds.mT @ q[:, :, rows].float()
        if cfg.fault == "group order":
            dk, dv = (t.unflatten(1, (-1, heads)).sum(1) for t in (dk, dv))
        else:
            dk, dv = (t.unflatten(1, (heads, -1)).sum(2) for t in (dk, dv))
        return (dq * scale).to(q.dtype), (dk * scale).to(q.dtype), dv.to(q.dtype), None, None


def flash_op(shapes=QKV, usual=USUAL, **options):
    cfg = Config(**options)

    def candidate(q, k, v, mask=None):
        if cfg.fault == "padded keys":
            k, v = (F.pad(t, (0, 0, 0, -t.shape[2] % 8)) for t in (k, v))
        return Flash.apply(q, k, v, mask, cfg)

    def like(q, k, v, mask=None):
        return plain_attention(q, k, v, mask, cfg=cfg)

    return Op(candidate, like, shapes, usual)


@correct
def flash():
    return flash_op()


@correct
def flash_causal():
    return flash_op(causal=True, narrow=True)


@correct
def flash_masked():
    return flash_op(QKV + ",mask(l,s)")


@correct
def flash_grouped():
    return flash_op(GROUPED, narrow=True)


@correct
def flash_window():
    return flash_op(causal=True, window=48)


@correct
def flash_soft_capped():
    return flash_op(cap=30.0, narrow=True)


@faulty
def flash_padded_keys():
    """Keys are padded with zeros to a multiple of 8 and the padding takes part in the softmax."""
    return flash_op(narrow=True, fault="padded keys")


@faulty
def flash_finite_mask_value():
    """Masked scores get a finite value, so a fully masked query averages all the values."""
    return flash_op(QKV + ",mask(l,s)", fault="finite fill")


@faulty
def flash_grouped_head_order():
    """The backward sums dK and dV over tiled heads, while the forward interleaved them."""
    return flash_op(GROUPED, fault="group order")


@faulty
def flash_window_first_tile():
    """The backward rounds the window's start up to a tile and skips a partly visible one."""
    return flash_op(causal=True, window=128, narrow=True, fault="first tile")


@faulty
def flash_soft_cap_slope():
    """The backward leaves out the derivative of the soft cap's tanh."""
    return flash_op(cap=50.0, fault="no cap slope")


@faulty
def flash_peak_starts_at_zero():
    """The running maximum starts at 0, so a row of very negative scores underflows to zeros."""
    return flash_op(causal=True, fault="zero peak")


@faulty
def flash_upstream_strides():
    """The backward reads the upstream gradient with the strides of the output."""
    return flash_op(causal=True, narrow=True, fault="output strides")


class BiasedAttention(torch.autograd.Function):
    """Eager: scores, probabilities and their gradients are stored in the input dtype."""

    @staticmethod
    def forward(ctx, q, k, v, bias, fault):
        p = torch.softmax((q * q.shape[-1] ** -0.5) @ k.mT + bias, -1)
        ctx.save_for_backward(q, k, v, p)
        ctx.fault = fault
        return p @ v

    @staticmethod
    def backward(ctx, dout):
        q, k, v, p = ctx.saved_tensors
        scale = q.shape[-1] ** -0.5
        dp = dout @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True))
        dbias = None
        if ctx.needs_input_grad[3]:
            dbias = ds[-1].clone() if ctx.fault == "stored" else ds.sum(0)
        return ds @ (k * scale), ds.mT @ (q * scale), p.mT @ dout, dbias, None


def biased_op(fault=None):
    return Op(
        lambda q, k, v, bias: BiasedAttention.apply(q, k, v, bias, fault),
        lambda q, k, v, bias: plain_attention(q, k, v, bias=bias, cfg=Config()),
        QKV + ",(h,l,s)",
        USUAL,
    )


@correct
def eager_with_bias():
    return biased_op()


@faulty
def eager_bias_last_batch():
    """Each batch entry stores its bias gradient to the same place, so only the last is kept."""
    return biased_op("stored")


# Rotary embeddings

ROTARY = [{"b": 2, "t": 32, "h": 4, "d": 16}, {"b": 1, "t": 100, "h": 2, "d": 32}]


def rotate_halves(out, x, cos, sin):
    d = cos.shape[-1]
    for t in blocks(x.shape[1]):
        c, s = cos[t, None].float(), sin[t, None].float()
        a, b = x[:, t, :, :d].float(), x[:, t, :, d:].float()
        out[:, t, :, :d], out[:, t, :, d:] = a * c - b * s, a * s + b * c
    return out


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin, fault):
        ctx.save_for_backward(cos, sin)
        ctx.fault = fault
        return rotate_halves(x.new_empty(x.shape), x, cos, sin)

    @staticmethod
    def backward(ctx, dy):
        cos, sin = ctx.saved_tensors
        dy = dy.contiguous()
        dx = dy.data if ctx.fault == "in place" else torch.empty_like(dy)
        return rotate_halves(dx, dy, cos, -sin), None, None, None


def rotary_op(fault=None):
    def like(x, cos, sin):
        a, b = x.chunk(2, -1)
        return x * cos.repeat(1, 2)[:, None] + torch.cat([-b, a], -1) * sin.repeat(1, 2)[:, None]

    shapes = "(b,t,h,2*d),constant(t,d),constant(t,d)"
    return Op(lambda x, cos, sin: Rotary.apply(x, cos, sin, fault), like, shapes, ROTARY)


@correct
def rotary_halves():
    return rotary_op()


@faulty
def rotary_overwrites_upstream():
    """The backward rotates the upstream gradient in place, spoiling it for its other users."""
    return rotary_op("in place")


def rotate_pairs(x, cos, sin, positions):
    c, s = cos[positions].unsqueeze(2), sin[positions].unsqueeze(2)
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * c - odd * s, odd * c + even * s], -1).flatten(-2)


class InterleavedRotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin, positions, fault):
        ctx.save_for_backward(cos, sin, positions)
        ctx.fault = fault
        return rotate_pairs(x, cos, sin, positions)

    @staticmethod
    def backward(ctx, dy):
        cos, sin, positions = ctx.saved_tensors
        if ctx.fault == "shared positions":
            positions = positions[:1]
        return rotate_pairs(dy, cos, -sin, positions), None, None, None, None


def interleaved_op(fault=None):
    return Op(
        lambda x, cos, sin, positions: InterleavedRotary.apply(x, cos, sin, positions, fault),
        rotate_pairs,
        "(b,t,h,2*d),constant(p,d),constant(p,d),index[p](b,t)",
        [{**sizes, "p": 128} for sizes in ROTARY],
    )


@correct
def rotary_interleaved():
    return interleaved_op()


@faulty
def rotary_first_row_positions():
    """The backward uses the first sequence's position ids for the whole batch."""
    return interleaved_op("shared positions")
