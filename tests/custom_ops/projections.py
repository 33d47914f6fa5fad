"""Fused QKV and MLP blocks, batched and split-K products, adapters, embeddings and routing."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half


def _tiles(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.float32)


def _dot(a, b, tile=128):
    """The product in float32, summed a tile of the inner axis at a time."""
    acc = _zeros(*a.shape[:-1], b.shape[-1])
    for k in _tiles(a.shape[-1], tile):
        acc += a[..., k].float() @ b[..., k, :].float()
    return acc


def _bind(function, *settings):
    return lambda *tensors: function.apply(*tensors, *settings)


class _PackedQKV(Function):
    @staticmethod
    def forward(ctx, x, wq, wk, wv, flaw):
        width = wq.shape[0]
        packed = _dot(x.flatten(0, 1), torch.cat([wq, wk, wv]).T)
        packed[:, :width] *= width**-0.5
        out = x.new_empty(3, *x.shape[:2], width)
        out.copy_(packed.view(*x.shape[:2], 3, width).permute(2, 0, 1, 3))
        ctx.save_for_backward(x, wq, wk, wv)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        x, *weights = ctx.saved_tensors
        width = weights[0].shape[0]
        parts = [grad[0].float() * width**-0.5, grad[1].float(), grad[2].float()]
        packed = torch.cat(parts, -1).flatten(0, 1)
        dx = None
        if ctx.needs_input_grad[0]:
            dx = _dot(packed, torch.cat(weights)).view(x.shape).to(x.dtype)
        dws, offset = [], 0
        for needed in ctx.needs_input_grad[1:4]:
            columns = packed[:, offset : offset + width]
            dws.append(_dot(columns.T, x.flatten(0, 1)).to(x.dtype) if needed else None)
            if needed or ctx.flaw != "offset":
                offset += width
        return dx, *dws, None


def _qkv(flaw=None):
    def like(x, wq, wk, wv):
        return torch.stack([x @ wq.T * wq.shape[0] ** -0.5, x @ wk.T, x @ wv.T])

    usual = [{"b": 2, "l": 16, "d": 32, "e": 32}, {"b": 1, "l": 50, "d": 64, "e": 16}]
    return Op(_bind(_PackedQKV, flaw), like, "(b,l,d),(e,d),(e,d),(e,d)", usual)


@correct
def packed_qkv():
    return _qkv()


@faulty
def packed_qkv_offset_stalls():
    """The column offset does not move past a frozen weight, so later ones get the wrong slice."""
    return _qkv("offset")


class _ChunkedSwiGLU(Function):
    """Keeps only its inputs; the hidden layer is made again, a chunk of tokens at a time."""

    @staticmethod
    def forward(ctx, x, w_in, w_out, flaw):
        out = x.new_empty(x.shape)
        for rows in _tiles(len(x), 256):
            gate, up = _dot(x[rows], w_in.T).to(x.dtype).float().chunk(2, -1)
            out[rows] = _dot((F.silu(gate) * up).to(x.dtype), w_out.T)
        ctx.save_for_backward(x, w_in, w_out)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        x, w_in, w_out = ctx.saved_tensors
        dx, d_in, d_out = x.new_empty(x.shape), _zeros(*w_in.shape), _zeros(*w_out.shape)
        chunks = _tiles(len(x), 256)
        for rows in chunks:
            gate, up = _dot(x[rows], w_in.T).to(x.dtype).float().chunk(2, -1)
            sig = gate.sigmoid()
            act = gate * sig
            dh = _dot(grad[rows], w_out)
            dpre = torch.cat([dh * up * (sig + act * (-gate).sigmoid()), dh * act], -1)
            dx[rows] = _dot(dpre, w_in)
            d_in += _dot(dpre.T, x[rows])
            d_out += _dot(grad[rows].T, (act * up).to(x.dtype))
        if ctx.flaw == "averaged":
            d_out /= len(chunks)
        return dx, d_in.to(x.dtype), d_out.to(x.dtype), None


def _swiglu(flaw=None):
    def like(x, w_in, w_out):
        gate, up = F.linear(x, w_in).chunk(2, -1)
        return F.linear(F.silu(gate) * up, w_out)

    usual = [{"n": 32, "d": 16, "h": 48}, {"n": 128, "d": 32, "h": 64}]
    return Op(_bind(_ChunkedSwiGLU, flaw), like, "(n,d),(2*h,d),(d,h)", usual)


@correct
def chunked_swiglu_mlp():
    return _swiglu()


@faulty
def chunked_swiglu_mlp_averages_chunks():
    """The down projection's gradient is averaged over the chunks of 256 tokens, not summed."""
    return _swiglu("averaged")


