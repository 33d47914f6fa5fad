"""Normalisation kernels. Each factory is sound unless it is given a `flaw`."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.custom_ops import Op, correct, faulty, faulty_in_half

EPS = 1e-5
RMS_EPS = torch.finfo(torch.float32).eps
ROWS = [{"n": 8, "f": 128}, {"n": 64, "f": 256}]


class Layer(nn.Module):
    """Calls `function` on the inputs followed by the parameters."""

    def __init__(self, function, parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value.clone()))

    def forward(self, *inputs):
        return self.function(*inputs, *self.parameters())


def layers(kernel, like, **parameters):
    return Layer(kernel, parameters), Layer(like, parameters)


def blocks(size, width):
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def _gain(size):
    return 1 + 0.3 * torch.randn(size)


def _rms(x, eps=EPS):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _standard(x, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred / (centred.square().mean(dims, keepdim=True) + EPS).sqrt()


def _rstd(x, eps=EPS):
    return (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def _rms_dx(g, unit, rstd):
    return (g - unit * (g * unit).mean(-1, keepdim=True)) * rstd


def _standard_dx(g, unit, rstd, dims):
    return (g - g.mean(dims, keepdim=True) - unit * (g * unit).mean(dims, keepdim=True)) * rstd


def _rms_norm(flaw=None):
    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.eps = torch.finfo(x.dtype).eps if flaw == "eps of dtype" else RMS_EPS
            y = x.new_empty(x.shape)
            for rows in blocks(len(x), 64):
                y[rows] = x[rows].float() * _rstd(x[rows], ctx.eps) * w.float()
            ctx.save_for_backward(x, w)
            return y

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            eps = 1e-5 if flaw == "default eps" else ctx.eps
            programs = blocks(len(x), 64)
            dx = x.new_empty(x.shape)
            partial = torch.empty(len(programs), len(w), dtype=torch.float32)
            for pid, rows in enumerate(programs):
                rstd, g = _rstd(x[rows], eps), dy[rows].float()
                unit = x[rows].float() * rstd
                dx[rows] = _rms_dx(g * w.float(), unit, rstd)
                partial[pid] = (g * unit).sum(0)
            return dx, partial.sum(0).to(w.dtype)

    return Op(RMSNorm.apply, lambda x, w: _rms(x, RMS_EPS) * w, "(n,f),(f)", ROWS)


@correct
def rms_partial_sums():
    return _rms_norm()


@faulty_in_half
def rms_eps_of_dtype():
    """Epsilon is the machine epsilon of the input's dtype instead of float32's."""
    return _rms_norm("eps of dtype")


@faulty
def rms_recomputed_with_default_eps():
    """The backward recomputes rstd with a default epsilon, not the forward's: small rows differ."""
    return _rms_norm("default eps")


@correct
def rms_zero_centred_module():
    class ZeroCentred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            rstd = _rstd(x)
            ctx.save_for_backward(x, w, rstd)
            return (x * rstd).to(x.dtype) * (1 + w)

        @staticmethod
        def backward(ctx, dy):
            x, w, rstd = ctx.saved_tensors
            unit, dx, dw = x * rstd, None, None
            if ctx.needs_input_grad[0]:
                dx = _rms_dx((dy * (1 + w)).float(), unit, rstd).to(x.dtype)
            if ctx.needs_input_grad[1]:
                dw = (dy * unit.to(x.dtype)).sum((0, 1))
            return dx, dw

    pair = layers(ZeroCentred.apply, lambda x, w: _rms(x) * (1 + w), weight=_gain(48) - 1)
    return Op(*pair, "(b,t,48)", [{"b": 2, "t": 16}, {"b": 4, "t": 128}])


