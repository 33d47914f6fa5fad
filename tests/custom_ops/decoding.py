"""Attention variants met in serving and in encoder-decoder models."""

import math

import torch
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty

TILE = 32
PREFIX = 40


def _tiles(length, size=TILE):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _finite(peak):
    # A row with nothing visible yet must not compute -inf minus -inf.
    return peak.masked_fill(peak == -math.inf, 0)


def _scores(q, k):
    return (q * q.shape[-1] ** -0.5) @ k.mT


def _softmax_over(scores, keep):
    empty = ~keep.any(-1, keepdim=True)
    scores = scores.masked_fill(~keep, -math.inf).masked_fill(empty, 0)
    return scores.softmax(-1).masked_fill(empty, 0)


class _Streaming(Function):
    """Online softmax over tiles of keys, with an optional mask that broadcasts over queries."""

    @staticmethod
    def tile_scores(q, k, keep, cols):
        scores = _scores(q, k[:, cols].float())
        return scores if keep is None else scores.masked_fill(~keep[:, None, cols], -math.inf)

    @staticmethod
    def forward(ctx, q, k, v, keep, flaw):
        wide = q.float()
        peak = wide.new_full((*q.shape[:2], 1), -math.inf)
        total = torch.zeros_like(peak)
        acc = wide.new_zeros(*q.shape[:2], v.shape[-1])
        for cols in _tiles(k.shape[1]):
            scores = _Streaming.tile_scores(wide, k, keep, cols)
            width = scores.shape[-1]
            if flaw == "tail":
                scores = torch.nn.functional.pad(scores, (0, TILE - width))
            raised = torch.maximum(peak, scores.amax(-1, keepdim=True))
            shift = raised
            if flaw != "left padding":
                shift = _finite(raised)
            p, rescale = (scores - shift).exp(), (peak - shift).exp()
            total = total * rescale + p.sum(-1, keepdim=True)
            acc = acc * rescale + p[..., :width] @ v[:, cols].float()
            peak = raised
        total = total.clamp_min(1)
        out = acc / total
        if keep is not None:
            out = out.masked_fill(~keep.any(-1)[:, None, None], 0)
        # Kept apart, since their logsumexp would lose the total beside a large peak.
        ctx.save_for_backward(q, k, v, keep, out, _finite(peak), total)
        return out.to(q.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, keep, out, peak, total = ctx.saved_tensors
        wide, grad = q.float(), grad.float()
        delta = (grad * out).sum(-1, keepdim=True)
        dq, dk, dv = torch.zeros_like(wide), k.new_empty(k.shape), v.new_empty(v.shape)
        for cols in _tiles(k.shape[1]):
            p = (_Streaming.tile_scores(wide, k, keep, cols) - peak).exp() / total
            ds = p * (grad @ v[:, cols].float().mT - delta) * q.shape[-1] ** -0.5
            dq += ds @ k[:, cols].float()
            dk[:, cols] = ds.mT @ wide
            dv[:, cols] = p.mT @ grad
        return dq.to(q.dtype), dk, dv, None, None


def _cross(flaw=None):
    return Op(
        lambda q, k, v: _Streaming.apply(q, k, v, None, flaw),
        lambda q, k, v: _scores(q, k).softmax(-1) @ v,
        "(b,n,d),(b,s,d),(b,s,e)",
        [
            {"b": 2, "n": 16, "s": 64, "d": 16, "e": 16},
            {"b": 1, "n": 48, "s": 128, "d": 32, "e": 8},
        ],
    )


@correct
def streaming_cross_attention():
    return _cross()


@faulty
def streaming_cross_attention_counts_tail():
    """The keys that pad the last tile enter the softmax with a score of zero."""
    return _cross("tail")


def _padded(flaw=None):
    return Op(
        lambda q, k, v, keep: _Streaming.apply(q, k, v, keep, flaw),
        lambda q, k, v, keep: _softmax_over(_scores(q, k), keep[:, None]) @ v,
        "(b,n,d),(b,s,d),(b,s,d),mask(b,s)",
        [{"b": 3, "n": 8, "s": 24, "d": 16}, {"b": 2, "n": 20, "s": 80, "d": 32}],
    )


@correct
def key_padding_attention():
    return _padded()


@faulty
def key_padding_attention_left_padded():
    """A sequence whose first tile of keys is all padding, but not the later ones, gives NaN."""
    return _padded("left padding")


class _MultiQuery(Function):
    """All heads share one key and value; probabilities are rounded before the second product."""

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        out = q.new_empty(q.shape)
        for heads in _tiles(q.shape[0], 4):
            p = _scores(q[heads].float(), k.float()).softmax(-1).to(q.dtype)
            out[heads] = p.float() @ v.float()
        ctx.save_for_backward(q, k, v)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        q, k, v = (t.float() for t in ctx.saved_tensors)
        groups = _tiles(q.shape[0], 4)
        dq = grad.new_empty(q.shape)
        dk, dv = k.new_empty(len(groups), *k.shape), v.new_empty(len(groups), *v.shape)
        for slot, heads in enumerate(groups):
            g = grad[heads].float()
            p = _scores(q[heads], k).softmax(-1)
            dp = g @ v.T
            ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
            dq[heads] = ds @ k
            dk[slot] = ds.flatten(0, 1).T @ q[heads].flatten(0, 1)
            dv[slot] = p.flatten(0, 1).T @ g.flatten(0, 1)
        slots = max(1, q.shape[0] // 4) if ctx.flaw else len(groups)
        return dq, dk[:slots].sum(0).to(dtype), dv[:slots].sum(0).to(dtype), None


def _multi_query(flaw=None):
    return Op(
        lambda q, k, v: _MultiQuery.apply(q, k, v, flaw),
        lambda q, k, v: _scores(q, k).softmax(-1) @ v,
        "(h,n,d),(s,d),(s,d)",
        [{"h": 4, "n": 8, "s": 32, "d": 16}, {"h": 8, "n": 1, "s": 100, "d": 64}],
        keywords={"sizes": {"d": [16, 32, 64]}},
    )


@correct
def shared_key_attention():
    return _multi_query()


@faulty
def shared_key_attention_drops_heads():
    """Key and value gradients leave out a last group of fewer than four heads."""
    return _multi_query("heads")


def _prefix_visible(rows, cols):
    return (cols <= rows[:, None]) | (cols < PREFIX)


class _PrefixAttention(Function):
    """Tiles of queries in base two; the backward takes its row term from the rounded output."""

    @staticmethod
    def probabilities(q, k, rows, flaw):
        reach = rows.stop if flaw else min(max(rows.stop, PREFIX), k.shape[1])
        visible = _prefix_visible(torch.arange(rows.start, rows.stop), torch.arange(reach))
        scores = _scores(q[:, rows].float(), k[:, :reach].float()).masked_fill(~visible, -math.inf)
        p = ((scores - scores.amax(-1, keepdim=True)) * math.log2(math.e)).exp2()
        return p / p.sum(-1, keepdim=True), reach

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        out = v.new_empty(v.shape)
        for rows in _tiles(q.shape[1]):
            p, reach = _PrefixAttention.probabilities(q, k, rows, flaw)
            out[:, rows] = p @ v[:, :reach].float()
        ctx.save_for_backward(q, k, v, out)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, out = ctx.saved_tensors
        dq = q.new_empty(q.shape)
        dk, dv = (torch.zeros(t.shape, dtype=torch.float32) for t in (k, v))
        for rows in _tiles(q.shape[1]):
            p, reach = _PrefixAttention.probabilities(q, k, rows, ctx.flaw)
            g = grad[:, rows].float()
            delta = (g * out[:, rows].float()).sum(-1, keepdim=True)
            ds = p * (g @ v[:, :reach].float().mT - delta) * q.shape[-1] ** -0.5
            dq[:, rows] = ds @ k[:, :reach].float()
            dk[:, :reach] += ds.mT @ q[:, rows].float()
            dv[:, :reach] += p.mT @ g
        return dq, dk.to(k.dtype), dv.to(v.dtype), None


def _prefix(flaw=None):
    def like(q, k, v):
        at = torch.arange(q.shape[1])
        return _scores(q, k).masked_fill(~_prefix_visible(at, at), -math.inf).softmax(-1) @ v

    return Op(
        lambda q, k, v: _PrefixAttention.apply(q, k, v, flaw),
        like,
        "(h,n,d),(h,n,d),(h,n,d)",
        [{"h": 2, "n": 32, "d": 16}, {"h": 2, "n": 96, "d": 32}],
    )


@correct
def prefix_lm_attention():
    return _prefix()


@faulty
def prefix_lm_attention_skips_tiles():
    """Tiles above the diagonal are skipped even where they hold keys of the prefix."""
    return _prefix("causal reach")


class _SigmoidAttention(Function):
    @staticmethod
    def forward(ctx, q, k, v, flaw):
        acc = torch.zeros(*q.shape[:2], v.shape[-1], dtype=torch.float32)
        for cols in _tiles(k.shape[1], 64):
            z = _scores(q.float(), k[:, cols].float()) - math.log(k.shape[1])
            acc.baddbmm_(z.sigmoid(), v[:, cols].float())
        ctx.save_for_backward(q, k, v)
        ctx.bias = math.log(q.shape[1] if flaw else k.shape[1])
        return acc.to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        q, k, v = (t.float() for t in ctx.saved_tensors)
        g = grad.float()
        dq, dk, dv = torch.zeros_like(q), grad.new_empty(k.shape), grad.new_empty(v.shape)
        for cols in _tiles(k.shape[1], 64):
            z = _scores(q, k[:, cols]) - ctx.bias
            p = z.sigmoid()
            dz = p * (-z).sigmoid() * (g @ v[:, cols].mT) * q.shape[-1] ** -0.5
            dq += dz @ k[:, cols]
            dk[:, cols] = dz.mT @ q
            dv[:, cols] = p.mT @ g
        return dq.to(grad.dtype), dk, dv, None


def _sigmoid(flaw=None):
    return Op(
        lambda q, k, v: _SigmoidAttention.apply(q, k, v, flaw),
        lambda q, k, v: (_scores(q, k) - math.log(k.shape[1])).sigmoid() @ v,
        "(h,n,d),(h,s,d),(h,s,d)",
        [{"h": 2, "n": 32, "s": 32, "d": 16}, {"h": 1, "n": 100, "s": 100, "d": 32}],
    )


@correct
def length_biased_sigmoid_attention():
    return _sigmoid()


@faulty
def length_biased_sigmoid_attention_query_length():
    """The backward takes the bias from the number of queries instead of the number of keys."""
    return _sigmoid("length")


class _Merge(Function):
    """Joins attention outputs over disjoint keys, given the logsumexp of each part."""

    @staticmethod
    def forward(ctx, parts, lse, flaw):
        wide = lse.float()
        weights = (wide if flaw else wide - wide.amax(0)).exp()
        weights = weights / weights.sum(0)
        acc = torch.zeros(parts.shape[1:], dtype=torch.float32)
        for some in _tiles(parts.shape[0], 8):
            acc += (weights[some, :, None] * parts[some].float()).sum(0)
        ctx.save_for_backward(parts, weights, acc)
        return acc.to(parts.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        parts, weights, merged = ctx.saved_tensors
        pulled = weights[..., None] * grad.float()
        dparts = dlse = None
        if ctx.needs_input_grad[0]:
            dparts = pulled.to(grad.dtype)
        if ctx.needs_input_grad[1]:
            dlse = (pulled * (parts.float() - merged)).sum(-1).to(grad.dtype)
        return dparts, dlse, None


def _merge(flaw=None):
    return Op(
        lambda parts, lse: _Merge.apply(parts, lse, flaw),
        lambda parts, lse: (lse.softmax(0)[..., None] * parts).sum(0),
        "(p,n,d),(p,n)",
        [{"p": 2, "n": 16, "d": 32}, {"p": 8, "n": 5, "d": 64}],
    )


@correct
def merge_attention_states():
    return _merge()


@faulty
def merge_attention_states_unshifted():
    """The logsumexps are exponentiated without their maximum taken off, and overflow past 88."""
    return _merge("overflow")


class _MaskedScaledSoftmax(Function):
    @staticmethod
    def forward(ctx, x, keep, scale, flaw):
        out = x.new_empty(x.shape)
        for rows in _tiles(x.shape[1]):
            hidden = ~keep[rows]
            z = (x[:, rows].float() * scale).masked_fill(hidden, -1000 if flaw else -math.inf)
            p = (z - _finite(z.amax(-1, keepdim=True))).exp()
            out[:, rows] = (p / p.sum(-1, keepdim=True).clamp_min(1)).masked_fill(hidden, 0)
        ctx.save_for_backward(out)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx, grad):
        p = ctx.saved_tensors[0].float()
        weighted = p * grad.float()
        dx = (weighted - p * weighted.sum(-1, keepdim=True)) * ctx.scale
        return dx.to(grad.dtype), None, None, None


def _masked_softmax(flaw=None):
    return Op(
        lambda x, keep: _MaskedScaledSoftmax.apply(x, keep, 0.7, flaw),
        lambda x, keep: _softmax_over(x * 0.7, keep),
        "(h,n,s),mask(n,s)",
        [{"h": 2, "n": 16, "s": 16}, {"h": 4, "n": 40, "s": 128}],
    )


@correct
def score_softmax_with_mask():
    return _masked_softmax()


@faulty
def score_softmax_with_finite_mask():
    """Hidden scores are set to -1000, so they take the mass of a row whose scores lie lower."""
    return _masked_softmax("finite")


class _SplitDecode(Function):
    """One query for each sequence; a long cache is cut into splits that are merged afterwards."""

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        length = k.shape[1]
        count = min(8, math.ceil(length / 256))
        splits = _tiles(length, length // count if flaw else math.ceil(length / count))[:count]
        peaks, totals, parts = [], [], []
        for cols in splits:
            scores = _scores(q.float()[:, None], k[:, cols].float())
            peaks.append(scores.amax(-1, keepdim=True))
            p = (scores - peaks[-1]).exp()
            totals.append(p.sum(-1, keepdim=True))
            parts.append((p / totals[-1]) @ v[:, cols].float())
        peaks = torch.stack(peaks)
        mass = torch.stack(totals) * (peaks - peaks.amax(0)).exp()
        ctx.save_for_backward(q, k, v)
        return (mass / mass.sum(0) * torch.stack(parts)).sum(0)[:, 0].to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        q, k, v = (t.float() for t in ctx.saved_tensors)
        q, g = q[:, None], grad.float()[:, None]
        p, dp = _scores(q, k).softmax(-1), g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        return *(t.to(grad.dtype) for t in ((ds @ k)[:, 0], ds.mT * q, p.mT * g)), None


def _split_decode(flaw=None):
    return Op(
        lambda q, k, v: _SplitDecode.apply(q, k, v, flaw),
        lambda q, k, v: (_scores(q[:, None], k).softmax(-1) @ v)[:, 0],
        "(b,d),(b,s,d),(b,s,d)",
        [{"b": 4, "s": 77, "d": 32}, {"b": 2, "s": 512, "d": 64}],
    )


@correct
def split_cache_decode():
    return _split_decode()


@faulty
def split_cache_decode_loses_newest():
    """The split length is rounded down, so the forward misses the last keys of a long cache."""
    return _split_decode("floor")
