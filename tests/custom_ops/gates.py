"""Gates, dynamic tanh and softmaxes. Each factory is sound unless it is given a `flaw`."""

import math

import torch
import torch.nn.functional as F

from tests.custom_ops import Op, correct, faulty, faulty_in_half
from tests.custom_ops.fused_norms import blocks, layers

ROWS = [{"n": 4, "f": 128}, {"n": 32, "f": 512}]


def _silu_slope(x):
    return torch.sigmoid(x) * (1 + x * torch.sigmoid(-x))


def _pointer(t):
    return t.as_strided((t.numel(),), (1,))


def _swiglu(flaw=None):
    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            out = gate.new_empty(gate.shape)
            a, b, c = _pointer(gate.contiguous()), _pointer(up.contiguous()), _pointer(out)
            for span in blocks(len(a), 1024):
                c[span] = F.silu(a[span].float()).to(gate.dtype) * b[span]
            return out

        @staticmethod
        def backward(ctx, dy):
            gate, up = ctx.saved_tensors
            layout = torch.preserve_format if flaw == "layout" else torch.contiguous_format
            dgate, dup = (torch.empty_like(t, memory_format=layout) for t in (gate, up))
            a, b, g = (_pointer(t.contiguous()) for t in (gate, up, dy))
            for span in blocks(len(a), 1024):
                x, grad = a[span].float(), g[span].float()
                _pointer(dgate)[span] = grad * b[span] * _silu_slope(x)
                _pointer(dup)[span] = grad * F.silu(x)
            return dgate, dup

    return Op(SwiGLU.apply, lambda gate, up: F.silu(gate) * up, "(n,f),(n,f)", ROWS)


@correct
def swiglu_flat():
    return _swiglu()


@faulty
def swiglu_gradients_inherit_strides():
    """Gradient buffers keep a transposed input's strides but are written in row-major order."""
    return _swiglu("layout")


@correct
def geglu_packed_eager():
    class GeGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, packed):
            value, gate = packed.chunk(2, -1)
            active = F.gelu(gate)
            ctx.save_for_backward(packed, active)
            return value * active

        @staticmethod
        def backward(ctx, dy):
            packed, active = ctx.saved_tensors
            value, gate = packed.chunk(2, -1)
            return torch.cat([dy * active, torch.ops.aten.gelu_backward(dy * value, gate)], -1)

    def like(packed):
        value, gate = packed.chunk(2, -1)
        return value * F.gelu(gate)

    return Op(GeGLU.apply, like, "(n,2*f)", ROWS)


@faulty
def clamped_swiglu_one_sided_mask():
    """The linear half is clamped to [-7, 7], but its gradient is masked only above 7."""

    class Clamped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, packed):
            ctx.save_for_backward(packed)
            gate, up = packed[:, ::2].float().clamp(max=7), packed[:, 1::2].float().clamp(-7, 7)
            return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(packed.dtype)

        @staticmethod
        def backward(ctx, dy):
            (packed,) = ctx.saved_tensors
            gate, up = packed[:, ::2].float(), packed[:, 1::2].float()
            low, g = gate.clamp(max=7), dy.float()
            dx = packed.new_empty(packed.shape)
            dx[:, ::2] = g * (up.clamp(-7, 7) + 1) * _silu_slope(1.702 * low) * (gate <= 7)
            dx[:, 1::2] = g * low * torch.sigmoid(1.702 * low) * (up <= 7)
            return dx

    def like(packed):
        gate, up = packed[:, ::2].clamp(max=7), packed[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    return Op(Clamped.apply, like, "(n,2*f)", ROWS)


def _bias_gelu(flaw=None):
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715

    class BiasGelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            ctx.save_for_backward(x, bias)
            z = x.float() + bias.float()
            return (z * torch.sigmoid(scale * z * (1 + cubic * z * z))).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, bias = ctx.saved_tensors
            z = x.float() + bias.float()
            u = scale * z * (1 + cubic * z * z)
            du = scale * (1 + (2 if flaw == "cubic" else 3) * cubic * z * z)
            dz = dy.float() * torch.sigmoid(u) * (1 + z * torch.sigmoid(-u) * du)
            return dz.to(x.dtype), dz.sum(0).to(x.dtype)

    return Op(BiasGelu.apply, lambda x, b: F.gelu(x + b, approximate="tanh"), "(n,f),(f)", ROWS)


@correct
def bias_gelu_as_sigmoid():
    return _bias_gelu()


@faulty
def bias_gelu_cubic_slope():
    """The cubic term is differentiated with a factor of 2 instead of 3."""
    return _bias_gelu("cubic")


def _mlp(flaw=None):
    class GatedMLP(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, wg, wu, wd):
            ctx.save_for_backward(x, wg, wu, wd)
            y = x.new_empty(x.shape)
            for rows in blocks(len(x), 256):
                h = x[rows].float()
                y[rows] = (F.silu(h @ wg.float().T) * (h @ wu.float().T)) @ wd.float().T
            return y

        @staticmethod
        def backward(ctx, dy):
            x, wg, wu, wd = (t.float() for t in ctx.saved_tensors)
            dx = dy.new_empty(x.shape)
            dwg, dwu, dwd = (torch.zeros(w.shape, dtype=torch.float32) for w in (wg, wu, wd))
            shards = blocks(len(x), 256)
            if flaw == "overlap":
                shards[-1] = slice(max(len(x) - 256, 0), len(x))
            for rows in shards:
                gate, up, dh = x[rows] @ wg.T, x[rows] @ wu.T, dy[rows].float() @ wd
                active = F.silu(gate)
                dgate = _silu_slope(gate) * dh * up
                dup = dh * active
                dx[rows] = torch.cat([dgate, dup], 1) @ torch.cat([wg, wu])
                dwg.addmm_(dgate.T, x[rows])
                dwu.addmm_(dup.T, x[rows])
                dwd.addmm_(dy[rows].T.float(), active * up)
            return dx, dwg.to(dy.dtype), dwu.to(dy.dtype), dwd.to(dy.dtype)

    def like(x, wg, wu, wd):
        return F.linear(F.silu(F.linear(x, wg)) * F.linear(x, wu), wd)

    gate, up, down = torch.randn(40, 16) / 4, torch.randn(40, 16) / 4, torch.randn(16, 40) / 6
    pair = layers(GatedMLP.apply, like, gate=gate, up=up, down=down)
    return Op(*pair, "(n,16)", [{"n": 37}, {"n": 512}])


@correct
def tiled_mlp_module():
    return _mlp()


@faulty
def tiled_mlp_module_overlapping_tail():
    """The last shard is moved back to be full, so weight gradients count some rows twice."""
    return _mlp("overlap")


def _softmax(flaw=None):
    scale = 0.25

    class ScaledSoftmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            start = 0.0 if flaw == "zero max" else torch.finfo(torch.float32).min
            top = torch.full((len(x), 1), start, dtype=torch.float32)
            total = torch.zeros_like(top)
            tiles = blocks(x.shape[1], 128)
            for cols in tiles:
                tile = x[:, cols].float() * scale
                new = torch.maximum(top, tile.amax(1, keepdim=True))
                total = total * (top - new).exp() + (tile - new).exp().sum(1, keepdim=True)
                top = new
            y = x.new_empty(x.shape)
            for cols in tiles:
                y[:, cols] = (x[:, cols].float() * scale - top).exp() / total
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, dy):
            (y,) = ctx.saved_tensors
            p, g = y.float(), dy.float()
            dx = p * (g - (p * g).sum(1, keepdim=True))
            if flaw == "copy":
                dx = dx.to(y.dtype)
                dx.float().mul_(scale)
                return dx
            return (dx * scale).to(y.dtype)

    return Op(ScaledSoftmax.apply, lambda x: torch.softmax(x * scale, 1), "(n,f)", ROWS)