def _layer_norm(flaw=None):
    def statistics(x):
        count, mean, m2 = 0, 0.0, 0.0
        for cols in blocks(x.shape[1], 128):
            tile = x[:, cols]
            width, centre = tile.shape[1], tile.mean(1, keepdim=True)
            if flaw == "padding":
                tile = F.pad(tile, (0, -width % 8))
            delta, total = centre - mean, count + width
            m2 = m2 + (tile - centre).square().sum(1, keepdim=True)
            m2 = m2 + delta.square() * (count * width / total)
            mean, count = mean + delta * (width / total), total
        return mean, (m2 / count + EPS).rsqrt()

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            shifted = x.float() - x[:, :1].float()
            mean, rstd = statistics(shifted)
            ctx.save_for_backward(x, w, mean, rstd)
            return torch.addcmul(b.float(), (shifted - mean) * rstd, w.float()).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, w, mean, rstd = ctx.saved_tensors
            unit, g = (x.float() - x[:, :1].float() - mean) * rstd, dy.float()
            slots = torch.zeros(2, 16, len(w), dtype=torch.float32)
            for pid, rows in enumerate(blocks(len(x), 32)):
                slots[0, pid % 16] += (g[rows] * unit[rows]).sum(0)
                if flaw == "slot reuse":
                    slots[1, pid % 16] = g[rows].sum(0)
                else:
                    slots[1, pid % 16] += g[rows].sum(0)
            dx = _standard_dx(g * w.float(), unit, rstd, 1)
            return dx.to(x.dtype), slots[0].sum(0).to(x.dtype), slots[1].sum(0).to(x.dtype)

    return Op(LayerNorm.apply, lambda x, w, b: _standard(x, 1) * w + b, "(n,f),(f),(f)", ROWS)


@correct
def layer_norm_merged_tiles():
    return _layer_norm()


@faulty
def layer_norm_padding_in_variance():
    """Lanes that pad the width to a multiple of 8 are centred and enter the variance."""
    return _layer_norm("padding")


@faulty
def layer_norm_bias_slots_overwritten():
    """Programs that share one of 16 bias-gradient slots store instead of add: over 512 rows."""
    return _layer_norm("slot reuse")


def _group_norm(flaw=None):
    workspace = {}

    def centred(x):
        groups = x.float().reshape(len(x), 3, -1)
        groups = groups - groups[..., :1]
        return groups - groups.mean(-1, keepdim=True)

    class GroupNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            groups = centred(x)
            rstd = _rstd(groups)
            if flaw == "workspace":
                rstd = workspace.setdefault(len(x), rstd).data.copy_(rstd)
            ctx.save_for_backward(x, w, rstd)
            return ((groups * rstd).reshape(x.shape) * w[:, None] + b[:, None]).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, w, rstd = ctx.saved_tensors
            unit, g = centred(x) * rstd, dy.float()
            dx = _standard_dx((g * w[:, None]).reshape(unit.shape), unit, rstd, -1)
            dw = (g * unit.reshape(x.shape)).sum(2).sum(0)
            return dx.reshape(x.shape).to(x.dtype), dw.to(w.dtype), dy.sum((0, 2))

    def like(x, w, b):
        return _standard(x.reshape(len(x), 3, -1), -1).reshape(x.shape) * w[:, None] + b[:, None]

    pair = layers(GroupNorm.apply, like, weight=_gain(12), bias=torch.randn(12))
    return Op(*pair, "(b,12,l)", [{"b": 2, "l": 64}, {"b": 8, "l": 49}])


@correct
def group_norm_module():
    return _group_norm()


@faulty
def group_norm_module_cached_statistics():
    """rstd lives in a buffer cached by batch size, which a second pending call overwrites."""
    return _group_norm("workspace")


