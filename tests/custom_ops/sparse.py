"""Gathers, scatters, segment reductions and structured products."""

import torch
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

RANK = 4


def _blocks(length, size):
    return [slice(start, start + size) for start in range(0, length, size)]


class _WeightedBag(Function):
    """Negative ids are padding."""

    @staticmethod
    def forward(ctx, table, ids, weights, flaw):
        acc = torch.zeros(ids.shape[0], table.shape[1], dtype=torch.float32)
        for slots in _blocks(ids.shape[1], 16):
            some = ids[:, slots]
            live = weights[:, slots].float().masked_fill(some < 0, 0)
            acc += (live[:, None] @ table[some.clamp_min(0)].float())[:, 0]
        ctx.save_for_backward(table, ids, weights)
        ctx.flaw = flaw
        return acc.to(table.dtype)

    @staticmethod
    def backward(ctx, grad):
        table, ids, weights = ctx.saved_tensors
        g = grad.float()
        dtable = dweights = None
        if ctx.needs_input_grad[0]:
            dtable = g.new_zeros(table.shape)
            bag, slot = (ids >= 0).nonzero(as_tuple=True)
            rows, terms = ids[bag, slot], weights[bag, slot, None].float() * g[bag]
            if ctx.flaw == "half atomics":
                for row, term in zip(rows.tolist(), terms):
                    dtable[row] = (dtable[row] + term).to(table.dtype)
            else:
                dtable.index_add_(0, rows, terms)
            dtable = dtable.to(table.dtype)
        if ctx.needs_input_grad[2]:
            dweights = (table[ids.clamp_min(0)].float() @ g[..., None])[..., 0]
            if ctx.flaw != "padding":
                dweights = dweights.masked_fill(ids < 0, 0)
            dweights = dweights.to(weights.dtype)
        return dtable, None, dweights, None


def _bag(flaw=None):
    def like(table, ids, weights):
        return (table[ids.clamp_min(0)] * weights.masked_fill(ids < 0, 0)[..., None]).sum(1)

    return Op(
        lambda table, ids, weights: _WeightedBag.apply(table, ids, weights, flaw),
        like,
        "(v,d),label[v](b,l),(b,l)",
        [{"v": 50, "d": 16, "b": 4, "l": 6}, {"v": 200, "d": 32, "b": 8, "l": 20}],
    )


@correct
def weighted_bag():
    return _bag()


@faulty
def weighted_bag_trains_padding():
    """The weight of a padding slot gets the gradient that row zero of the table would give."""
    return _bag("padding")


@faulty_in_half
def weighted_bag_half_atomics():
    """The table's gradient is rounded to its dtype after each addition, so frequent ids stall."""
    return _bag("half atomics")


class _ScatterMax(Function):
    @staticmethod
    def forward(ctx, base, source, index, flaw):
        out = base.clone(memory_format=torch.contiguous_format)
        for rows in _blocks(len(index), 128):
            some = source[rows]
            out.scatter_reduce_(0, index[rows, None].expand_as(some), some, "amax")
        ctx.save_for_backward(base, source, index, out)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        base, source, index, out = ctx.saved_tensors
        kept, won = base == out, source == out[index]
        share = grad.float()
        if not ctx.flaw:
            share = share / kept.float().index_add_(0, index, won.float())
        share = share.to(grad.dtype)
        return share * kept, share[index] * won, None, None


def _scatter_max(flaw=None):
    return Op(
        lambda base, source, index: _ScatterMax.apply(base, source, index, flaw),
        lambda base, source, index: base.scatter_reduce(
            0, index[:, None].expand_as(source), source, "amax"
        ),
        "(v,f),(n,f),index[v](n)",
        [{"v": 8, "n": 24, "f": 4}, {"v": 30, "n": 200, "f": 16}],
    )


@correct
def neighbour_max():
    return _scatter_max()


@faulty
def neighbour_max_repeats_ties():
    """Every entry that ties for a maximum receives the whole gradient instead of a share."""
    return _scatter_max("ties")


