"""Fused pieces of a transformer block: norms, gates, rotations, softmaxes and attention."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

EPS = 1e-5
LOWEST = torch.finfo(torch.float32).min


def _tiles(size, block):
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def _rows(tensor):
    return tensor.reshape(-1, tensor.shape[-1])


def _inverse_rms(x):
    # Scaled first, so that the squares cannot overflow.
    scale = x.abs().amax(-1, keepdim=True).clamp_min(1.0)
    return ((x / scale).square().mean(-1, keepdim=True) + EPS / scale / scale).rsqrt() / scale


def _plain_rms(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


class SandwichNorm(Function):
    """residual + rms_norm(x) * (1 + weight), with one partial weight gradient per program."""

    PROGRAMS = 48

    @staticmethod
    def forward(ctx, x, residual, weight, flaw):
        rows, skip = _rows(x), _rows(residual)
        out = torch.empty(x.shape, dtype=x.dtype)
        rstd = torch.empty(len(rows), 1, dtype=torch.float32)
        for tile in _tiles(len(rows), 128):
            block = rows[tile].float()
            rstd[tile] = _inverse_rms(block)
            _rows(out)[tile] = block * rstd[tile] * (1 + weight.float()) + skip[tile].float()
        ctx.save_for_backward(x, weight, rstd)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, rstd = ctx.saved_tensors
        rows, upstream = _rows(x), _rows(grad)
        count, width = rows.shape
        share = -(-count // SandwichNorm.PROGRAMS)
        programs = _tiles(count, share)
        dx = torch.empty(rows.shape, dtype=x.dtype)
        partial = torch.zeros(len(programs), width, dtype=torch.float32)
        for program, tile in enumerate(programs):
            g, normed = upstream[tile].float(), rows[tile].float() * rstd[tile]
            scaled = g * (1 + weight.float())
            dx[tile] = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd[tile]
            partial[program] = (g * normed).sum(0)
        if ctx.flaw == "short program":
            partial = partial[: count // share]
        return dx.view(x.shape), grad, partial.sum(0).to(weight.dtype), None


def _sandwich(flaw=None):
    return Op(
        lambda x, residual, weight: SandwichNorm.apply(x, residual, weight, flaw),
        lambda x, residual, weight: residual + _plain_rms(x) * (1 + weight),
        "(b,l,f),(b,l,f),(f)",
        [{"b": 2, "l": 16, "f": 64}, {"b": 4, "l": 48, "f": 256}],
    )


@correct
def sandwich_norm_with_partial_sums():
    return _sandwich()


@faulty
def sandwich_norm_loses_short_program():
    """The weight gradient leaves out the last program if that has fewer rows than the others."""
    return _sandwich("short program")


class DeepNormKernel(Function):
    """layer_norm(2 * x + branch), with moments merged across column blocks."""

    BLOCK = 512

    @staticmethod
    def forward(ctx, x, branch, weight, bias, stats, flaw):
        h = 2 * x.float() + branch.float()
        # Moments about the first column, so that a common offset costs no digits.
        h = h - h[:, :1]
        seen, mean, squares = 0, 0.0, 0.0
        for tile in _tiles(h.shape[1], DeepNormKernel.BLOCK):
            block = h[:, tile]
            size = DeepNormKernel.BLOCK if flaw == "tail" and seen else block.shape[1]
            local = block.mean(1, keepdim=True)
            step = local - mean
            squares = squares + (block - local).square().sum(1, keepdim=True)
            squares = squares + step.square() * (seen * size / (seen + size))
            mean = mean + step * (size / (seen + size))
            seen += size
        rstd = (squares / h.shape[1] + EPS).rsqrt()
        stats[0], stats[1] = mean, rstd
        ctx.stats = stats
        ctx.save_for_backward(x, branch, weight)
        return ((h - mean) * rstd * weight.float() + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, branch, weight = ctx.saved_tensors
        mean, rstd = ctx.stats
        h, g = 2 * x.float() + branch.float(), grad.float()
        normed = (h - h[:, :1] - mean) * rstd
        scaled = g * weight.float()
        dh = scaled - scaled.mean(1, keepdim=True)
        dh = (dh - normed * (dh * normed).mean(1, keepdim=True)) * rstd
        grads = 2 * dh, dh, (g * normed).sum(0), g.sum(0)
        return *(each.to(x.dtype) for each in grads), None, None


def _deep_norm(flaw=None):
    workspaces = {}

    def candidate(x, branch, weight, bias):
        stats = torch.empty(2, len(x), 1, dtype=torch.float32)
        if flaw == "workspace":
            stats = workspaces.setdefault(len(x), stats)
        return DeepNormKernel.apply(x, branch, weight, bias, stats, flaw)

    def like(x, branch, weight, bias):
        return F.layer_norm(2 * x + branch, x.shape[1:], weight, bias, EPS)

    return Op(candidate, like, "(n,f),(n,f),(f),(f)", [{"n": 8, "f": 96}, {"n": 16, "f": 1024}])


@correct
def deep_norm_with_merged_moments():
    return _deep_norm()


@faulty
def deep_norm_overweights_tail_block():
    """A partial last column block is merged into the moments as if it were a full one."""
    return _deep_norm("tail")


@faulty
def deep_norm_shares_statistics_workspace():
    """Statistics live in a workspace cached by row count, which a second forward overwrites."""
    return _deep_norm("workspace")


class GatedHeadNormKernel(Function):
    """rms_norm(x) * weight * silu(gate); nothing but the inputs is saved."""

    @staticmethod
    def forward(ctx, x, gate, weight):
        ctx.save_for_backward(x, gate, weight)
        wide = x.float()
        # Rounded here as the unfused model code does.
        normed = (wide * _inverse_rms(wide)).to(x.dtype)
        return (normed.float() * weight.float() * F.silu(gate.float())).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, gate, weight = (each.float() for each in ctx.saved_tensors)
        g, rstd, open_ = grad.float(), _inverse_rms(x), gate.sigmoid()
        normed = x * rstd
        dx = dgate = dweight = None
        if ctx.needs_input_grad[0]:
            d = g * weight * (gate * open_)
            dx = ((d - normed * (d * normed).mean(-1, keepdim=True)) * rstd).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            slope = open_ * (1 + gate * (-gate).sigmoid())
            dgate = (g * normed * weight * slope).to(grad.dtype)
        if ctx.needs_input_grad[2]:
            dweight = _rows(g * normed * (gate * open_)).sum(0).to(grad.dtype)
        return dx, dgate, dweight


class PlainGatedHeadNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 32))

    def forward(self, x, gate):
        return _plain_rms(x) * self.weight * F.silu(gate)


class GatedHeadNorm(PlainGatedHeadNorm):
    def forward(self, x, gate):
        return GatedHeadNormKernel.apply(x, gate, self.weight)


@correct
def gated_head_norm_module():
    usual = [{"n": 16, "h": 4}, {"n": 50, "h": 8}]
    return Op(GatedHeadNorm(), PlainGatedHeadNorm(), "(n,h,32),(n,h,32)", usual)


class PackedGeglu(Function):
    """Tanh GELU of the first half times the second, through (1 + tanh(u)) / 2 = sigmoid(2u)."""

    K = 2 * math.sqrt(2 / math.pi)

    @staticmethod
    def gate(a):
        # The gate is saturated long before 20, and the cube stays finite.
        a = a.clamp(-20, 20)
        u = PackedGeglu.K * (a + 0.044715 * a**3)
        slope = u.sigmoid() * (-u).sigmoid() * PackedGeglu.K * (1 + 3 * 0.044715 * a * a)
        return u.sigmoid(), slope

    @staticmethod
    def forward(ctx, packed, flaw):
        ctx.save_for_backward(packed)
        ctx.flaw = flaw
        a, b = packed.float().chunk(2, -1)
        return (a * PackedGeglu.gate(a)[0] * b).to(packed.dtype)

    @staticmethod
    def backward(ctx, grad):
        (packed,) = ctx.saved_tensors
        if packed.stride(-1) != 1:
            packed = packed.contiguous()
        batch, length, width = grad.shape
        if ctx.flaw == "batch stride" and packed.stride(0) >= length * packed.stride(1):
            rows = packed.as_strided((batch * length, 2 * width), (packed.stride(1), 1))
        else:
            rows = _rows(packed)
        upstream = _rows(grad)
        out = torch.empty(rows.shape, dtype=packed.dtype)
        for tile in _tiles(width, 1024):
            other = slice(width + tile.start, width + tile.stop)
            a, b, g = rows[:, tile].float(), rows[:, other].float(), upstream[:, tile].float()
            open_, slope = PackedGeglu.gate(a)
            out[:, tile] = (open_ + a * slope) * b * g
            out[:, other] = a * open_ * g
        return out.view(packed.shape), None


def _geglu(flaw=None):
    def like(packed):
        a, b = packed.chunk(2, -1)
        return F.gelu(a, approximate="tanh") * b

    usual = [{"b": 2, "l": 8, "d": 64}, {"b": 3, "l": 17, "d": 100}]
    return Op(lambda packed: PackedGeglu.apply(packed, flaw), like, "(b,l,2*d)", usual)


@correct
def packed_geglu_through_sigmoid():
    return _geglu()


@faulty
def packed_geglu_ignores_batch_stride():
    """The backward walks all rows by the token stride, which misreads a slice such as x[:, 1:]."""
    return _geglu("batch stride")


class LimitedSwiglu(Function):
    """SwiGLU with the gate capped at 7 and the linear branch held within 7 of zero."""

    @staticmethod
    def forward(ctx, gate, up, flaw):
        ctx.save_for_backward(gate, up)
        ctx.flaw = flaw
        a, b = gate.float().clamp(max=7), up.float().clamp(-7, 7)
        return (a * (1.702 * a).sigmoid() * (b + 1)).to(gate.dtype)

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        a, b, g = gate.float().clamp(max=7), up.float().clamp(-7, 7), grad.float()
        open_ = (1.702 * a).sigmoid()
        slope = open_ + a * open_ * (1 - open_) * 1.702
        inside = (up if ctx.flaw == "lower limit" else up.abs()) <= 7
        dgate = torch.where(gate <= 7, g * slope * (b + 1), 0)
        dup = torch.where(inside, g * (a * open_), 0)
        return dgate.to(gate.dtype), dup.to(up.dtype), None


def _limited_swiglu(flaw=None):
    def like(gate, up):
        # Written with where, which fixes the gradient exactly at a limit.
        gate = torch.where(gate <= 7, gate, 7)
        up = torch.where(up.abs() <= 7, up, 7 * up.sign())
        return gate * (1.702 * gate).sigmoid() * (up + 1)

    usual = [{"n": 16, "d": 128}, {"n": 7, "d": 360}]
    return Op(lambda gate, up: LimitedSwiglu.apply(gate, up, flaw), like, "(n,d),(n,d)", usual)


@correct
def swiglu_with_limits():
    return _limited_swiglu()


@faulty
def swiglu_passes_gradient_below_limit():
    """The linear branch's gradient is cut above the upper limit but not below the lower one."""
    return _limited_swiglu("lower limit")