def _batch_norm(flaw=None):
    def mean(t):
        parts = [t[rows].sum((0, 2), keepdim=True) for rows in blocks(len(t), 128)]
        return torch.stack(parts).sum(0) / (t.shape[0] * t.shape[2])

    class BatchNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            centred = x.float() - x[:1, :, :1].float()
            centred = centred - mean(centred)
            var = mean(centred.square())
            y = centred * ((var + EPS).rsqrt() * w[:, None]) + b[:, None]
            if flaw == "unbiased":
                count = x.shape[0] * x.shape[2]
                var = var * (count / max(count - 1, 1))
            ctx.save_for_backward(centred, w, var)
            return y.to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            centred, w, var = ctx.saved_tensors
            g, rstd = dy.float(), (var + EPS).rsqrt()
            dx = (g - mean(g) - centred * (mean(g * centred) / (var + EPS))) * rstd * w[:, None]
            dw = (g * centred).sum((0, 2)) * rstd.flatten()
            return dx.to(w.dtype), dw.to(w.dtype), g.sum((0, 2)).to(w.dtype)

    def like(x, w, b):
        return _standard(x, (0, 2)) * w[:, None] + b[:, None]

    usual = [{"b": 16, "c": 8, "l": 256}, {"b": 32, "c": 4, "l": 196}]
    return Op(BatchNorm.apply, like, "(b,c,l),(c),(c)", usual)


@correct
def batch_norm_split_sums():
    return _batch_norm()


@faulty
def batch_norm_saves_unbiased_variance():
    """The backward is given the unbiased variance that is meant for the running statistics."""
    return _batch_norm("unbiased")


def _add_norm(flaw=None):
    def load(t):
        t = t if t.stride(1) == 1 else t.contiguous()
        pitch = t.shape[1] if flaw == "pitch" else t.stride(0)
        return t.as_strided(t.shape, (pitch, 1)).float()

    class AddNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual, w):
            total = x.float() + residual.float()
            rstd = _rstd(total)
            ctx.save_for_backward(total, rstd, w)
            return (total * rstd * w).to(x.dtype), total.to(x.dtype, copy=True)

        @staticmethod
        def backward(ctx, dy, dtotal):
            total, rstd, w = ctx.saved_tensors
            unit, g = total * rstd, dy.float()
            dx = (_rms_dx(g * w, unit, rstd) + load(dtotal)).to(w.dtype)
            return dx, dx.clone(), (g * unit).sum(0).to(w.dtype)

    return Op(AddNorm.apply, lambda x, r, w: (_rms(x + r) * w, x + r), "(n,f),(n,f),(f)", ROWS)


@correct
def add_rms_norm():
    return _add_norm()


@faulty
def add_rms_norm_residual_pitch():
    """The gradient of the residual output is read with the width as its row stride."""
    return _add_norm("pitch")


def _qk_norm(flaw=None):
    class QKNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, wq, wk):
            rq, rk = _rstd(q), _rstd(k)
            ctx.save_for_backward(q, k, wq, wk, rq, rk)
            return (q * rq).to(q.dtype) * wq, (k * rk).to(k.dtype) * wk

        @staticmethod
        def backward(ctx, gq, gk):
            q, k, wq, wk, rq, rk = ctx.saved_tensors
            grads = [None] * 4
            for i, (x, w, rstd, g) in enumerate([(q, wq, rq, gq), (k, wk, rk, gk)]):
                unit, g = x * rstd, g.float()
                if ctx.needs_input_grad[0 if flaw == "flag" else i]:
                    grads[i] = _rms_dx(g * w, unit, rstd).to(x.dtype)
                if ctx.needs_input_grad[i + 2]:
                    grads[i + 2] = (g * unit).sum((0, 1)).to(w.dtype)
            return tuple(grads)

    def like(q, k, wq, wk):
        return _rms(q) * wq, _rms(k) * wk

    pair = layers(QKNorm.apply, like, q_weight=_gain(16), k_weight=_gain(16))
    return Op(*pair, "(t,2*h,16),(t,h,16)", [{"t": 32, "h": 2}, {"t": 128, "h": 4}])


@correct
def qk_norm_module():
    return _qk_norm()


@faulty
def qk_norm_module_wrong_flag():
    """The key's gradient is computed only if the query needs one."""
    return _qk_norm("flag")
