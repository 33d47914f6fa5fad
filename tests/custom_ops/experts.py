"""Matrix products, embeddings and expert routing. `flaw` switches on one fault."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half
from tests.custom_ops.tiled_attention import blocks, wanted

TILE = 64


class Layer(nn.Module):
    """Calls `function` with the input and then the parameters."""

    def __init__(self, function, parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value.clone()))

    def forward(self, x):
        return self.function(x, *self.parameters())


def _load(t, strides, rows, cols):
    start = t.storage_offset() + rows.start * strides[0] + cols.start * strides[1]
    return t.as_strided((rows.stop - rows.start, cols.stop - cols.start), strides, start).float()


def _gemm(a, b, flaw):
    (m, k), n = a.shape, b.shape[1]
    b_strides = b.stride()
    if flaw == "leading" and b_strides[1] == 1 and b_strides[0] > n:
        b_strides = (n, 1)
    out = a.new_empty(m, n)
    for rows in blocks(m, TILE):
        for cols in blocks(n, TILE):
            acc = 0
            for inner in blocks(k, TILE):
                acc = acc + _load(a, a.stride(), rows, inner) @ _load(b, b_strides, inner, cols)
            out[rows, cols] = acc
    return out


class TiledMatmul(Function):
    @staticmethod
    def forward(ctx, a, b, flaw):
        ctx.save_for_backward(a, b)
        ctx.flaw = flaw
        return _gemm(a, b, flaw)

    @staticmethod
    def backward(ctx, dout):
        a, b = ctx.saved_tensors
        da = _gemm(dout, b.T, ctx.flaw) if ctx.needs_input_grad[0] else None
        db = _gemm(a.T, dout, ctx.flaw) if ctx.needs_input_grad[1] else None
        return da, db, None


def _tiled(flaw=None):
    usual = [{"m": 64, "k": 64, "n": 64}, {"m": 100, "k": 130, "n": 70}]
    return Op(lambda a, b: TiledMatmul.apply(a, b, flaw), torch.matmul, "(m,k),(k,n)", usual)


def _split_k(a, b, flaw):
    k = a.shape[1]
    splits = min(8, max(1, k // 128))
    width = k // splits if flaw == "remainder" else -(-k // splits)
    partial = torch.empty(splits, a.shape[0], b.shape[1], dtype=torch.float32)
    for i in range(splits):
        inner = slice(i * width, (i + 1) * width)
        partial[i] = a[:, inner].float() @ b[inner].float()
    return partial.sum(0)


class DenseGelu(Function):
    """Split-K product with bias and GELU in the epilogue; keeps the rounded pre-activation."""

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        z = _split_k(x, weight.T, flaw) + bias
        ctx.save_for_backward(x, weight, z.to(x.dtype))
        ctx.flaw = flaw
        return (0.5 * z * torch.erfc(-z * math.sqrt(0.5))).to(x.dtype)

    @staticmethod
    def backward(ctx, dout):
        x, weight, z = ctx.saved_tensors
        z = z.float()
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        dz = (dout * (0.5 * torch.erfc(-z * math.sqrt(0.5)) + z * density)).to(x.dtype)
        dx, dweight = _split_k(dz, weight, ctx.flaw), _split_k(dz.T, x, ctx.flaw)
        return wanted(ctx, x.dtype, dx, dweight, dz.sum(0))


def _dense(flaw=None):
    parameters = {"weight": torch.randn(24, 40) / 6, "bias": torch.randn(24) / 2}
    return Op(
        Layer(lambda x, weight, bias: DenseGelu.apply(x, weight, bias, flaw), parameters),
        Layer(lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), parameters),
        "(n,40)",
        [{"n": 7}, {"n": 128}, {"n": 512}],
    )


class GroupedMatmul(Function):
    """Tokens are sorted by expert, and each run of them meets its own matrix."""

    @staticmethod
    def runs(experts):
        ordered, order = experts.sort(stable=True)
        present, counts = ordered.unique_consecutive(return_counts=True)
        return zip(present.tolist(), order.split(counts.tolist()))

    @staticmethod
    def forward(ctx, x, weights, experts, flaw):
        out = x.new_empty(x.shape[0], weights.shape[2])
        for expert, tokens in GroupedMatmul.runs(experts):
            out[tokens] = x[tokens] @ weights[expert]
        ctx.save_for_backward(x, weights, experts)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, dout):
        x, weights, experts = ctx.saved_tensors
        dx = torch.empty_like(x)
        dweights = torch.empty_like(weights) if ctx.flaw == "idle" else torch.zeros_like(weights)
        for expert, tokens in GroupedMatmul.runs(experts):
            dx[tokens] = dout[tokens] @ weights[expert].T
            dweights[expert] = x[tokens].T @ dout[tokens]
        return wanted(ctx, x.dtype, dx, dweights)


def _grouped(flaw=None):
    return Op(
        lambda x, weights, experts: GroupedMatmul.apply(x, weights, experts, flaw),
        lambda x, weights, experts: (x[:, None] @ weights[experts])[:, 0],
        "(n,k),(e,k,f),index[e](n)",
        [{"n": 64, "k": 16, "e": 4, "f": 32}, {"n": 200, "k": 32, "e": 8, "f": 16}],
    )


class LoraLinear(Function):
    """Eager, every intermediate in the inputs' dtype."""

    SCALE = 0.75

    @staticmethod
    def forward(ctx, x, weight, down, up, flaw):
        rows = x.flatten(0, 1)
        low = rows @ down.T
        ctx.save_for_backward(x, weight, down, up, low)
        ctx.flaw = flaw
        out = torch.addmm(rows @ weight.T, low, up.T, alpha=LoraLinear.SCALE)
        return out.unflatten(0, x.shape[:2])

    @staticmethod
    def backward(ctx, dout):
        x, weight, down, up, low = ctx.saved_tensors
        need_x, need_weight, need_down, need_up, _ = ctx.needs_input_grad
        if ctx.flaw == "needs":
            need_down = need_down and need_x
        dout, rows = dout.flatten(0, 1), x.flatten(0, 1)
        dlow = dout @ up * LoraLinear.SCALE if need_x or need_down else None
        return (
            (dout @ weight + dlow @ down).reshape(x.shape) if need_x else None,
            dout.T @ rows if need_weight else None,
            dlow.T @ rows if need_down else None,
            (dout * LoraLinear.SCALE).T @ low if need_up else None,
            None,
        )