class PartialRotary(Function):
    """Turns the first 2r channels in adjacent pairs by learned angles and copies the rest."""

    @staticmethod
    def turn(x, angles):
        width = 2 * angles.shape[1]
        pairs = torch.complex(x[..., 0:width:2].float(), x[..., 1:width:2].float())
        return pairs * torch.complex(angles.cos(), angles.sin())[:, None]

    @staticmethod
    def store(x, turned):
        width = 2 * turned.shape[-1]
        out = torch.empty(x.shape, dtype=x.dtype)
        out[..., 0:width:2], out[..., 1:width:2] = turned.real, turned.imag
        out[..., width:] = x[..., width:]
        return out

    @staticmethod
    def forward(ctx, x, angles, flaw):
        ctx.save_for_backward(x, angles)
        ctx.flaw = flaw
        return PartialRotary.store(x, PartialRotary.turn(x, angles.float()))

    @staticmethod
    def backward(ctx, grad):
        x, angles = ctx.saved_tensors
        back = PartialRotary.turn(grad, -angles.float())
        dangles = None
        if ctx.needs_input_grad[1]:
            width = 2 * angles.shape[1]
            terms = back.imag * x[..., 0:width:2].float() - back.real * x[..., 1:width:2].float()
            total = torch.zeros(angles.shape, dtype=torch.float32)
            for heads in _tiles(x.shape[2], 16):
                if ctx.flaw == "head blocks":
                    total.zero_()
                total += terms[:, :, heads].sum((0, 2))
            dangles = total.to(angles.dtype)
        return PartialRotary.store(grad, back), dangles, None


