"""Embeddings, scatter and gather, causal depthwise convolution, pooling and scans."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.custom_ops import Op, correct, faulty, faulty_in_half
from tests.custom_ops.products import blocks, parameter, read

USUAL = [{"b": 2, "t": 32, "d": 16}, {"b": 3, "t": 128, "d": 64}]

# Embeddings, scatter and gather


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, ids, padding, fault):
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding, ctx.fault = table.shape, padding, fault
        flat, out = ids.reshape(-1), table.new_empty(*ids.shape, table.shape[1])
        for rows in blocks(len(flat), 128):
            out.view(len(flat), -1)[rows] = table[flat[rows]]
        return out

    @staticmethod
    def backward(ctx, dy):
        ids, dy = ctx.saved_tensors[0].reshape(-1), dy.reshape(-1, dy.shape[-1])
        dtable = dy.new_zeros(ctx.shape, dtype=dy.dtype if ctx.fault == "half" else torch.float32)
        for rows in blocks(len(ids), 128):
            dtable.index_put_((ids[rows],), dy[rows].to(dtable.dtype), accumulate=True)
        padded = ctx.padding if ctx.fault == "truthy padding" else ctx.padding is not None
        if padded:
            dtable[ctx.padding] = 0
        return dtable.to(dy.dtype), None, None, None


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = parameter(50, 24, seed=5)

    def forward(self, ids):
        return F.embedding(ids, self.weight, padding_idx=0)


class FusedEmbedding(Embedding):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault

    def forward(self, ids):
        return Lookup.apply(self.weight, ids, 0, self.fault)


def embedding_op(fault=None):
    usual = [{"b": 2, "t": 8}, {"b": 4, "t": 32}]
    return Op(FusedEmbedding(fault), Embedding(), "index[50](b,t)", usual)


@correct
def embedding_module():
    return embedding_op()


@faulty
def embedding_module_padding_zero():
    """`if padding_idx` is false for index 0, so the padding row gets a gradient."""
    return embedding_op("truthy padding")


@faulty_in_half
def gather_rows_half_atomics():
    """Gradients of repeated rows are added one by one into a buffer of the input dtype."""
    return Op(
        lambda table, ids: Lookup.apply(table, ids, None, "half"),
        lambda table, ids: table[ids],
        "(v,d),index[v](n)",
        [{"v": 100, "d": 32, "n": 64}, {"v": 1000, "d": 64, "n": 256}],
    )


class ScatterMean(torch.autograd.Function):
    """Adds to each row of base the mean of the source rows sent to it."""

    @staticmethod
    def forward(ctx, base, source, ids, fault):
        if fault == "unit stride":
            ids = read(ids, (1,), ids.storage_offset()).clamp(0, len(base) - 1)
        counts = torch.bincount(ids, minlength=len(base)).clamp(min=1)[:, None]
        sums = torch.zeros(base.shape, dtype=torch.float32)
        for rows in blocks(len(ids)):
            sums += torch.zeros_like(sums).index_add_(0, ids[rows], source[rows].float())
        ctx.save_for_backward(ids, counts)
        return base + (sums / counts).to(base.dtype)

    @staticmethod
    def backward(ctx, dy):
        ids, counts = ctx.saved_tensors
        return dy, (dy.float() / counts).to(dy.dtype)[ids], None, None


def scatter_op(fault=None):
    def like(base, source, ids):
        counts = torch.bincount(ids, minlength=len(base)).clamp(min=1)
        return base + torch.zeros_like(base).index_add(0, ids, source) / counts[:, None]

    return Op(
        lambda base, source, ids: ScatterMean.apply(base, source, ids, fault),
        like,
        "(g,d),(n,d),index[g](n)",
        [{"g": 8, "d": 16, "n": 64}, {"g": 32, "d": 32, "n": 200}],
    )


@correct
def scatter_mean():
    return scatter_op()


@faulty
def scatter_mean_index_stride():
    """The indices are loaded as if their stride were 1."""
    return scatter_op("unit stride")


# Causal depthwise convolution, followed by SiLU

WIDTH = 4


def plain_conv(x, w, bias):
    return F.silu(F.conv1d(F.pad(x, (WIDTH - 1, 0)), w[:, None], bias, groups=len(w)))


def conv_chunk(padded, w, bias, t):
    taps = padded[..., t.start : t.stop + WIDTH - 1].float().unfold(-1, WIDTH, 1)
    return taps, (taps * w.float()[:, None]).sum(-1) + bias.float()[:, None]


class CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, bias, fault):
        padded, out = F.pad(x, (WIDTH - 1, 0)), x.new_empty(x.shape)
        for t in blocks(x.shape[-1], 256):
            out[..., t] = F.silu(conv_chunk(padded, w, bias, t)[1])
        ctx.save_for_backward(x, w, bias)
        ctx.fault = fault
        return out

    @staticmethod
    def backward(ctx, dy):
        x, w, bias = ctx.saved_tensors
        padded = F.pad(x, (WIDTH - 1, 0))
        dpadded, dw, dbias = (torch.zeros(t.shape, dtype=torch.float32) for t in (padded, w, bias))
        shift = torch.zeros_like(bias) if ctx.fault == "no bias" else bias
        for t in blocks(x.shape[-1], 256):
            taps, z = conv_chunk(padded, w, shift, t)
            dz = dy[..., t].float() * torch.sigmoid(z) * (1 + z * torch.sigmoid(-z))
            dw += (taps * dz[..., None]).sum((0, 2))
            dbias += dz.sum((0, 2))
            if ctx.fault == "halo":
                dpadded[..., t.start : t.stop + WIDTH - 1] = 0
            for i in range(WIDTH):
                dpadded[..., t.start + i : t.stop + i] += dz * w[:, i, None].float()
        return dpadded[..., WIDTH - 1 :].to(x.dtype), dw.to(x.dtype), dbias.to(x.dtype), None


class ShortConv(nn.Module):
    """Takes channels last, so that the kernel sees a transposed view."""

    def __init__(self, conv):
        super().__init__()
        self.weight, self.bias = parameter(12, WIDTH, seed=6), parameter(12, seed=7)
        self.conv = conv

    def forward(self, x):
        return self.conv(x.mT, self.weight, self.bias).mT


def conv_module_op(fault=None):
    fused = ShortConv(lambda x, w, bias: CausalConv.apply(x, w, bias, fault))
    return Op(fused, ShortConv(plain_conv), "(b,t,12)", [{"b": 2, "t": 16}, {"b": 3, "t": 151}])


@correct
def causal_conv_module():
    return conv_module_op()


@faulty
def causal_conv_module_recomputed():
    """The backward recomputes the pre-activation without the bias."""
    return conv_module_op("no bias")


@faulty
def causal_conv_halo():
    """Each chunk of the backward overwrites the input gradients it shares with the one before."""
    return Op(
        lambda x, w, bias: CausalConv.apply(x, w, bias, "halo"),
        plain_conv,
        "(b,d,t),(d,4),(d)",
        USUAL,
    )


# Pooling


class MaskedMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask):
        counts = mask.sum(1, keepdim=True).clamp(min=1)
        partial = [
            torch.where(mask[:, t, None], x[:, t], 0).sum(1, dtype=torch.float32)
            for t in blocks(x.shape[1])
        ]
        ctx.save_for_backward(mask, counts)
        return (torch.stack(partial).sum(0) / counts).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        mask, counts = ctx.saved_tensors
        return (dy.float() / counts).to(dy.dtype)[:, None] * mask[..., None], None


@correct
def masked_mean_pool():
    def like(x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    return Op(MaskedMean.apply, like, "(b,t,d),mask(b,t)", USUAL)


class MaxPool(torch.autograd.Function):
    """Windows of 3 with stride 2 and padding 1; the first of equal maxima wins."""

    @staticmethod
    def forward(ctx, x, fault):
        windows = F.pad(x, (1, 1), value=-torch.inf).unfold(-1, 3, 2)
        out, winner = windows.max(-1)
        won = windows == out[..., None] if fault == "ties" else winner[..., None] == torch.arange(3)
        ctx.save_for_backward(won)
        ctx.length = x.shape[-1]
        return out

    @staticmethod
    def backward(ctx, dy):
        (won,) = ctx.saved_tensors
        dpadded = dy.new_zeros(*dy.shape[:-1], ctx.length + 2)
        for i in range(3):
            dpadded[..., i : i + 2 * dy.shape[-1] : 2] += dy * won[..., i]
        return dpadded[..., 1:-1], None


def max_pool_op(fault=None):
    return Op(
        lambda x: MaxPool.apply(x, fault), lambda x: F.max_pool1d(x, 3, 2, 1), "(b,d,t)", USUAL
    )


@correct
def max_pool():
    return max_pool_op()


@faulty
def max_pool_ties():
    """Every element equal to its window's maximum gets the whole gradient."""
    return max_pool_op("ties")