@correct
def online_softmax():
    return _softmax()


@faulty
def online_softmax_max_from_zero():
    """The running maximum starts at 0, so a row of very negative logits underflows to 0 / 0."""
    return _softmax("zero max")


@faulty_in_half
def online_softmax_scales_a_copy():
    """The gradient is scaled in place through .float(), which is a copy for half tensors."""
    return _softmax("copy")


def _log_softmax(flaw=None):
    def split_sum(t):
        splits = blocks(t.shape[1], 256)
        return torch.stack([t[:, cols].sum(1, keepdim=True) for cols in splits]).sum(0)

    class LogSoftmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            top = x.amax(1, keepdim=True).float()
            total = split_sum((x - top).exp())
            ctx.save_for_backward(x, top, total)
            return (x - top - total.log()).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, top, total = ctx.saved_tensors
            g = dy.float()
            mass = split_sum(g[:, :2048] if flaw == "cap" else g)
            return (g - (x - top).exp() * (mass / total)).to(x.dtype)

    return Op(LogSoftmax.apply, lambda x: torch.log_softmax(x, 1), "(n,f)", ROWS)


@correct
def split_log_softmax():
    return _log_softmax()


@faulty
def split_log_softmax_capped_grid():
    """The backward launches at most 8 splits, so its sum misses the columns from 2,048 on."""
    return _log_softmax("cap")


def _dynamic_tanh(flaw=None):
    class DyT(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha, w, b):
            ctx.save_for_backward(x, alpha, w)
            return (torch.tanh(x.float() * alpha) * w + b).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, alpha, w = ctx.saved_tensors
            z, g = x.float() * alpha, dy.float()
            decay = torch.exp(-2 * z.abs())
            dz = g * w * (4 * decay / (1 + decay).square())
            tiles = blocks(len(w), 32)
            partial = torch.stack([(dz[:, cols] * x[:, cols]).sum() for cols in tiles])
            if flaw == "floor":
                partial = partial[: max(len(w) // 32, 1)]
            grads = dz * alpha, partial.sum(0, keepdim=True), (g * z.tanh()).sum(0), g.sum(0)
            return tuple(grad.to(x.dtype) for grad in grads)

    def like(x, alpha, w, b):
        return torch.tanh(alpha * x) * w + b

    gamma = 1 + 0.3 * torch.randn(66)
    pair = layers(DyT.apply, like, alpha=torch.tensor([0.6]), gamma=gamma, beta=torch.randn(66))
    return Op(*pair, "(n,66)", [{"n": 8}, {"n": 128}])


@correct
def dynamic_tanh_module():
    return _dynamic_tanh()


@faulty
def dynamic_tanh_module_last_partial():
    """The second stage of alpha's reduction leaves out the last, partial tile of columns."""
    return _dynamic_tanh("floor")