def _partial_rotary(flaw=None):
    def like(x, angles):
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        even, odd = x[..., 0:16:2], x[..., 1:16:2]
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return torch.cat([turned.flatten(-2), x[..., 16:]], -1)

    return Op(
        lambda x, angles: PartialRotary.apply(x, angles, flaw),
        like,
        "(b,l,h,d),(l,8)",
        [{"b": 2, "l": 16, "h": 4, "d": 32}, {"b": 1, "l": 33, "h": 8, "d": 64}],
        keywords={"sizes": {"d": [16, 32, 64]}},
    )


@correct
def partial_rotary_with_learned_angles():
    return _partial_rotary()


@faulty
def partial_rotary_keeps_last_head_block():
    """The angle gradient is reset for each block of 16 heads, so only the last block counts."""
    return _partial_rotary("head blocks")


class BiasMish(Function):
    """mish(x + bias), with tanh(softplus) written as a ratio that needs one exponential."""

    @staticmethod
    def parts(z):
        e = z.clamp(max=30).exp()
        n = e * (e + 2)
        return n / (n + 2), (4 * e / (n + 2)) * ((e + 1) / (n + 2))

    @staticmethod
    def forward(ctx, x, bias, flaw):
        ctx.save_for_backward(x, bias)
        ctx.flaw = flaw
        z = x.float() + bias.float()
        return (z * BiasMish.parts(z)[0]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        z = x.float() + bias.float()
        factor, slope = BiasMish.parts(z)
        dz = grad.float() * (factor + z.clamp(max=30) * slope)
        if ctx.flaw == "atomics":
            dbias = torch.zeros_like(bias)
            for row in dz.to(bias.dtype):
                dbias += row
        else:
            dbias = torch.stack([dz[tile].sum(0) for tile in _tiles(len(dz), 64)]).sum(0)
        return dz.to(x.dtype), dbias.to(bias.dtype), None


def _bias_mish(flaw=None):
    return Op(
        lambda x, bias: BiasMish.apply(x, bias, flaw),
        lambda x, bias: F.mish(x + bias),
        "(n,f),(f)",
        [{"n": 8, "f": 64}, {"n": 32, "f": 200}],
    )


@correct
def bias_mish_with_one_exponential():
    return _bias_mish()


@faulty_in_half
def bias_mish_adds_rows_in_input_dtype():
    """Each row is added straight into a bias gradient that has the input's dtype."""
    return _bias_mish("atomics")


class SinkSoftmax(Function):
    """Online softmax whose denominator also holds one learned sink logit per head."""

    @staticmethod
    def forward(ctx, scores, sink, flaw):
        logit = sink.float()[:, None, None]
        top = logit.expand(*scores.shape[:2], 1)
        total = torch.ones(top.shape, dtype=torch.float32)
        for tile in _tiles(scores.shape[2], 256):
            block = scores[..., tile].float()
            raised = torch.maximum(top, block.amax(-1, keepdim=True))
            total = total * (top - raised).exp() + (block - raised).exp().sum(-1, keepdim=True)
            top = raised
        ctx.save_for_backward(scores, sink, top, total)
        ctx.flaw = flaw
        return ((scores.float() - top).exp() / total).to(scores.dtype)

    @staticmethod
    def backward(ctx, grad):
        scores, sink, top, total = ctx.saved_tensors
        p = (scores.float() - top).exp() / total
        dot = (p * grad.float()).sum(-1, keepdim=True)
        logit = sink.float()[:, None, None]
        if ctx.flaw == "overflow":
            absorbed = logit.exp() / (top.exp() * total)
        else:
            absorbed = (logit - top).exp() / total
        dsink = -(absorbed * dot).sum((1, 2))
        return (p * (grad.float() - dot)).to(scores.dtype), dsink.to(sink.dtype), None


def _sink_softmax(flaw=None):
    def like(scores, sink):
        column = sink[:, None, None].expand(*scores.shape[:2], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1]

    usual = [{"h": 4, "l": 16, "s": 16}, {"h": 2, "l": 8, "s": 300}]
    return Op(
        lambda scores, sink: SinkSoftmax.apply(scores, sink, flaw), like, "(h,l,s),(h)", usual
    )


@correct
def online_softmax_with_sink():
    return _sink_softmax()


@faulty
def sink_softmax_gradient_overflows():
    """The sink's share is computed from unshifted exponentials, which overflow above 88."""
    return _sink_softmax("overflow")


class PaddedSoftmax(Function):
    """Scaled softmax in base 2 over the kept keys; a row without any gives zeros."""

    @staticmethod
    def forward(ctx, scores, keep):
        out = torch.empty(scores.shape, dtype=scores.dtype)
        for tile in _tiles(len(scores), 64):
            block = torch.where(keep[tile], scores[tile].float() * 0.125, -math.inf)
            top = block.amax(1, keepdim=True).clamp_min(LOWEST)
            e = ((block - top) * math.log2(math.e)).exp2()
            # The largest term is 1, so the bound acts on empty rows alone.
            out[tile] = e * e.sum(1, keepdim=True).clamp_min(1).reciprocal()
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        p = out.float()
        weighted = p * grad.float()
        return ((weighted - p * weighted.sum(1, keepdim=True)) * 0.125).to(out.dtype), None


@correct
def padded_softmax_from_saved_output():
    def like(scores, keep):
        hidden = ~keep & keep.any(1, keepdim=True)
        filled = torch.where(keep, scores * 0.125, 0).masked_fill(hidden, -math.inf)
        return filled.softmax(1) * keep

    usual = [{"n": 16, "s": 64}, {"n": 70, "s": 129}]
    return Op(PaddedSoftmax.apply, like, "(n,s),mask(n,s)", usual)


class WindowAttention(Function):
    """Causal attention over the last WINDOW keys, with one key head for all query heads."""

    WINDOW, BLOCK = 160, 64

    @staticmethod
    def scores(q, k, rows):
        keys = slice(max(rows.start - WindowAttention.WINDOW + 1, 0), rows.stop)
        lag = torch.arange(rows.start, rows.stop)[:, None] - torch.arange(keys.start, keys.stop)
        s = q[:, rows].float() @ k[keys].float().T * q.shape[-1] ** -0.5
        return s.masked_fill((lag < 0) | (lag >= WindowAttention.WINDOW), -math.inf), keys, lag

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        out = torch.empty(q.shape, dtype=q.dtype)
        top, total = (torch.empty(*q.shape[:2], 1, dtype=torch.float32) for _ in range(2))
        for rows in _tiles(len(k), WindowAttention.BLOCK):
            s, keys, _ = WindowAttention.scores(q, k, rows)
            top[:, rows] = s.amax(-1, keepdim=True)
            e = (s - top[:, rows]).exp()
            total[:, rows] = e.sum(-1, keepdim=True)
            # Matrix units take their operands in the input dtype.
            out[:, rows] = e.to(v.dtype).float() @ v[keys].float() / total[:, rows]
        ctx.save_for_backward(q, k, v, top, total)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, top, total = ctx.saved_tensors
        need_q, need_k, need_v, _ = ctx.needs_input_grad
        dq = torch.empty(q.shape, dtype=q.dtype) if need_q else None
        dk, dv = (torch.zeros(k.shape, dtype=torch.float32) for _ in range(2))
        for rows in _tiles(len(k), WindowAttention.BLOCK):
            s, keys, lag = WindowAttention.scores(q, k, rows)
            if ctx.flaw == "oldest key":
                s = s.masked_fill(lag == WindowAttention.WINDOW - 1, -math.inf)
            p, g = (s - top[:, rows]).exp() / total[:, rows], grad[:, rows].float()
            dp = g @ v[keys].float().T
            delta = 0.0
            if need_q or ctx.flaw != "delta":
                delta = (p * dp).sum(-1, keepdim=True)
            ds = p * (dp - delta) * q.shape[-1] ** -0.5
            if need_q:
                dq[:, rows] = ds @ k[keys].float()
            if need_k:
                dk[keys] += _rows(ds).T @ _rows(q[:, rows].float())
            if need_v:
                dv[keys] += _rows(p).T @ _rows(g)
        return dq, dk.to(k.dtype) if need_k else None, dv.to(v.dtype) if need_v else None, None


def _window_attention(flaw=None):
    def like(q, k, v):
        lag = torch.arange(len(k))[:, None] - torch.arange(len(k))
        hidden = (lag < 0) | (lag >= WindowAttention.WINDOW)
        return (q @ k.T * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v

    return Op(
        lambda q, k, v: WindowAttention.apply(q, k, v, flaw),
        like,
        "(h,l,d),(l,d),(l,d)",
        [{"h": 4, "l": 32, "d": 32}, {"h": 2, "l": 128, "d": 64}],
        keywords={"sizes": {"d": [16, 32, 64]}},
    )


@correct
def multi_query_window_attention():
    return _window_attention()


@faulty
def window_attention_backward_is_one_key_short():
    """The backward's window is one key narrower than the forward's."""
    return _window_attention("oldest key")


@faulty
def window_attention_skips_delta_for_frozen_queries():
    """The softmax's row term is computed only along with dq, although dk needs it too."""
    return _window_attention("delta")


class ChunkedRetention(Function):
    """Causal linear attention with a fixed decay, carrying a float32 state between chunks."""

    DECAY, CHUNK = 31 / 32, 48

    @staticmethod
    def scan(q, k, v, flaw=None):
        decay = ChunkedRetention.DECAY
        out = torch.empty(v.shape, dtype=v.dtype)
        state = torch.zeros(len(q), q.shape[2], v.shape[2], dtype=torch.float32)
        for tile in _tiles(q.shape[1], ChunkedRetention.CHUNK):
            a, b, c = q[:, tile].float(), k[:, tile].float(), v[:, tile].float()
            size = a.shape[1]
            at = torch.arange(size, dtype=torch.float32)[:, None]
            within = (a @ b.mT * (decay ** (at - at.T)).tril()) @ c
            out[:, tile] = within + (a * decay ** (at + 1)) @ state
            carry = 0.0 if flaw == "carry" else decay**size
            state = state * carry + (b * decay ** (size - 1 - at)).mT @ c
        return out

    @staticmethod
    def forward(ctx, q, k, v, flaw):
        ctx.flaw = flaw
        ctx.save_for_backward(q, k, v)
        return ChunkedRetention.scan(q, k, v)

    @staticmethod
    def backward(ctx, grad):
        q, k, v = ctx.saved_tensors
        dq = ChunkedRetention.scan(grad, v, k)
        # The other two are the same scan with time reversed.
        q, k, v, grad = (each.flip(1) for each in (q, k, v, grad))
        dk = ChunkedRetention.scan(v, grad, q, ctx.flaw).flip(1)
        dv = ChunkedRetention.scan(k, q, grad).flip(1)
        return dq, dk, dv, None


def _retention(flaw=None):
    def like(q, k, v):
        at = torch.arange(q.shape[1])
        lag = (at[:, None] - at).clamp_min(0)
        return (q @ k.mT * q.new_full(lag.shape, ChunkedRetention.DECAY).pow(lag).tril()) @ v

    usual = [{"h": 2, "l": 48, "d": 16, "e": 32}, {"h": 3, "l": 96, "d": 32, "e": 32}]
    shapes = "(h,l,d),(h,l,d),(h,l,e)"
    return Op(lambda q, k, v: ChunkedRetention.apply(q, k, v, flaw), like, shapes, usual)


@correct
def retention_in_chunks():
    return _retention()


@faulty
def retention_key_gradient_forgets_older_chunks():
    """The key gradient's state is overwritten by each chunk, so it reaches one chunk only."""
    return _retention("carry")