# Scans


def chunked_cumsum(x):
    out, carry = x.new_empty(x.shape), 0.0
    for t in blocks(x.shape[1], 128):
        sums = x[:, t].float().cumsum(1) + carry
        out[:, t], carry = sums, sums[:, -1:]
    return out


def stepwise_cumsum(x):
    sums = [x[:, 0]]
    for step in x.unbind(1)[1:]:
        sums.append(sums[-1] + step)
    return torch.stack(sums, 1)


class Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reverse_kernel):
        ctx.kernel = reverse_kernel
        return chunked_cumsum(x)

    @staticmethod
    def backward(ctx, dy):
        return ctx.kernel(dy.flip(1)).flip(1), None


@correct
def cumsum():
    return Op(lambda x: Cumsum.apply(x, chunked_cumsum), lambda x: x.cumsum(1), "(b,t,d)", USUAL)


@faulty_in_half
def cumsum_half_running_total():
    """The backward keeps its running total in the input dtype."""
    return Op(lambda x: Cumsum.apply(x, stepwise_cumsum), lambda x: x.cumsum(1), "(b,t,d)", USUAL)


def doubling_scan(gate, x):
    """h[t] = gate[t] * h[t-1] + x[t] in float32, by doubling inside each chunk."""
    states, carry = torch.empty(x.shape, dtype=torch.float32), 0.0
    for t in blocks(x.shape[1], 128):
        a, h = (part[:, t].to(torch.float32, copy=True) for part in (gate, x))
        step = 1
        while step < h.shape[1]:
            h[:, step:] += a[:, step:] * h[:, :-step]
            a[:, step:] = a[:, step:] * a[:, :-step]
            step *= 2
        states[:, t] = h + a * carry
        carry = states[:, t.stop - 1 : t.stop]
    return states


class GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, x):
        out = doubling_scan(gate, x).to(x.dtype)
        ctx.save_for_backward(gate, out)
        return out

    @staticmethod
    def backward(ctx, dy):
        gate, out = ctx.saved_tensors
        dh = doubling_scan(F.pad(gate[:, 1:], (0, 0, 0, 1)).flip(1), dy.flip(1)).flip(1)
        previous = F.pad(out[:, :-1], (0, 0, 1, 0))
        return (dh * previous.float()).to(dy.dtype), dh.to(dy.dtype)


@correct
def gated_scan():
    def like(gate, x):
        states = [torch.zeros_like(x[:, 0])]
        for a, step in zip(gate.unbind(1), x.unbind(1), strict=True):
            states.append(a * states[-1] + step)
        return torch.stack(states[1:], 1)

    return Op(GatedScan.apply, like, "probability(b,t,d),(b,t,d)", USUAL)
