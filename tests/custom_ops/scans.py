"""Rotary embeddings, short convolutions, pooling and gated scans. `flaw` switches on one fault."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty
from tests.custom_ops.experts import Layer
from tests.custom_ops.tiled_attention import blocks, wanted

CHUNK = 64


def _rotate(x, cos, sin, out):
    half = cos.shape[1]
    for t in blocks(x.shape[2], CHUNK):
        first, second = x[:, :, t].to(torch.float32, copy=True).chunk(2, -1)
        out[:, :, t, :half] = first * cos[t] - second * sin[t]
        out[:, :, t, half:] = second * cos[t] + first * sin[t]
    return out


class RotaryPair(Function):
    """Rotates the halves of queries and keys, in float32 with one rounding."""

    @staticmethod
    def forward(ctx, q, k, cos, sin, flaw):
        ctx.save_for_backward(cos, sin)
        ctx.flaw = flaw
        return tuple(_rotate(x, cos, sin, x.new_empty(x.shape)) for x in (q, k))

    @staticmethod
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors

        def back(grad):
            out = grad.contiguous() if ctx.flaw == "in place" else grad.new_empty(grad.shape)
            return _rotate(grad, cos, -sin, out)

        return wanted(ctx, dq.dtype, back(dq), back(dk))


def _rotary_pair(flaw=None):
    def like(q, k, cos, sin):
        def turn(x):
            first, second = x.chunk(2, -1)
            return x * cos.repeat(1, 2) + torch.cat([-second, first], -1) * sin.repeat(1, 2)

        return turn(q), turn(k)

    return Op(
        lambda q, k, cos, sin: RotaryPair.apply(q, k, cos, sin, flaw),
        like,
        "(b,h,l,2*f),(b,g,l,2*f),constant(l,f),constant(l,f)",
        [{"b": 2, "h": 4, "g": 2, "l": 16, "f": 8}, {"b": 1, "h": 2, "g": 2, "l": 100, "f": 32}],
    )


class RotaryAtPositions(Function):
    """Rotates neighbouring pairs by table rows, eagerly in the inputs' dtype."""

    @staticmethod
    def turn(x, cos, sin, positions, flaw):
        x = x.contiguous()
        shape, strides = (*x.shape[:2], cos.shape[1]), (x.shape[1] * x.shape[2], x.shape[2], 2)
        start = 0 if flaw == "offset" else x.storage_offset()
        even, odd = (x.as_strided(shape, strides, start + i) for i in (0, 1))
        cos, sin, out = cos[positions], sin[positions], x.new_empty(x.shape)
        out[..., 0::2] = even * cos - odd * sin
        out[..., 1::2] = odd * cos + even * sin
        return out

    @staticmethod
    def forward(ctx, x, cos, sin, positions, flaw):
        ctx.save_for_backward(cos, sin, positions)
        ctx.flaw = flaw
        return RotaryAtPositions.turn(x, cos, sin, positions, flaw)

    @staticmethod
    def backward(ctx, dout):
        cos, sin, positions = ctx.saved_tensors
        return wanted(ctx, dout.dtype, RotaryAtPositions.turn(dout, cos, -sin, positions, ctx.flaw))


def _rotary_positions(flaw=None):
    def like(x, cos, sin, positions):
        even, odd, cos, sin = x[..., 0::2], x[..., 1::2], cos[positions], sin[positions]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(2)

    return Op(
        lambda *tensors: RotaryAtPositions.apply(*tensors, flaw),
        like,
        "(b,l,2*f),constant(p,f),constant(p,f),index[p](b,l)",
        [{"b": 2, "l": 16, "f": 16, "p": 64}, {"b": 3, "l": 33, "f": 8, "p": 128}],
    )


class CausalConv(Function):
    """Depthwise convolution with bias and SiLU, in chunks of time with a halo."""

    @staticmethod
    def tiles(x, weight, bias):
        halo = weight.shape[1] - 1
        padded = F.pad(x.float(), (halo, 0))
        for t in blocks(x.shape[2], 2 * CHUNK):
            taps = padded[..., t.start : t.stop + halo].unfold(2, halo + 1, 1)
            yield t, taps, (taps * weight[:, None]).sum(3) + bias[:, None]

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        out = torch.empty_like(x)
        for t, _, z in CausalConv.tiles(x, weight, bias):
            out[..., t] = z * z.sigmoid()
        ctx.save_for_backward(x, weight, bias)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, dout):
        x, weight, bias = ctx.saved_tensors
        halo = weight.shape[1] - 1
        dx, dweight, dbias = torch.empty_like(x), 0, 0
        ahead = torch.zeros(*x.shape[:2], halo, dtype=torch.float32)
        for t, taps, z in reversed(list(CausalConv.tiles(x, weight, bias))):
            dz = dout[..., t] * z.sigmoid() * (1 + z * torch.sigmoid(-z))
            dweight = dweight + (dz[..., None] * taps).sum((0, 2))
            dbias = dbias + dz.sum((0, 2))
            joined = torch.cat([dz, ahead], 2)
            dx[..., t] = (joined.unfold(2, halo + 1, 1) * weight.flip(1)[:, None]).sum(3)
            if ctx.flaw != "halo" or dz.shape[2] >= halo:
                ahead = joined[..., :halo]
        return wanted(ctx, x.dtype, dx, dweight, dbias)


