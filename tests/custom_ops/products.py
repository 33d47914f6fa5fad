"""Matrix products: tiled, split-K, with fused epilogues, LoRA and a gated MLP."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.custom_ops import Op, correct, faulty

BLOCK = 64


def cdiv(a, b):
    return -(-a // b)


def blocks(stop, width=BLOCK, start=0):
    return [slice(i, min(i + width, stop)) for i in range(start, stop, width)]


def read(t, strides, offset):
    """What a kernel loads through t's pointer; addresses past the allocation wrap around."""
    memory = t.as_strided((t.untyped_storage().nbytes() // t.element_size(),), (1,), 0)
    end = offset + 1 + sum((n - 1) * step for n, step in zip(t.shape, strides, strict=True))
    if end > len(memory):
        memory = memory.repeat(cdiv(end, len(memory)))
    return memory.as_strided(t.shape, strides, offset)


def parameter(*shape, seed):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return nn.Parameter(values / math.sqrt(shape[-1]))


# Plain products


def gemm(a, b):
    out = a.new_empty(a.shape[0], b.shape[1])
    for m in blocks(a.shape[0]):
        for n in blocks(b.shape[1]):
            acc = torch.zeros(out[m, n].shape, dtype=torch.float32)
            for k in blocks(a.shape[1], 32):
                acc.addmm_(a[m, k].float(), b[k, n].float())
            out[m, n] = acc
    return out


def split_k_gemm(a, b, divide=cdiv):
    depth = a.shape[1]
    splits = min(8, cdiv(depth, 256))
    share = divide(depth, splits)
    partial = torch.empty(splits, a.shape[0], b.shape[1], dtype=torch.float32)
    for i in range(splits):
        k = slice(i * share, (i + 1) * share)
        partial[i] = a[:, k].float() @ b[k].float()
    return partial.sum(0).to(a.dtype)


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, kernel):
        ctx.save_for_backward(a, b)
        ctx.kernel = kernel
        return kernel(a, b)

    @staticmethod
    def backward(ctx, dc):
        a, b = ctx.saved_tensors
        da = ctx.kernel(dc, b.T) if ctx.needs_input_grad[0] else None
        db = ctx.kernel(a.T, dc) if ctx.needs_input_grad[1] else None
        return da, db, None


def matmul_op(kernel, depth=128):
    usual = [{"m": 64, "k": depth, "n": 64}, {"m": 16, "k": 2 * depth, "n": 96}]
    return Op(lambda a, b: Matmul.apply(a, b, kernel), torch.matmul, "(m,k),(k,n)", usual)


@correct
def tiled_matmul():
    return matmul_op(gemm)


@correct
def split_k_matmul():
    return matmul_op(split_k_gemm, depth=512)


@faulty
def split_k_remainder():
    """Each split takes K // splits terms, so the remainder of an uneven K is never added."""
    return matmul_op(lambda a, b: split_k_gemm(a, b, lambda k, n: k // n), depth=512)


@faulty
def matmul_two_layouts():
    """An operand that is not row-major is taken for a dense column-major one."""

    def operand(t):
        return t if t.is_contiguous() else read(t, (1, t.shape[0]), t.storage_offset())

    return matmul_op(lambda a, b: gemm(operand(a), operand(b)))


# Fused bias and activation


class LinearGelu(torch.autograd.Function):
    """Keeps the pre-activation in the input dtype."""

    @staticmethod
    def forward(ctx, x, w, bias, fault):
        pre, out = x.new_empty(len(x), len(w)), x.new_empty(len(x), len(w))
        for m in blocks(len(x)):
            z = torch.addmm(bias.float(), x[m].float(), w.float().T)
            pre[m] = z
            out[m] = 0.5 * z * torch.erfc(-z * math.sqrt(0.5))
        ctx.save_for_backward(x, w, pre)
        ctx.fault = fault
        return out

    @staticmethod
    def backward(ctx, dy):
        x, w, pre = ctx.saved_tensors
        need_x, need_w, need_bias, _ = ctx.needs_input_grad
        if ctx.fault == "bias with weight":
            need_bias = need_bias and need_w
        z = pre.float()
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        dz = (dy.float() * (0.5 * torch.erfc(-z * math.sqrt(0.5)) + z * density)).to(x.dtype)
        dx = gemm(dz, w) if need_x else None
        dw = gemm(dz.T, x) if need_w else None
        return dx, dw, dz.sum(0) if need_bias else None, None


class LinearSilu(torch.autograd.Function):
    """Recomputes the pre-activation and rounds each result once."""

    @staticmethod
    def forward(ctx, x, w, bias, fault):
        ctx.save_for_backward(x, w, bias)
        ctx.fault = fault
        z = F.linear(x.float(), w.float(), bias.float())
        return (z * torch.sigmoid(z)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, w, bias = (t.float() for t in ctx.saved_tensors)
        dx, dw, dbias = dy.new_empty(x.shape), torch.zeros_like(w), torch.zeros_like(bias)
        for m in blocks(len(x), 128):
            z = F.linear(x[m], w, bias)
            if ctx.fault == "exp ratio":
                e = torch.exp(-z)
                slope = (1 + e + z * e) / (1 + e) ** 2
            else:
                slope = torch.sigmoid(z) * (1 + z * torch.sigmoid(-z))
            dz = dy[m].float() * slope
            dx[m] = dz @ w
            dw += dz.T @ x[m]
            dbias += dz.sum(0)
        return dx, dw.to(dy.dtype), dbias.to(dy.dtype), None


def dense_op(function, activation, fault=None):
    return Op(
        lambda x, w, bias: function.apply(x, w, bias, fault),
        lambda x, w, bias: activation(F.linear(x, w, bias)),
        "(m,k),(n,k),(n)",
        [{"m": 32, "k": 64, "n": 128}, {"m": 130, "k": 48, "n": 40}],
    )


@correct
def linear_gelu():
    return dense_op(LinearGelu, F.gelu)


@correct
def linear_silu():
    return dense_op(LinearSilu, F.silu)


@faulty
def linear_gelu_frozen_weight():
    """The bias gradient is fused with the weight's, so it is lost when the weight is frozen."""
    return dense_op(LinearGelu, F.gelu, "bias with weight")


@faulty
def linear_silu_exp_ratio():
    """The slope is a ratio of exponentials, which is NaN for very negative pre-activations."""
    return dense_op(LinearSilu, F.silu, "exp ratio")


# Modules, in eager style: every intermediate is stored in the input dtype

TOKENS = [{"b": 2, "t": 16}, {"b": 4, "t": 50}]


class Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, down, up, scale, fault):
        rows = x.reshape(-1, x.shape[-1])
        low = rows @ down.T
        ctx.save_for_backward(x, w, down, up, low)
        ctx.scale, ctx.fault = scale, fault
        return torch.addmm(rows @ w.T, low, up.T, alpha=scale).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx, dy):
        x, w, down, up, low = ctx.saved_tensors
        rows, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        dlow = dy @ up
        alpha = 1 if ctx.fault == "unscaled dx" else ctx.scale
        dx = torch.addmm(dy @ w, dlow, down, alpha=alpha).view(x.shape)
        dw = dy.T @ rows if ctx.needs_input_grad[1] else None
        return dx, dw, (dlow * ctx.scale).T @ rows, dy.T @ (low * ctx.scale), None, None


class LoraLinear(nn.Module):
    scale = 0.5

    def __init__(self):
        super().__init__()
        self.weight = parameter(24, 40, seed=0)
        self.down = parameter(8, 40, seed=1)
        self.up = parameter(24, 8, seed=2)

    def forward(self, x):
        return F.linear(x, self.weight) + self.scale * F.linear(F.linear(x, self.down), self.up)


class FusedLoraLinear(LoraLinear):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return Lora.apply(x, self.weight, self.down, self.up, self.scale, self.fault)


@correct
def lora_module():
    return Op(FusedLoraLinear(), LoraLinear(), "(b,t,40)", TOKENS)


@faulty
def lora_module_unscaled_dx():
    """The adapter's share of the input gradient lacks the LoRA scale."""
    return Op(FusedLoraLinear("unscaled dx"), LoraLinear(), "(b,t,40)", TOKENS)


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate_up, down, workspace):
        packed = x.reshape(-1, x.shape[-1]) @ gate_up.T
        if workspace is not None:
            buffer = workspace.setdefault((packed.shape, packed.dtype), packed)
            buffer.data.copy_(packed)
            packed = buffer
        ctx.save_for_backward(x, gate_up, down, packed)
        gate, up = packed.chunk(2, -1)
        return ((F.silu(gate) * up) @ down.T).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx, dy):
        x, gate_up, down, packed = ctx.saved_tensors
        rows, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        gate, up = packed.chunk(2, -1)
        active, dhidden = F.silu(gate), dy @ down
        slope = torch.sigmoid(gate) + active * torch.sigmoid(-gate)
        dpacked = torch.cat([dhidden * (up * slope), dhidden * active], -1)
        return (dpacked @ gate_up).view(x.shape), dpacked.T @ rows, dy.T @ (active * up), None


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = parameter(96, 16, seed=3)
        self.down = parameter(16, 48, seed=4)

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down)


class FusedMlp(Mlp):
    def __init__(self, workspace=None):
        super().__init__()
        self.workspace = workspace

    def forward(self, x):
        return Swiglu.apply(x, self.gate_up, self.down, self.workspace)


@correct
def mlp_module():
    return Op(FusedMlp(), Mlp(), "(b,t,16)", TOKENS)


@faulty
def mlp_module_shared_workspace():
    """The saved projections live in a cached buffer that the next forward overwrites."""
    return Op(FusedMlp(workspace={}), Mlp(), "(b,t,16)", TOKENS)