def _segment_peak(scores, index, sink):
    return sink.scatter_reduce(0, index[:, None].expand_as(scores), scores, "amax")


class _SegmentSoftmax(Function):
    """A softmax over the edges into each node, beside a logit for attending to nothing."""

    @staticmethod
    def forward(ctx, scores, index, sink, flaw):
        wide, rest = scores.float(), sink.float()
        peak = _segment_peak(wide, index, rest)
        if flaw:
            peak = peak.amax(0).expand_as(peak)
        p, rest = (wide - peak[index]).exp(), (rest - peak).exp()
        total = rest.index_add(0, index, p) + 1e-16
        p = p / total[index]
        ctx.save_for_backward(p, rest / total, index)
        return p.to(scores.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        p, rest, index = ctx.saved_tensors
        g = grad.float()
        mean = torch.zeros_like(rest).index_add_(0, index, p * g)
        return (p * (g - mean[index])).to(grad.dtype), None, (-rest * mean).to(grad.dtype), None


def _segment_softmax(flaw=None):
    def like(scores, index, sink):
        peak = _segment_peak(scores.detach(), index, sink.detach())
        p = (scores - peak[index]).exp()
        return p / (sink - peak).exp().index_add(0, index, p)[index]

    return Op(
        lambda scores, index, sink: _SegmentSoftmax.apply(scores, index, sink, flaw),
        like,
        "(n,h),index[v](n),(v,h)",
        [{"n": 40, "h": 2, "v": 8}, {"n": 300, "h": 4, "v": 50}],
    )


@correct
def edge_softmax_with_sink():
    return _segment_softmax()


@faulty
def edge_softmax_with_sink_global_peak():
    """One maximum serves all segments, so those that lie far below it vanish."""
    return _segment_softmax("peak")


class _LowRankUpdate(Function):
    @staticmethod
    def forward(ctx, x, down, up, workspace):
        narrow = x.float() @ down.float().T
        if workspace is not None:
            narrow = workspace.setdefault(narrow.shape, narrow).copy_(narrow)
        ctx.save_for_backward(x, down, up)
        ctx.narrow = narrow
        return torch.addmm(x.float(), narrow, up.float().T, alpha=0.5).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, down, up = (t.float() for t in ctx.saved_tensors)
        g = grad.float()
        dnarrow = 0.5 * g @ up
        grads = torch.addmm(g, dnarrow, down), dnarrow.T @ x, 0.5 * g.T @ ctx.narrow
        return *(t.to(grad.dtype) for t in grads), None


class _PlainAdapter(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.down = nn.Parameter(torch.randn(RANK, width, generator=generator) * width**-0.5)
        self.up = nn.Parameter(torch.randn(width, RANK, generator=generator))

    def forward(self, x):
        return x + 0.5 * (x @ self.down.T) @ self.up.T


class _FusedAdapter(_PlainAdapter):
    def __init__(self, workspace=None):
        super().__init__()
        self.workspace = workspace

    def forward(self, x):
        return _LowRankUpdate.apply(x, self.down, self.up, self.workspace)


@correct
def low_rank_adapter():
    return Op(_FusedAdapter(), _PlainAdapter(), "(n,48)", [{"n": 8}, {"n": 100}])


@faulty
def low_rank_adapter_shared_workspace():
    """The narrow activation lives in a cached buffer that the next forward overwrites."""
    return Op(_FusedAdapter({}), _PlainAdapter(), "(n,48)", [{"n": 8}, {"n": 100}])


class _BlockDiagonal(Function):
    @staticmethod
    def forward(ctx, x, blocks):
        ctx.save_for_backward(x, blocks)
        out = x.new_empty(x.shape[1], x.shape[0], blocks.shape[2])
        for rows in _blocks(x.shape[0], 64):
            out[:, rows] = x[rows].float().transpose(0, 1) @ blocks.float()
        # Left with the blocks outermost, which saves a copy.
        return out.transpose(0, 1)

    @staticmethod
    def backward(ctx, grad):
        x, blocks = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        dblocks = torch.zeros(blocks.shape, dtype=torch.float32)
        for rows in _blocks(x.shape[0], 64):
            g = grad[rows].float().transpose(0, 1)
            dx[rows] = (g @ blocks.float().mT).transpose(0, 1)
            dblocks.baddbmm_(x[rows].float().permute(1, 2, 0), g)
        return dx, dblocks.to(blocks.dtype)


@correct
def block_diagonal_product():
    return Op(
        _BlockDiagonal.apply,
        lambda x, blocks: torch.einsum("ngi,gio->ngo", x, blocks),
        "(n,g,i),(g,i,o)",
        [{"n": 16, "g": 4, "i": 8, "o": 8}, {"n": 100, "g": 2, "i": 32, "o": 16}],
    )


class _Distances(Function):
    @staticmethod
    def tile(x, y):
        apart = x.float()[:, None] - y.float()
        # Scaled first, so that the squares neither overflow nor vanish.
        unit = apart.abs().amax(-1, keepdim=True)
        apart = apart / unit.masked_fill(unit == 0, 1)
        return apart, apart.square().sum(-1, keepdim=True).sqrt(), unit

    @staticmethod
    def forward(ctx, x, y, flaw):
        out = x.new_empty(len(x), len(y))
        for rows in _blocks(len(x), 32):
            _, length, unit = _Distances.tile(x[rows], y)
            out[rows] = (length * unit)[..., 0]
        ctx.save_for_backward(x, y)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        dx, dy = x.new_empty(x.shape), torch.zeros(y.shape, dtype=torch.float32)
        for rows in _blocks(len(x), 32):
            apart, length, _ = _Distances.tile(x[rows], y)
            pull = apart / (length if ctx.flaw else length.clamp_min(1)) * grad[rows, :, None]
            dx[rows] = pull.sum(1)
            dy -= pull.sum(0)
        return dx, dy.to(y.dtype), None


def _distances(flaw=None):
    return Op(
        lambda x, y: _Distances.apply(x, y, flaw),
        lambda x, y: torch.linalg.vector_norm(x[:, None] - y, dim=-1),
        "(n,d),(m,d)",
        [{"n": 10, "m": 12, "d": 3}, {"n": 50, "m": 20, "d": 32}],
    )


@correct
def point_distances():
    return _distances()


@faulty
def point_distances_nan_when_coincident():
    """The backward divides by a distance of zero where two points coincide."""
    return _distances("zero")


class _BiasLinear(Function):
    """The inner axis is split, and the bias gradient rides on the weight gradient's loop."""

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        acc = bias.float().repeat(len(x), 1)
        for inner in _blocks(x.shape[1], 128):
            acc.addmm_(x[:, inner].float(), weight[:, inner].float().T)
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        return acc.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        need_x, need_weight, need_bias, _ = ctx.needs_input_grad
        g = grad.float()
        dweight, dbias = g.new_zeros(weight.shape), g.new_zeros(len(weight))
        if need_weight or (need_bias and ctx.flaw != "frozen"):
            for rows in _blocks(len(x), 128):
                dbias += g[rows].sum(0)
                if need_weight:
                    dweight.addmm_(g[rows].T, x[rows].float())
        return (
            (g @ weight.float()).to(x.dtype) if need_x else None,
            dweight.to(x.dtype) if need_weight else None,
            dbias.to(x.dtype) if need_bias else None,
            None,
        )


def _bias_linear(flaw=None):
    return Op(
        lambda x, weight, bias: _BiasLinear.apply(x, weight, bias, flaw),
        lambda x, weight, bias: x @ weight.T + bias,
        "(n,i),(o,i),(o)",
        [{"n": 16, "i": 32, "o": 8}, {"n": 150, "i": 200, "o": 24}],
    )


@correct
def split_bias_linear():
    return _bias_linear()


@faulty
def split_bias_linear_frozen_weight():
    """The bias gradient stays zero when the weight needs no gradient."""
    return _bias_linear("frozen")