def _split_k(a, b, flaw):
    inner = a.shape[1]
    splits = min(8, max(1, inner // 128))
    share = inner // splits if flaw == "remainder" else -(-inner // splits)
    partials = torch.empty(splits, a.shape[0], b.shape[1], dtype=torch.float32)
    for split in range(splits):
        k = slice(split * share, (split + 1) * share)
        partials[split] = _dot(a[:, k], b[k], 64)
    return partials.sum(0)


class _SplitKLinear(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        return (_split_k(x, weight.T, None) + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        dx = dw = db = None
        if ctx.needs_input_grad[0]:
            dx = _split_k(grad, weight, None).to(x.dtype)
        if ctx.needs_input_grad[1]:
            dw = _split_k(grad.T, x, ctx.flaw).to(x.dtype)
        if ctx.needs_input_grad[2]:
            db = _split_k(grad.new_ones(1, len(grad)), grad, None)[0].to(x.dtype)
        return dx, dw, db, None


def _split_k_linear(flaw=None):
    usual = [{"m": 16, "k": 512, "n": 16}, {"m": 256, "k": 300, "n": 8}]
    return Op(_bind(_SplitKLinear, flaw), F.linear, "(m,k),(n,k),(n)", usual)


@correct
def split_k_linear():
    return _split_k_linear()


@faulty
def split_k_linear_drops_remainder():
    """The weight gradient loses the last tokens when the splits do not divide their number."""
    return _split_k_linear("remainder")


def _operand(t, flaw):
    """A batch of row-major or column-major matrices is used in place; others are copied."""
    batch, rows, columns = t.shape
    if t.is_contiguous() or t.mT.is_contiguous():
        return t
    if flaw == "leading" and t.stride(2) == 1 and min(t.stride()[:2]) >= columns:
        return t.as_strided((batch, rows, columns), (t.stride(0), columns, 1))
    return t.contiguous()


class _BatchedProduct(Function):
    @staticmethod
    def forward(ctx, a, b, bias, flaw):
        a, b = _operand(a, flaw), _operand(b, flaw)
        out = a.new_empty(*a.shape[:2], b.shape[2])
        for rows in _tiles(a.shape[1], 64):
            out[:, rows] = torch.add(bias.float(), _dot(a[:, rows], b, 32), alpha=0.5)
        ctx.save_for_backward(a, b)
        return out

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        da = (0.5 * _dot(grad, b.mT)).to(a.dtype) if ctx.needs_input_grad[0] else None
        db = (0.5 * _dot(a.mT, grad)).to(a.dtype) if ctx.needs_input_grad[1] else None
        return da, db, grad.float().sum(1, keepdim=True).to(a.dtype), None


def _batched(flaw=None):
    usual = [{"b": 4, "m": 16, "k": 32, "n": 16}, {"b": 3, "m": 70, "k": 40, "n": 9}]
    return Op(
        _bind(_BatchedProduct, flaw),
        lambda a, b, bias: bias + 0.5 * (a @ b),
        "(b,m,k),(b,k,n),(b,1,n)",
        usual,
    )


@correct
def batched_product():
    return _batched()


@faulty
def batched_product_ignores_leading_dimension():
    """An operand with unit inner stride is read as if its rows lay end to end."""
    return _batched("leading")


class _LowRankLinear(Function):
    @staticmethod
    def forward(ctx, x, weight, down, up, scale, workspace):
        low = _dot(x, down.T).to(x.dtype)
        ctx.save_for_backward(x, weight, down, up, low)
        ctx.scale, ctx.workspace = scale, workspace
        if workspace is not None:
            workspace[low.shape, low.dtype] = low
        return (_dot(x, weight.T) + scale * _dot(low, up.T)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, down, up, low = ctx.saved_tensors
        if ctx.workspace is not None:
            low = ctx.workspace[low.shape, low.dtype]
        dlow = ctx.scale * _dot(grad, up)
        makers = (
            lambda: _dot(grad, weight) + _dot(dlow, down),
            lambda: _dot(grad.T, x),
            lambda: _dot(dlow.T, x),
            lambda: ctx.scale * _dot(grad.T, low),
        )
        needs = ctx.needs_input_grad
        return *(make().to(x.dtype) if n else None for make, n in zip(makers, needs)), None, None


class _PlainAdapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 48) * 48**-0.5)
        self.down = nn.Parameter(torch.randn(8, 48) * 48**-0.5)
        self.up = nn.Parameter(torch.randn(40, 8) * 0.2)

    def forward(self, x):
        return F.linear(x, self.weight) + 2.0 * F.linear(F.linear(x, self.down), self.up)


class _FusedAdapter(_PlainAdapter):
    def __init__(self, workspace=None):
        super().__init__()
        self.workspace = workspace

    def forward(self, x):
        rows = x.flatten(0, -2)
        out = _LowRankLinear.apply(rows, self.weight, self.down, self.up, 2.0, self.workspace)
        return out.unflatten(0, x.shape[:-1])


def _adapter(workspace=None):
    fused, plain = _FusedAdapter(workspace), _PlainAdapter()
    plain.load_state_dict(fused.state_dict())
    return Op(fused, plain, "(b,l,48)", [{"b": 2, "l": 16}, {"b": 3, "l": 37}])


@correct
def low_rank_adapter():
    return _adapter()


@faulty
def low_rank_adapter_shares_workspace():
    """The low-rank activations lie in a workspace that the next call of that shape overwrites."""
    return _adapter({})


class _RescaledLinear(Function):
    """A linear layer with learned scales on both sides, folded into the weight."""

    @staticmethod
    def forward(ctx, x, weight, before, after, flaw):
        folded = after.float()[:, None] * weight.float() * before.float()
        out = _dot(x, folded.T).to(x.dtype)
        ctx.save_for_backward(x, weight, before, after, out if flaw == "divides" else None)
        return out

    @staticmethod
    def backward(ctx, grad):
        *inputs, out = ctx.saved_tensors
        x, weight, before, after = (t.float() for t in inputs)
        dfolded = _dot(grad.T, x)
        dx = _dot(grad.float() * after, weight) * before
        dweight = dfolded * after[:, None] * before
        dbefore = (dfolded * weight * after[:, None]).sum(0)
        if out is None:
            dafter = (dfolded * weight * before).sum(1)
        else:
            dafter = (grad.float() * out.float()).sum(0) / (after + 1e-12)
        return *(t.to(grad.dtype) for t in (dx, dweight, dbefore, dafter)), None


def _rescaled(flaw=None):
    return Op(
        _bind(_RescaledLinear, flaw),
        lambda x, weight, before, after: F.linear(x * before, weight) * after,
        "(n,d),(e,d),(d),(e)",
        [{"n": 24, "d": 32, "e": 32}, {"n": 100, "d": 48, "e": 20}],
    )


@correct
def rescaling_adapter():
    return _rescaled()


@faulty
def rescaling_adapter_divides_output():
    """The product is recovered by dividing the output, so a scale of zero gets no gradient."""
    return _rescaled("divides")


class _PerTokenAdapter(Function):
    """Each token picks one of four adapters; a negative number means none."""

    @staticmethod
    def forward(ctx, x, down, up, which, flaw):
        out = x.clone(memory_format=torch.contiguous_format)
        for slot in range(len(down)):
            rows = (which == slot).nonzero()[:, 0]
            delta = _dot(_dot(x[rows], down[slot].T), up[slot].T)
            out[rows] = (x[rows].float() + delta).to(x.dtype)
        ctx.save_for_backward(x, down, up, which.clamp(min=0) if flaw == "clamped" else which)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, down, up, which = ctx.saved_tensors
        dx = grad.clone(memory_format=torch.contiguous_format)
        ddown, dup = down.new_empty(down.shape), up.new_empty(up.shape)
        for slot in range(len(down)):
            rows = (which == slot).nonzero()[:, 0]
            dlow = _dot(grad[rows], up[slot])
            dx[rows] = (grad[rows].float() + _dot(dlow, down[slot])).to(x.dtype)
            ddown[slot] = _dot(dlow.T, x[rows])
            dup[slot] = _dot(grad[rows].T, _dot(x[rows], down[slot].T))
        return dx, ddown, dup, None, None


def _per_token(flaw=None):
    def like(x, down, up, which):
        chosen = which[:, None] == torch.arange(len(down))
        low = torch.where(chosen[..., None], torch.einsum("nd,ard->nar", x, down), 0)
        return x + torch.einsum("nar,adr->nd", low, up)

    usual = [{"n": 32, "d": 32, "r": 8}, {"n": 77, "d": 64, "r": 16}]
    shapes = "(n,d),(4,r,d),(4,d,r),label[4](n)"
    return Op(_bind(_PerTokenAdapter, flaw), like, shapes, usual, {"sizes": {"r": [8, 16, 32]}})


@correct
def per_token_adapter():
    return _per_token()


@faulty
def per_token_adapter_clamps_choice():
    """The backward treats tokens without an adapter as if they had used the first."""
    return _per_token("clamped")


class _SortedEmbedding(Function):
    """Scaled token plus position embedding; the backward sorts so as to need no atomics."""

    @staticmethod
    def forward(ctx, table, positions, tokens, flaw):
        ctx.save_for_backward(tokens)
        ctx.vocabulary, ctx.flaw = len(table), flaw
        scale = table.shape[1] ** 0.5
        return (table[tokens].float() * scale + positions.float()).to(table.dtype)

    @staticmethod
    def backward(ctx, grad):
        (tokens,) = ctx.saved_tensors
        width = grad.shape[-1]
        rows = grad.reshape(-1, width)
        ids, order = tokens.flatten().sort(stable=True)
        dtable = _zeros(ctx.vocabulary, width)
        for block in _tiles(len(ids), 512):
            present, run = ids[block].unique_consecutive(return_inverse=True)
            sums = _zeros(len(present), width).index_add_(0, run, rows[order[block]].float())
            dtable[present] = sums if ctx.flaw == "stores" else dtable[present] + sums
        dtable *= width**0.5
        return dtable.to(grad.dtype), grad.float().sum(0).to(grad.dtype), None, None


def _embedding(flaw=None):
    return Op(
        _bind(_SortedEmbedding, flaw),
        lambda table, positions, tokens: table[tokens] * table.shape[1] ** 0.5 + positions,
        "(v,d),(l,d),index[v](b,l)",
        [{"v": 50, "d": 16, "b": 2, "l": 32}, {"v": 1000, "d": 32, "b": 4, "l": 64}],
    )


@correct
def sorted_embedding():
    return _embedding()


@faulty
def sorted_embedding_splits_runs():
    """A run of equal tokens that crosses a block of 512 keeps only the sum of its last part."""
    return _embedding("stores")


class _MeanBag(Function):
    @staticmethod
    def forward(ctx, table, tokens, keep, flaw):
        count = keep.sum(1, keepdim=True).clamp(min=1)
        acc = _zeros(len(tokens), table.shape[1])
        for part in _tiles(tokens.shape[1], 32):
            rows = table[tokens[:, part]].float() / count[..., None]
            acc += torch.where(keep[:, part, None], rows, 0).sum(1)
        ctx.save_for_backward(tokens, keep, count.to(torch.uint8) if flaw == "byte" else count)
        ctx.shape = table.shape
        return acc.to(table.dtype)

    @staticmethod
    def backward(ctx, grad):
        tokens, keep, count = ctx.saved_tensors
        share = grad.float() / count
        dtable = _zeros(*ctx.shape)
        # Each block is reduced apart, which keeps the sums for frequent tokens short.
        for part in _tiles(tokens.shape[1], 64):
            bag, slot = keep[:, part].nonzero(as_tuple=True)
            dtable += _zeros(*ctx.shape).index_add_(0, tokens[:, part][bag, slot], share[bag])
        return dtable.to(grad.dtype), None, None, None


def _bag(flaw=None):
    def like(table, tokens, keep):
        total = torch.where(keep[..., None], table[tokens], 0).sum(1)
        return total / keep.sum(1, keepdim=True).clamp(min=1)

    usual = [{"v": 100, "d": 16, "b": 8, "l": 10}, {"v": 30, "d": 24, "b": 3, "l": 70}]
    return Op(_bind(_MeanBag, flaw), like, "(v,d),index[v](b,l),mask(b,l)", usual)


@correct
def mean_embedding_bag():
    return _bag()


@faulty
def mean_embedding_bag_counts_in_a_byte():
    """Bag sizes are saved as bytes, so they wrap round for bags of more than 255 tokens."""
    return _bag("byte")


class _RoutedLinear(Function):
    """Tokens are sorted by expert, multiplied group by group and weighted by their gate."""

    @staticmethod
    def forward(ctx, x, weights, gate, expert, flaw):
        order = expert.argsort(stable=True)
        ctx.counts = expert.bincount(minlength=len(weights)).tolist()
        raw = torch.empty(len(x), weights.shape[2], dtype=torch.float32)
        for weight, rows in zip(weights, order.split(ctx.counts)):
            raw[rows] = _dot(x[rows], weight)
        ctx.save_for_backward(x, weights, gate, order, raw)
        ctx.flaw = flaw
        return (raw * gate.float()[:, None]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weights, gate, order, raw = ctx.saved_tensors
        draw = grad.float() * gate.float()[:, None]
        dx, dweights = x.new_empty(x.shape), weights.new_empty(weights.shape)
        acc = _zeros(*weights.shape[1:])
        for number, rows in enumerate(order.split(ctx.counts)):
            if len(rows):
                dx[rows] = _dot(draw[rows], weights[number].T).to(x.dtype)
                acc = _dot(x[rows].T, draw[rows])
            elif ctx.flaw != "stale":
                acc.zero_()
            dweights[number] = acc
        return dx, dweights, (grad.float() * raw).sum(1).to(x.dtype), None, None


def _routed(flaw=None):
    def like(x, weights, gate, expert):
        every = torch.einsum("nd,edf->nef", x, weights)
        return every[torch.arange(len(x)), expert] * gate[:, None]

    usual = [{"n": 64, "d": 16, "f": 32}, {"n": 200, "d": 24, "f": 8}]
    return Op(_bind(_RoutedLinear, flaw), like, "(n,d),(6,d,f),probability(n),index[6](n)", usual)


@correct
def routed_linear():
    return _routed()


@faulty
def routed_linear_stale_accumulator():
    """An expert without tokens is given the weight gradient of the expert before it."""
    return _routed("stale")


class _SoftCombine(Function):
    """Mixes the experts' outputs by a softmax that is made again from its row statistics."""

    @staticmethod
    def forward(ctx, logits, values, flaw):
        top = logits.float().amax(1, keepdim=True)
        mass = (logits.float() - top).exp()
        total = mass.sum(1, keepdim=True)
        share = mass / total
        if flaw == "half_sum":
            out = values.new_zeros(len(values), values.shape[2])
            for expert in range(values.shape[1]):
                out += (share[:, expert, None] * values[:, expert]).to(values.dtype)
        else:
            out = _dot(share[:, None], values, 16)[:, 0].to(values.dtype)
        ctx.save_for_backward(logits, values, top, total)
        return out

    @staticmethod
    def backward(ctx, grad):
        logits, values, top, total = ctx.saved_tensors
        share = (logits.float() - top).exp() / total
        dlogits = dvalues = None
        if ctx.needs_input_grad[0]:
            weighted = share * _dot(values, grad[..., None])[..., 0]
            dlogits = (weighted - share * weighted.sum(1, keepdim=True)).to(grad.dtype)
        if ctx.needs_input_grad[1]:
            dvalues = (share[..., None] * grad.float()[:, None]).to(grad.dtype)
        return dlogits, dvalues, None


def _combine(flaw=None):
    return Op(
        _bind(_SoftCombine, flaw),
        lambda logits, values: (logits.softmax(1)[..., None] * values).sum(1),
        "(n,e),(n,e,d)",
        [{"n": 32, "e": 4, "d": 16}, {"n": 50, "e": 8, "d": 40}],
    )


@correct
def soft_router_combine():
    return _combine()


@faulty_in_half
def soft_router_combine_sums_in_half():
    """The experts are added up in the output's dtype, which loses their shares when many."""
    return _combine("half_sum")