def _lora(flaw=None):
    def like(x, weight, down, up):
        return x @ weight.T + LoraLinear.SCALE * (x @ down.T @ up.T)

    sizes = {"weight": (20, 32), "down": (4, 32), "up": (20, 4)}
    parameters = {name: torch.randn(size) / size[1] ** 0.5 for name, size in sizes.items()}
    return Op(
        Layer(lambda *tensors: LoraLinear.apply(*tensors, flaw), parameters),
        Layer(like, parameters),
        "(b,t,32)",
        [{"b": 2, "t": 16}, {"b": 3, "t": 50}],
    )


_WORKSPACES = {}


class DualGemm(Function):
    """Gate and up projections in one product, with SwiGLU as the epilogue."""

    @staticmethod
    def forward(ctx, x, weight, flaw):
        ctx.both = x.new_empty(x.shape[0], weight.shape[1])
        if flaw == "workspace":
            ctx.both = _WORKSPACES.setdefault((ctx.both.shape, x.dtype), ctx.both)
        for rows in blocks(x.shape[0], 2 * TILE):
            ctx.both[rows] = x[rows] @ weight
        ctx.save_for_backward(x, weight)
        gate, up = ctx.both.chunk(2, 1)
        return F.silu(gate) * up

    @staticmethod
    def backward(ctx, dout):
        x, weight = ctx.saved_tensors
        gate, up = ctx.both.float().chunk(2, 1)
        opened = dout * gate.sigmoid()
        dgate = opened * up * (1 + gate * torch.sigmoid(-gate))
        dboth = torch.cat([dgate, opened * gate], 1).to(x.dtype)
        return wanted(ctx, x.dtype, dboth @ weight.T, x.T @ dboth)


def _dual(flaw=None):
    def like(x, weight):
        gate, up = (x @ weight).chunk(2, 1)
        return F.silu(gate) * up

    usual = [{"n": 16, "k": 32, "f": 32}, {"n": 150, "k": 24, "f": 40}]
    return Op(lambda x, weight: DualGemm.apply(x, weight, flaw), like, "(n,k),(k,2*f)", usual)


class ScaledEmbedding(Function):
    """Rows times the root of their width. Row 0 is padding and is not trained."""

    @staticmethod
    def forward(ctx, ids, table, flaw):
        flat = ids.reshape(-1)
        out = table.new_empty(*ids.shape, table.shape[1])
        for t in blocks(len(flat), 128):
            out.view(len(flat), -1)[t] = table[flat[t]].float() * table.shape[1] ** 0.5
        ctx.save_for_backward(ids)
        ctx.shape, ctx.sums = table.shape, table.dtype if flaw == "atomics" else torch.float32
        return out

    @staticmethod
    def backward(ctx, dout):
        flat = ctx.saved_tensors[0].reshape(-1)
        rows = (dout.flatten(0, 1).float() * ctx.shape[1] ** 0.5).to(ctx.sums)
        dtable = torch.zeros(ctx.shape, dtype=ctx.sums)
        for t in blocks(len(flat), 128):
            dtable.index_put_((flat[t],), rows[t], accumulate=True)
        dtable[0] = 0
        return None, dtable.to(dout.dtype), None


def _embedding(flaw=None):
    parameters = {"table": torch.randn(11, 24)}
    return Op(
        Layer(lambda ids, table: ScaledEmbedding.apply(ids, table, flaw), parameters),
        Layer(lambda ids, table: F.embedding(ids, table, padding_idx=0) * 24**0.5, parameters),
        "index[11](b,t)",
        [{"b": 2, "t": 8}, {"b": 4, "t": 32}],
    )


