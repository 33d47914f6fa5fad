"""Attention kernels that walk the keys in blocks. `flaw` switches on one fault."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

BLOCK = 64
WINDOW = 48
DECAY = 31 / 32
CAP = 20.0


def blocks(length, width):
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def wanted(ctx, dtype, *grads):
    """One result for each input of `forward`: rounded where it is needed, None elsewhere."""
    grads += (None,) * (len(ctx.needs_input_grad) - len(grads))
    return tuple(g.to(dtype) if need else None for g, need in zip(grads, ctx.needs_input_grad))


def _scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def _lag(rows, cols):
    return torch.arange(rows.start, rows.stop)[:, None] - torch.arange(cols.start, cols.stop)


def _lags(q, k):
    return _lag(slice(0, q.shape[-2]), slice(0, k.shape[-2]))


def _band(q, k, rows, cols, window):
    lag = _lag(rows, cols)
    tile = _scores(q[:, :, rows].float(), k[:, :, cols].float())
    return tile.masked_fill_((lag < 0) | (lag >= window), -math.inf)


class FlashCausal(Function):
    """Online softmax over a causal band; P and dS are rounded before their products."""

    @staticmethod
    def forward(ctx, q, k, v, sinks, window, flaw):
        length = q.shape[2]
        window = window or length
        top = torch.full((*q.shape[:3], 1), -math.inf, dtype=torch.float32)
        total = torch.zeros_like(top)
        if sinks is not None:
            top[:], total[:] = sinks[:, None, None], 1
        acc = torch.zeros(v.shape, dtype=torch.float32)
        for cols in blocks(length, BLOCK):
            rows = slice(cols.start, min(cols.stop + window - 1, length))
            tile = _band(q, k, rows, cols, window)
            new_top = torch.maximum(top[:, :, rows], tile.amax(-1, keepdim=True))
            shrink = (top[:, :, rows] - new_top).exp()
            p = (tile - new_top).exp_()
            total[:, :, rows].mul_(shrink).add_(p.sum(-1, keepdim=True))
            acc[:, :, rows].mul_(shrink).add_(p.to(v.dtype).float() @ v[:, :, cols].float())
            top[:, :, rows] = new_top
        out = (acc / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, top.to(q.dtype) if flaw == "top" else top, total)
        ctx.reach, ctx.window = window - (2 if flaw == "reach" else 1), window
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, sinks, out, top, total = ctx.saved_tensors
        length, dout = q.shape[2], dout.float()
        delta = (dout * out).sum(-1, keepdim=True)
        dq = torch.zeros(q.shape, dtype=torch.float32)
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
        scale = q.shape[-1] ** -0.5
        for cols in blocks(length, BLOCK):
            rows = slice(cols.start, min(cols.stop + ctx.reach, length))
            p = (_band(q, k, rows, cols, ctx.window) - top[:, :, rows]).exp_() / total[:, :, rows]
            dv[:, :, cols] = p.to(v.dtype).float().mT @ dout[:, :, rows]
            dp = dout[:, :, rows] @ v[:, :, cols].float().mT
            ds = (p * (dp - delta[:, :, rows])).to(q.dtype).float()
            dq[:, :, rows] += ds @ k[:, :, cols].float()
            dk[:, :, cols] = ds.mT @ q[:, :, rows].float() * scale
        dsinks = None
        if sinks is not None:
            dsinks = -((sinks[:, None, None] - top).exp() / total * delta).sum((0, 2, 3))
        return wanted(ctx, q.dtype, dq * scale, dk, dv, dsinks)


def _causal(flaw=None):
    def like(q, k, v):
        return _scores(q, k).masked_fill(_lags(q, k) < 0, -math.inf).softmax(-1) @ v

    return Op(
        lambda q, k, v: FlashCausal.apply(q, k, v, None, None, flaw),
        like,
        "(b,h,l,d),(b,h,l,d),(b,h,l,d)",
        [{"b": 2, "h": 2, "l": 64, "d": 32}, {"b": 1, "h": 4, "l": 128, "d": 64}],
        {"sizes": {"d": [16, 32, 64]}},
    )


class SinkAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.sinks = nn.Parameter(torch.tensor([0.5, -1.0, 2.0]))

    def forward(self, q, k, v):
        lag = _lags(q, k)
        scores = _scores(q, k).masked_fill((lag < 0) | (lag >= WINDOW), -math.inf)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v


class FlashSinkAttention(SinkAttention):
    def __init__(self, flaw):
        super().__init__()
        self.flaw = flaw

    def forward(self, q, k, v):
        return FlashCausal.apply(q, k, v, self.sinks, WINDOW, self.flaw)


def _sinks(flaw=None):
    usual = [{"b": 2, "l": 32, "d": 16}, {"b": 1, "l": 96, "d": 32}]
    return Op(FlashSinkAttention(flaw), SinkAttention(), "(b,3,l,d),(b,3,l,d),(b,3,l,d)", usual)


def _slopes(heads, dtype):
    return torch.tensor([2 ** (-8 * (i + 1) / heads) for i in range(heads)], dtype=dtype)


class GroupedAlibi(Function):
    """Two query heads to a key head, in float32 throughout, on keys padded to whole blocks."""

    @staticmethod
    def tiles(q, k, v, flaw):
        queries, keys = q.shape[2], k.shape[2]
        k, v = (F.pad(t.float(), (0, 0, 0, -keys % BLOCK)).repeat_interleave(2, 1) for t in (k, v))
        even = keys % (BLOCK // 2 if flaw == "even" else BLOCK) == 0
        slopes = _slopes(q.shape[1], torch.float32)[:, None, None]
        for cols in blocks(k.shape[2], BLOCK):
            distance = _lag(slice(keys - queries, keys), cols).abs()
            tile = _scores(q, k[:, :, cols]) - slopes * distance
            if not even:
                tile[..., keys - cols.start :] = -math.inf
            yield tile, k[:, :, cols], v[:, :, cols]

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        top, total, acc = torch.tensor(-math.inf), 0, 0
        for tile, _, values in GroupedAlibi.tiles(q.float(), k, v, flaw):
            old_top, top = top, torch.maximum(top, tile.amax(-1, keepdim=True))
            p, shrink = (tile - top).exp(), (old_top - top).exp()
            total = total * shrink + p.sum(-1, keepdim=True)
            acc = acc * shrink + p @ values
        out = acc / total
        ctx.save_for_backward(q, k, v, out, top, total)
        ctx.flaw = flaw
        return out.to(q.dtype, copy=True)

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, top, total = ctx.saved_tensors
        q, dout = q.float(), dout.float()
        delta = (dout * out).sum(-1, keepdim=True)
        dq, dk, dv = 0, [], []
        for tile, keys, values in GroupedAlibi.tiles(q, k, v, ctx.flaw):
            p = (tile - top).exp() / total
            ds = p * (dout @ values.mT - delta) * q.shape[-1] ** -0.5
            dq = dq + ds @ keys
            dk.append(ds.mT @ q)
            dv.append(p.mT @ dout)

        def fold(parts):
            grad = torch.cat(parts, 2)[:, :, : k.shape[2]]
            if ctx.flaw == "groups":
                return grad.unflatten(1, (2, -1)).sum(1)
            return grad.unflatten(1, (-1, 2)).sum(2)

        return wanted(ctx, k.dtype, dq, fold(dk), fold(dv))


def _alibi(flaw=None):
    def like(q, k, v):
        distance = (_lags(q, k) + k.shape[2] - q.shape[2]).abs()
        bias = _slopes(q.shape[1], q.dtype)[:, None, None] * distance
        return (_scores(q, k.repeat_interleave(2, 1)) - bias).softmax(-1) @ v.repeat_interleave(
            2, 1
        )

    return Op(
        lambda q, k, v: GroupedAlibi.apply(q, k, v, flaw),
        like,
        "(b,2*h,l,d),(b,h,s,d),(b,h,s,d)",
        [{"b": 2, "h": 1, "l": 64, "s": 64, "d": 16}, {"b": 1, "h": 2, "l": 17, "s": 113, "d": 32}],
    )


class SplitKeys(Function):
    """Each split of the keys attends alone, then the splits merge. Empty rows give zero."""

    @staticmethod
    def forward(ctx, q, k, v, mask, flaw):
        fill = -1e4 if flaw == "fill" else -math.inf
        tops, totals, parts = [], [], []
        for cols in blocks(k.shape[1], 2 * BLOCK):
            tile = _scores(q.float(), k[:, cols].float()).masked_fill(~mask[:, cols], fill)
            tops.append(tile.amax(-1, keepdim=True))
            p = (tile - tops[-1].nan_to_num(neginf=0.0)).exp()
            totals.append(p.sum(-1, keepdim=True))
            parts.append(p @ v[:, cols].float())
        tops = torch.stack(tops)
        top = tops.amax(0).nan_to_num(neginf=0.0)
        shares = (tops - top).exp()
        total = (shares * torch.stack(totals)).sum(0).clamp(min=1)
        ctx.save_for_backward(q, k, v, mask, top, total)
        return ((shares * torch.stack(parts)).sum(0) / total).to(q.dtype)

    @staticmethod
    def backward(ctx, dout):
        q, k, v, mask, top, total = ctx.saved_tensors
        dtype = q.dtype
        q, k, v, dout = q.float(), k.float(), v.float(), dout.float()
        tiles = [_scores(q, k[:, cols]) for cols in blocks(k.shape[1], 2 * BLOCK)]
        p = torch.where(mask, (torch.cat(tiles, -1) - top).exp() / total, 0.0)
        dp = dout @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return wanted(ctx, dtype, ds @ k, ds.mT @ q, p.mT @ dout)


def _split(flaw=None):
    def like(q, k, v, mask):
        hidden = ~mask & mask.any(-1, keepdim=True)
        return (_scores(q, k).masked_fill(hidden, -math.inf).softmax(-1) * mask) @ v

    return Op(
        lambda q, k, v, mask: SplitKeys.apply(q, k, v, mask, flaw),
        like,
        "(b,l,d),(b,s,d),(b,s,e),mask(l,s)",
        [{"b": 4, "l": 1, "s": 256, "d": 32, "e": 32}, {"b": 2, "l": 8, "s": 300, "d": 16, "e": 8}],
    )


def _retain(q, k, v, carry=DECAY**BLOCK):
    out = torch.empty_like(v)
    state = q.new_zeros(q.shape[0], q.shape[2], v.shape[2])
    powers = q.new_tensor([DECAY**i for i in range(BLOCK + 1)])
    inner = powers[_lag(slice(0, BLOCK), slice(0, BLOCK)).abs()].tril()
    for t in blocks(q.shape[1], BLOCK):
        n = t.stop - t.start
        out[:, t] = (q[:, t] @ k[:, t].mT * inner[:n, :n]) @ v[:, t]
        out[:, t] += q[:, t] @ state * powers[1 : n + 1, None]
        state = carry * state + (k[:, t] * powers[:n].flip(0)[:, None]).mT @ v[:, t]
    return out


class ChunkRetention(Function):
    """Causal linear attention with decay; each gradient is the same kernel on other operands."""

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        ctx.save_for_backward(q, k, v)
        ctx.carry = 1.0 if flaw == "carry" else DECAY**BLOCK
        return _retain(q.float(), k.float(), v.float()).to(q.dtype)

    @staticmethod
    def backward(ctx, dout):
        q, k, v, g = (t.float() for t in (*ctx.saved_tensors, dout))

        def reverse(*operands):
            return _retain(*(t.flip(1) for t in operands), ctx.carry).flip(1)

        return wanted(ctx, dout.dtype, _retain(g, v, k), reverse(v, g, q), reverse(k, q, g))


def _retention(flaw=None):
    def like(q, k, v):
        powers = q.new_tensor([DECAY**i for i in range(q.shape[1])])
        return (q @ k.mT * powers[_lags(q, k).abs()].tril()) @ v

    return Op(
        lambda q, k, v: ChunkRetention.apply(q, k, v, flaw),
        like,
        "(b,l,d),(b,l,d),(b,l,e)",
        [{"b": 2, "l": 64, "d": 16, "e": 16}, {"b": 2, "l": 128, "d": 16, "e": 32}],
    )


class CappedAttention(Function):
    """Eager, every intermediate in the inputs' dtype, recomputed for each block of queries."""

    @staticmethod
    def weights(q, k, bias):
        squashed = torch.tanh(_scores(q, k) / CAP)
        return squashed, (squashed * CAP + bias).softmax(-1)

    @staticmethod
    def forward(ctx, q, k, v, bias, flaw):
        out = v.new_empty(*q.shape[:2], v.shape[2])
        for rows in blocks(q.shape[1], BLOCK):
            out[:, rows] = CappedAttention.weights(q[:, rows], k, bias[rows])[1] @ v
        ctx.save_for_backward(q, k, v, bias)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, bias = ctx.saved_tensors
        dq, dbias = torch.empty_like(q), torch.empty_like(bias)
        dk, dv = (torch.zeros(t.shape, dtype=torch.float32) for t in (k, v))
        for rows in blocks(q.shape[1], BLOCK):
            squashed, p = CappedAttention.weights(q[:, rows], k, bias[rows])
            dp = dout[:, rows] @ v.mT
            dlogits = p * (dp - (p * dp).sum(-1, keepdim=True))
            ds = dlogits * (1 - squashed * squashed)
            dbias[rows] = (ds if ctx.flaw == "bias" else dlogits).sum(0)
            ds = ds * q.shape[-1] ** -0.5
            dq[:, rows] = ds @ k
            dk += ds.mT.float() @ q[:, rows].float()
            dv += p.mT.float() @ dout[:, rows].float()
        return wanted(ctx, q.dtype, dq, dk, dv, dbias)


