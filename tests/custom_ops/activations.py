"""Gated activations and softmax. A faulty kernel overrides one step of a sound one."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty
from tests.custom_ops.norms import ROWS, blocks, layer_op, values

BATCHES = [{"n": 8}, {"n": 64}]


class SwiGLU(Function):
    """Loads tiles through pointers and strides, and recomputes the sigmoid."""

    @staticmethod
    def load(t, cols):
        start = t.storage_offset() + cols.start * t.stride(1)
        return t.as_strided((len(t), cols.stop - cols.start), t.stride(), start).float()

    load_upstream = load

    @classmethod
    def forward(cls, ctx, gate, up):
        out = gate.new_empty(gate.shape)
        for cols in blocks(gate.shape[1], 256):
            a = cls.load(gate, cols)
            out[:, cols] = (a * a.sigmoid()).to(gate.dtype) * cls.load(up, cols)
        ctx.save_for_backward(gate, up)
        return out

    @classmethod
    def backward(cls, ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
        for cols in blocks(gate.shape[1], 256):
            a, b, g = cls.load(gate, cols), cls.load(up, cols), cls.load_upstream(dy, cols)
            s = a.sigmoid()
            dgate[:, cols] = g * b * (s + a * s * (-a).sigmoid())
            dup[:, cols] = g * a * s
        return dgate, dup


def swiglu_like(gate, up):
    return F.silu(gate) * up


@correct
def swiglu_pointers():
    return Op(SwiGLU.apply, swiglu_like, "(n,f),(n,f)", ROWS)


@faulty
def swiglu_upstream_row_stride():
    """The upstream gradient is taken to have packed rows whenever its last stride is 1."""

    class Kernel(SwiGLU):
        @staticmethod
        def load_upstream(t, cols):
            t = t if t.stride(1) == 1 and t.stride(0) >= t.shape[1] else t.contiguous()
            return SwiGLU.load(t.as_strided(t.shape, (t.shape[1], 1)), cols)

    return Op(Kernel.apply, swiglu_like, "(n,f),(n,f)", ROWS)


class PackedGeGLU(Function):
    """The tanh form of GELU, written with 1 + tanh(u) = 2 sigmoid(2u)."""

    @staticmethod
    def cdf(u):
        return torch.sigmoid(2 * u)

    @classmethod
    def parts(cls, x):
        a, b = x.float().chunk(2, -1)
        return a, b, cls.cdf(math.sqrt(2 / math.pi) * a * (1 + 0.044715 * a * a))

    @classmethod
    def forward(cls, ctx, x):
        a, b, cdf = cls.parts(x)
        ctx.save_for_backward(x)
        return (a * cdf * b).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        a, b, cdf = cls.parts(*ctx.saved_tensors)
        du = math.sqrt(2 / math.pi) * (1 + 0.134145 * a * a)
        slope = cdf + 2 * cdf * (1 - cdf) * a * du
        return torch.cat([dy * b * slope, dy * a * cdf], -1).to(dy.dtype)


def geglu_like(x):
    a, b = x.chunk(2, -1)
    return F.gelu(a, approximate="tanh") * b


@correct
def geglu_packed():
    return Op(PackedGeGLU.apply, geglu_like, "(n,2*f)", ROWS)


@faulty
def geglu_tanh_from_exp():
    """Tanh is a ratio of exponentials, which is inf / inf for gates above about 10."""

    class Kernel(PackedGeGLU):
        @staticmethod
        def cdf(u):
            e = torch.exp(2 * u)
            return 0.5 * (1 + (e - 1) / (e + 1))

    return Op(Kernel.apply, geglu_like, "(n,2*f)", ROWS)


class BiasGELU(Function):
    @staticmethod
    def wanted(needs):
        return any(needs)

    @classmethod
    def forward(cls, ctx, x, bias):
        z = x + bias
        ctx.save_for_backward(z)
        return (0.5 * z.float() * torch.erfc(-z.float() / math.sqrt(2))).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        if not cls.wanted(ctx.needs_input_grad):
            return None, None
        z = ctx.saved_tensors[0].float()
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        dz = dy * (0.5 * torch.erfc(-z / math.sqrt(2)) + z * density).to(dy.dtype)
        return dz, dz.sum(0)


def bias_gelu_op(kernel):
    return layer_op(kernel, lambda x, b: F.gelu(x + b), "(n,56)", BATCHES, bias=values(56))


@correct
def bias_gelu_module():
    return bias_gelu_op(BiasGELU)


@faulty
def bias_gelu_module_returns_early():
    """Backward returns early when x needs no gradient, so the bias gets none either."""

    class Kernel(BiasGELU):
        @staticmethod
        def wanted(needs):
            return needs[0]

    return bias_gelu_op(Kernel)


class GatedMLP(Function):
    """Eager code in the input dtype that keeps only the packed projection."""

    @staticmethod
    def project(x, w_in):
        return x @ w_in.T

    @classmethod
    def forward(cls, ctx, x, w_in, w_out):
        ctx.packed = cls.project(x, w_in)
        ctx.save_for_backward(x, w_in, w_out)
        a, b = ctx.packed.chunk(2, 1)
        return (a * a.sigmoid() * b) @ w_out.T

    @classmethod
    def backward(cls, ctx, dy):
        x, w_in, w_out = ctx.saved_tensors
        a, b = ctx.packed.chunk(2, 1)
        s, dh = a.sigmoid(), dy @ w_out
        dpacked = torch.cat([dh * b * (s * (1 + a * (-a).sigmoid())), dh * (a * s)], 1)
        return dpacked @ w_in, dpacked.T @ x, dy.T @ (a * s * b)


def mlp_op(kernel):
    def like(x, w_in, w_out):
        return F.linear(swiglu_like(*F.linear(x, w_in).chunk(2, 1)), w_out)

    weights = {"w_in": values(48, 16, std=0.2), "w_out": values(16, 24, std=0.2)}
    return layer_op(kernel, like, "(n,16)", BATCHES, **weights)


@correct
def gated_mlp_module():
    return mlp_op(GatedMLP)


@faulty
def gated_mlp_module_shared_workspace():
    """The projection lives in a cached workspace that the next call of that shape overwrites."""
    cache = {}

    class Kernel(GatedMLP):
        @staticmethod
        def project(x, w_in):
            key = (len(x), x.dtype)
            if key not in cache:
                cache[key] = x.new_empty(len(x), len(w_in))
            return cache[key].copy_(x @ w_in.T)

    return mlp_op(Kernel)


class OnlineSoftmax(Function):
    @staticmethod
    def tile(x, cols):
        return F.pad(x[:, cols].float(), (0, (cols.start - cols.stop) % 32), value=-math.inf)

    @staticmethod
    def carry(total, old, new):
        return total * (old - new).exp()

    @classmethod
    def forward(cls, ctx, x):
        peak = torch.full((len(x), 1), -math.inf, dtype=torch.float32)
        total = torch.zeros_like(peak)
        for cols in blocks(x.shape[1], 512):
            tile = cls.tile(x, cols)
            new = torch.maximum(peak, tile.amax(1, keepdim=True))
            total = cls.carry(total, peak, new) + (tile - new).exp().sum(1, keepdim=True)
            peak = new
        y = x.new_empty(x.shape)
        for cols in blocks(x.shape[1], 512):
            y[:, cols] = (x[:, cols] - peak).exp() / total
        ctx.save_for_backward(y)
        return y

    @classmethod
    def backward(cls, ctx, dy):
        y = ctx.saved_tensors[0].float()
        return (y * (dy - (dy * y).sum(1, keepdim=True))).to(dy.dtype)


def softmax_op(kernel):
    return Op(kernel.apply, lambda x: x.softmax(-1), "(n,f)", ROWS)


@faulty
def softmax_online():
    """A first block of -inf makes the running sum NaN. It is right for finite logits."""
    return softmax_op(OnlineSoftmax)


@faulty
def softmax_sum_not_rescaled():
    """The running sum is not rescaled when a later block of 512 raises the maximum."""

    class Kernel(OnlineSoftmax):
        @staticmethod
        def carry(total, old, new):
            return total

    return softmax_op(Kernel)


@faulty
def softmax_lanes_padded_with_zero():
    """Lanes beyond the end of the row load 0 instead of -inf and join the denominator."""

    class Kernel(OnlineSoftmax):
        @staticmethod
        def tile(x, cols):
            return F.pad(x[:, cols].float(), (0, (cols.start - cols.stop) % 32))

    return softmax_op(Kernel)


class ScaledMaskedSoftmax(Function):
    """Base-2 exponentials. A row with nothing to attend to gives zeros."""

    @staticmethod
    def peak(x, mask):
        return x.masked_fill(~mask, -math.inf).amax(-1, keepdim=True)

    @classmethod
    def forward(cls, ctx, x, mask):
        shifted = x.float() - cls.peak(x.float(), mask)
        e = torch.where(mask, torch.exp2(shifted * (0.25 / math.log(2))), 0)
        total = e.sum(-1, keepdim=True)
        p = (e / torch.where(total > 0, total, 1)).to(x.dtype)
        ctx.save_for_backward(p)
        return p

    @classmethod
    def backward(cls, ctx, dy):
        (p,) = ctx.saved_tensors
        weighted = dy * p
        return 0.25 * (weighted - p * weighted.sum(-1, keepdim=True)), None


def masked_op(kernel):
    def like(x, mask):
        return (0.25 * x).masked_fill(~mask, torch.finfo(x.dtype).min).softmax(-1) * mask

    usual = [{"h": 2, "l": 16, "s": 16}, {"h": 4, "l": 32, "s": 64}]
    return Op(kernel.apply, like, "(h,l,s),mask(l,s)", usual)


@correct
def masked_softmax():
    return masked_op(ScaledMaskedSoftmax)


@faulty
def masked_softmax_peak_before_mask():
    """The maximum includes masked places, so a large one makes the whole row underflow."""

    class Kernel(ScaledMaskedSoftmax):
        @staticmethod
        def peak(x, mask):
            return x.amax(-1, keepdim=True)

    return masked_op(Kernel)


class SinkSoftmax(Function):
    """Each head has a learned logit that joins the denominator only."""

    @staticmethod
    def over_rows(dsink):
        return dsink.sum((1, 2))

    @classmethod
    def forward(cls, ctx, x, sink):
        sink = sink.float()[:, None, None]
        peak = torch.maximum(x.float().amax(-1, keepdim=True), sink)
        e, rest = (x - peak).exp(), (sink - peak).exp()
        total = e.sum(-1, keepdim=True) + rest
        ctx.save_for_backward(x, peak, total, rest / total)
        return (e / total).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, peak, total, p_sink = ctx.saved_tensors
        p = (x - peak).exp() / total
        delta = (p * dy).sum(-1, keepdim=True)
        return (p * (dy - delta)).to(x.dtype), cls.over_rows(-p_sink * delta).to(x.dtype)


def sink_op(kernel):
    def like(x, sink):
        column = sink[:, None, None].expand(-1, x.shape[1], 1)
        return torch.cat([x, column], -1).softmax(-1)[..., :-1]

    usual = [{"l": 8, "s": 8}, {"l": 32, "s": 64}]
    return layer_op(kernel, like, "(4,l,s)", usual, sink=values(4, std=1.0))


@correct
def sink_softmax_module():
    return sink_op(SinkSoftmax)


@faulty
def sink_softmax_module_store_for_add():
    """Blocks of 128 rows store their sink gradient instead of adding it, so the last one wins."""

    class Kernel(SinkSoftmax):
        @staticmethod
        def over_rows(dsink):
            out = dsink.new_zeros(len(dsink))
            for rows in blocks(dsink.shape[1], 128):
                out[:] = dsink[:, rows].sum((1, 2))
            return out

    return sink_op(Kernel)


class ScaledLogSoftmax(Function):
    """A learned inverse temperature, applied after the row has been shifted."""

    @staticmethod
    def parts(x, log_scale):
        z = (x.float() - x.float().amax(-1, keepdim=True)) * log_scale.float().exp()
        return z, z - z.exp().sum(-1, keepdim=True).log()

    @classmethod
    def forward(cls, ctx, x, log_scale):
        ctx.save_for_backward(x, log_scale)
        return cls.parts(x, log_scale)[1].to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, log_scale = ctx.saved_tensors
        z, logp = cls.parts(x, log_scale)
        dz = dy - logp.exp() * dy.float().sum(-1, keepdim=True)
        return (dz * log_scale.float().exp()).to(x.dtype), (dz * z).sum().reshape(1).to(x.dtype)


@correct
def scaled_log_softmax_module():
    def like(x, log_scale):
        return (x * log_scale.exp()).log_softmax(-1)

    return layer_op(ScaledLogSoftmax, like, "(n,f)", ROWS, log_scale=torch.tensor([-0.375]))