class RouterGates(Function):
    """Softmax weights of the chosen experts, and each expert's mean weight for a balance loss."""

    @staticmethod
    def forward(ctx, logits, chosen, flaw):
        top = torch.full((len(logits), 1), -math.inf, dtype=torch.float32)
        total = torch.zeros_like(top)
        for cols in blocks(logits.shape[1], 32):
            tile = logits[:, cols].float()
            old_top, top = top, torch.maximum(top, tile.amax(1, keepdim=True))
            shift = top.nan_to_num(neginf=0.0)
            total = total * (old_top - shift).exp() + (tile - shift).exp().sum(1, keepdim=True)
        p = (logits - top).exp() / total
        ctx.save_for_backward(logits, chosen, top, total)
        ctx.flaw = flaw
        return p.gather(1, chosen).to(logits.dtype), p.mean(0).to(logits.dtype)

    @staticmethod
    def backward(ctx, dgates, dload):
        logits, chosen, top, total = ctx.saved_tensors
        p = (logits - top).exp() / total
        picked = torch.zeros_like(p).scatter_add_(1, chosen, dgates.float())
        dp = picked + dload.float() / len(p)
        centre = (p * (picked if ctx.flaw == "centre" else dp)).sum(1, keepdim=True)
        return wanted(ctx, logits.dtype, p * (dp - centre))


def _router(flaw=None):
    def like(logits, chosen):
        p = logits.softmax(1)
        return p.gather(1, chosen), p.mean(0)

    return Op(
        lambda logits, chosen: RouterGates.apply(logits, chosen, flaw),
        like,
        "(n,e),index[e](n,2)",
        [{"n": 128, "e": 8}, {"n": 256, "e": 64}],
    )


class Unpermute(Function):
    """Each token gathers its rows of the experts' output and mixes them by its gates."""

    @staticmethod
    def forward(ctx, rows, gates, slots, flaw):
        out = rows.new_empty(len(slots), rows.shape[1])
        for t in blocks(len(slots), TILE):
            out[t] = (rows[slots[t]] * gates[t, :, None]).sum(1)
        ctx.save_for_backward(rows, gates, slots)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, dout):
        rows, gates, slots = ctx.saved_tensors
        drows = torch.zeros(rows.shape, dtype=torch.float32)
        dgates = torch.empty_like(gates)
        for t in blocks(len(slots), TILE):
            dgates[t] = (rows[slots[t]] * dout[t, None]).sum(2)
            spread = (gates[t, :, None] * dout[t, None]).float()
            drows.index_add_(0, slots[t].flatten(), spread.flatten(0, 1))
        if ctx.flaw == "dropped":
            dgates.masked_fill_(gates == 0, 0)
        return wanted(ctx, rows.dtype, drows, dgates)


def _unpermute(flaw=None):
    return Op(
        lambda rows, gates, slots: Unpermute.apply(rows, gates, slots, flaw),
        lambda rows, gates, slots: (gates[..., None] * rows[slots]).sum(1),
        "(r,f),(n,k),index[r](n,k)",
        [{"r": 64, "f": 32, "n": 32, "k": 2}, {"r": 400, "f": 16, "n": 100, "k": 4}],
    )


@correct
def tiled_matmul():
    return _tiled()


@correct
def split_k_dense_gelu():
    return _dense()


@correct
def grouped_matmul():
    return _grouped()


@correct
def lora_linear():
    return _lora()


@correct
def dual_gemm():
    return _dual()


@correct
def scaled_embedding():
    return _embedding()


@correct
def router_gates():
    return _router()


@correct
def unpermute():
    return _unpermute()


@faulty
def tiled_matmul_leading_dimension():
    """A right operand with unit column stride is taken to have no gaps between its rows."""
    return _tiled("leading")


@faulty
def split_k_remainder():
    """The width of a split is rounded down, so the weight gradient loses the last tokens."""
    return _dense("remainder")


@faulty
def grouped_matmul_idle_expert():
    """The weight gradient of an expert without tokens is never written."""
    return _grouped("idle")


@faulty
def lora_frozen_input():
    """The down projection gets no gradient when the input needs none."""
    return _lora("needs")


@faulty
def dual_gemm_shared_workspace():
    """The pre-activations are kept in a cached buffer that the next call overwrites."""
    return _dual("workspace")


@faulty_in_half
def scaled_embedding_half_atomics():
    """The table's gradient is accumulated token by token in the table's dtype."""
    return _embedding("atomics")


@faulty
def router_load_not_centred():
    """The softmax backward leaves the balance term out of the row's weighted mean."""
    return _router("centre")


@faulty
def unpermute_zero_gate():
    """A gate of exactly zero is taken for a dropped token and gets no gradient."""
    return _unpermute("dropped")