def _conv(flaw=None):
    def like(x, weight, bias):
        return F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=6))

    parameters = {"weight": torch.randn(6, 4) / 2, "bias": torch.randn(6) / 2}
    return Op(
        Layer(lambda x, weight, bias: CausalConv.apply(x, weight, bias, flaw), parameters),
        Layer(like, parameters),
        "(b,6,l)",
        [{"b": 2, "l": 8}, {"b": 2, "l": 151}, {"b": 1, "l": 256}],
    )


class MaxPool(Function):
    """Windows of three at stride two; the first maximum of a window takes its gradient."""

    @staticmethod
    def forward(ctx, x, flaw):
        windows = F.pad(x, (1, 1), value=-math.inf).unfold(2, 3, 2)
        out, taps = windows.max(3)
        ctx.save_for_backward(
            windows == out[..., None] if flaw == "ties" else taps[..., None] == torch.arange(3)
        )
        ctx.length = x.shape[2]
        return out

    @staticmethod
    def backward(ctx, dout):
        (won,) = ctx.saved_tensors
        dx = dout.new_zeros(*dout.shape[:2], ctx.length + 2)
        for tap in range(3):
            dx[..., tap::2][..., : dout.shape[2]] += torch.where(won[..., tap], dout, 0.0)
        return dx[..., 1:-1], None


def _max_pool(flaw=None):
    usual = [{"b": 2, "c": 4, "l": 32}, {"b": 3, "c": 8, "l": 75}]
    return Op(
        lambda x: MaxPool.apply(x, flaw), lambda x: F.max_pool1d(x, 3, 2, 1), "(b,c,l)", usual
    )


class SegmentMean(Function):
    """Adds to each row of `base` the mean of the rows of `x` that belong to it, if any."""

    @staticmethod
    def forward(ctx, base, x, segments, flaw):
        counts = torch.bincount(segments, minlength=len(base)).clamp(min=1)[:, None]
        sums = torch.zeros(base.shape, dtype=torch.float32)
        for t in blocks(len(x), 2 * CHUNK):
            sums += torch.zeros_like(sums).index_add_(0, segments[t], x[t].float())
        ctx.save_for_backward(segments.to(torch.uint8 if flaw == "byte" else torch.int32), counts)
        return (base + sums / counts).to(x.dtype)

    @staticmethod
    def backward(ctx, dout):
        segments, counts = ctx.saved_tensors
        return wanted(ctx, dout.dtype, dout, (dout.float() / counts)[segments.long()])


def _segment_mean(flaw=None):
    def like(base, x, segments):
        counts = torch.bincount(segments, minlength=len(base)).clamp(min=1)
        return base + torch.zeros_like(base).index_add(0, segments, x) / counts[:, None]

    return Op(
        lambda base, x, segments: SegmentMean.apply(base, x, segments, flaw),
        like,
        "(m,f),(n,f),index[m](n)",
        [{"m": 8, "f": 16, "n": 100}, {"m": 64, "f": 8, "n": 300}],
    )


def _scan(gates, x, state):
    """h[t] = gates[t] * h[t - 1] + x[t] along axis 1, by doubling within each chunk."""
    out = x.new_empty(x.shape)
    for t in blocks(x.shape[1], CHUNK):
        a, h, step = gates[:, t].clone(), x[:, t].clone(), 1
        while step < h.shape[1]:
            h[:, step:] += a[:, step:] * h[:, :-step]
            a[:, step:] = a[:, step:] * a[:, :-step]
            step *= 2
        out[:, t] = h + a * state[:, None]
        state = out[:, t.stop - 1]
    return out


def _scan_back(gates, dout, dlast):
    later = torch.cat([gates[:, 1:], torch.ones_like(gates[:, :1])], 1)
    return _scan(later.flip(1), dout.flip(1), dlast).flip(1)


def _steps(gates, x, state):
    states = []
    for gate, value in zip(gates.unbind(1), x.unbind(1)):
        state = gate * state + value
        states.append(state)
    return torch.stack(states, 1)


class GatedScan(Function):
    """Returns all states and the last one; the gates come as logits."""

    @staticmethod
    def forward(ctx, logits, x, first, flaw):
        states = _scan(logits.float().sigmoid(), x.float(), first.float()).to(x.dtype)
        ctx.save_for_backward(logits, x, first, states)
        ctx.flaw = flaw
        return states, states[:, -1].clone()

    @staticmethod
    def backward(ctx, dstates, dlast):
        logits, x, first, states = (t.float() for t in ctx.saved_tensors)
        gates = logits.sigmoid()
        dx = _scan_back(gates, dstates.float(), dlast.float())
        before = torch.cat([first[:, None], states[:, :-1]], 1)
        if ctx.flaw == "inverse":
            before = (states - x) / gates
        dlogits = dx * before * gates * torch.sigmoid(-logits)
        if ctx.flaw == "first":
            dfirst = _scan_back(gates, dstates.float(), torch.zeros_like(first))[:, 0] * gates[:, 0]
        else:
            dfirst = dx[:, 0] * gates[:, 0]
        return wanted(ctx, dstates.dtype, dlogits, dx, dfirst)