def _capped(flaw=None):
    return Op(
        lambda q, k, v, bias: CappedAttention.apply(q, k, v, bias, flaw),
        lambda q, k, v, bias: (CAP * torch.tanh(_scores(q, k) / CAP) + bias).softmax(-1) @ v,
        "(b,l,d),(b,s,d),(b,s,d),(l,s)",
        [{"b": 2, "l": 32, "s": 32, "d": 16}, {"b": 3, "l": 80, "s": 48, "d": 32}],
    )


@correct
def flash_causal():
    return _causal()


@correct
def windowed_sinks():
    return _sinks()


@correct
def grouped_alibi():
    return _alibi()


@correct
def split_keys():
    return _split()


@correct
def chunk_retention():
    return _retention()


@correct
def capped_with_bias():
    return _capped()


@faulty_in_half
def flash_causal_rounded_maximum():
    """The row maximum is saved in the inputs' dtype, so recomputed rows do not sum to one."""
    return _causal("top")


@faulty
def windowed_sinks_short_reach():
    """The backward pass stops one query short of the last that sees a block of keys."""
    return _sinks("reach")


@faulty
def grouped_alibi_even_keys():
    """The tail mask is skipped for multiples of 32 keys, though blocks are 64 wide."""
    return _alibi("even")


@faulty
def grouped_alibi_head_order():
    """Key and value gradients are folded as if heads were tiled and not interleaved."""
    return _alibi("groups")


@faulty
def split_keys_finite_fill():
    """The forward pass masks with -10,000, so a row without keys averages all values."""
    return _split("fill")


@faulty
def chunk_retention_carry():
    """The reverse passes carry the state from chunk to chunk without decaying it."""
    return _retention("carry")


@faulty
def capped_bias_through_tanh():
    """The bias gradient is taken after the derivative of the cap and not before it."""
    return _capped("bias")