def _gated(flaw=None):
    def like(logits, x, first):
        states = _steps(logits.sigmoid(), x, first)
        return states, states[:, -1]

    return Op(
        lambda logits, x, first: GatedScan.apply(logits, x, first, flaw),
        like,
        "(b,l,d),(b,l,d),(b,d)",
        [{"b": 2, "l": 64, "d": 16}, {"b": 3, "l": 100, "d": 8}],
    )


class SelectiveScan(Function):
    """A diagonal state space layer in float32, whose states are recomputed in the backward pass."""

    @staticmethod
    def unroll(u, dt, rates, write):
        step = dt.clamp(min=0) + torch.log1p(torch.exp(-dt.abs()))
        gates = torch.exp(-step[..., None] * rates)
        pushed = (step * u)[..., None] * write[:, :, None]
        return step, gates, _scan(gates, pushed, torch.zeros_like(gates[:, 0]))

    @staticmethod
    def forward(ctx, u, dt, rates, write, read, flaw):
        ctx.save_for_backward(u, dt, rates, write, read)
        ctx.flaw = flaw
        states = SelectiveScan.unroll(u.float(), dt.float(), rates.float(), write.float())[2]
        return (states * read[:, :, None]).sum(3).to(u.dtype)

    @staticmethod
    def backward(ctx, dout):
        u, dt, rates, write, read = (t.float() for t in ctx.saved_tensors)
        step, gates, states = SelectiveScan.unroll(u, dt, rates, write)
        g, zero = dout.float()[..., None], torch.zeros_like(gates[:, 0])
        dstates = _scan_back(gates, g * read[:, :, None], zero)
        dlog = dstates * gates * torch.cat([zero[:, None], states[:, :-1]], 1)
        dpushed = (dstates * write[:, :, None]).sum(3)
        slope = dt.exp() / (1 + dt.exp()) if ctx.flaw == "slope" else dt.sigmoid()
        ddt = (dpushed * u - (dlog * rates).sum(3)) * slope
        drates = -(dlog * step[..., None]).sum((0, 1))
        dwrite = (dstates * (step * u)[..., None]).sum(2)
        return wanted(ctx, dout.dtype, dpushed * step, ddt, drates, dwrite, (g * states).sum(2))


def _selective(flaw=None):
    def like(u, dt, rates, write, read):
        step = F.softplus(dt)[..., None]
        states = _steps(torch.exp(-step * rates), step * u[..., None] * write[:, :, None], 0)
        return (states * read[:, :, None]).sum(3)

    return Op(
        lambda *tensors: SelectiveScan.apply(*tensors, flaw),
        like,
        "(b,l,d),(b,l,d),positive(d,n),(b,l,n),(b,l,n)",
        [{"b": 2, "l": 32, "d": 4, "n": 8}, {"b": 1, "l": 128, "d": 8, "n": 16}],
    )


@correct
def rotary_pair():
    return _rotary_pair()


@correct
def rotary_at_positions():
    return _rotary_positions()


@correct
def causal_conv():
    return _conv()


@correct
def max_pool():
    return _max_pool()


@correct
def segment_mean():
    return _segment_mean()


@correct
def gated_scan():
    return _gated()


@correct
def selective_scan():
    return _selective()


@faulty
def rotary_pair_in_place():
    """The backward pass rotates contiguous upstream gradients in place."""
    return _rotary_pair("in place")


@faulty
def rotary_storage_offset():
    """A contiguous tensor is read from the start of its storage, whatever its offset."""
    return _rotary_positions("offset")


@faulty
def causal_conv_short_last_chunk():
    """A last chunk shorter than the halo passes no gradient to the chunk before it."""
    return _conv("halo")


@faulty
def max_pool_ties():
    """Each of a window's tied maxima gets the whole gradient."""
    return _max_pool("ties")


@faulty
def segment_mean_byte_ids():
    """Segment numbers are saved as bytes, which wrap beyond 256 segments."""
    return _segment_mean("byte")


@faulty
def gated_scan_inverted_step():
    """Earlier states are recovered by dividing by the gate, which gives NaN where it closes."""
    return _gated("inverse")


@faulty
def gated_scan_first_state():
    """The gradient of the last state does not reach the first state."""
    return _gated("first")


@faulty
def selective_scan_softplus_slope():
    """The derivative of softplus is exp(x) / (1 + exp(x)), which is NaN above 88."""
    return _selective("slope")
