"""1-D convolutions, pooling over time, instance norms, resampling, reductions and fusions."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

EPS = 1e-5
CLIPS = [{"b": 2, "c": 4, "l": 64}, {"b": 3, "c": 8, "l": 100}]


def _tiles(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.float32)


def _bind(function, *settings):
    return lambda *tensors: function.apply(*tensors, *settings)


def _windows(x, part, taps):
    """The causal windows of one tile, with the halo that lies before it."""
    first = part.start - taps + 1
    loaded = F.pad(x[..., max(first, 0) : part.stop].float(), (max(-first, 0), 0))
    return loaded.unfold(-1, taps, 1)


class _CausalConvSiLU(Function):
    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        out = x.new_empty(x.shape)
        for part in _tiles(x.shape[2], 128):
            products = _windows(x, part, weight.shape[1]) * weight.float()[:, None]
            out[..., part] = F.silu(products.sum(-1) + bias.float()[:, None])
        ctx.save_for_backward(x, weight, bias)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, bias = ctx.saved_tensors
        weight, taps = weight.float(), weight.shape[1]
        dx, dw, db = x.new_empty(x.shape), _zeros(*weight.shape), _zeros(len(bias))
        carry = _zeros(*x.shape[:2], taps - 1)
        # Backwards in time, since each step also needs the gradients of the steps after it.
        for part in reversed(_tiles(x.shape[2], 128)):
            windows = _windows(x, part, taps)
            pre = (windows * weight[:, None]).sum(-1) + bias.float()[:, None]
            dpre = grad[..., part].float() * (pre.sigmoid() * (1 + pre * (-pre).sigmoid()))
            dw += (windows * dpre[..., None]).sum((0, 2))
            db += dpre.sum((0, 2))
            ahead = torch.cat([dpre, carry], -1)
            dx[..., part] = (ahead.unfold(-1, taps, 1) * weight.flip(1)[:, None]).sum(-1)
            carry = ahead[..., : taps - 1]
            if ctx.flaw == "halo":
                carry = F.pad(carry[..., :2], (0, max(taps - 3, 0)))
        return dx, dw.to(x.dtype), db.to(x.dtype), None


def _causal(flaw=None):
    def like(x, weight, bias):
        padded = F.pad(x, (weight.shape[1] - 1, 0))
        return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight)))

    usual = [{"b": 2, "c": 8, "l": 64, "k": 4}, {"b": 1, "c": 4, "l": 200, "k": 3}]
    sizes = {"sizes": {"k": [2, 3, 4]}}
    return Op(_bind(_CausalConvSiLU, flaw), like, "(b,c,l),(c,k),(c)", usual, sizes)


@correct
def causal_conv_silu():
    return _causal()


@faulty
def causal_conv_silu_short_halo():
    """The backward carries two steps between tiles of 128, one too few for four taps."""
    return _causal("halo")


class _StridedConv(Function):
    """Three taps, stride two and one sample of padding, as one product for each tap."""

    @staticmethod
    def forward(ctx, x, weight, flaw):
        frames = (x.shape[2] + 1) // 2
        padded = F.pad(x.float(), (1, 1))
        acc = _zeros(len(x), len(weight), frames)
        for tap in range(3):
            acc += weight[..., tap].float() @ padded[..., tap::2][..., :frames]
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        return acc.to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad, frames = grad.float(), grad.shape[2]
        dx = dw = None
        if ctx.needs_input_grad[0]:
            dpadded = _zeros(*x.shape[:2], x.shape[2] + 2)
            for tap in range(3):
                dpadded[..., tap::2][..., :frames] += weight[..., tap].float().T @ grad
            dx = dpadded[..., 1:-1].to(x.dtype).contiguous()
        if ctx.needs_input_grad[1]:
            padded = F.pad(x.float(), (1, 1))
            if ctx.flaw == "clamped":
                padded[..., -1] = padded[..., -2]
            columns = padded.unfold(2, 3, 2)
            dw = torch.einsum("bot,bctk->ock", grad, columns).to(x.dtype)
        return dx, dw, None


def _strided(flaw=None):
    return Op(
        _bind(_StridedConv, flaw),
        lambda x, weight: F.conv1d(x, weight, stride=2, padding=1),
        "(b,c,l),(o,c,3)",
        [{"b": 2, "c": 4, "l": 64, "o": 8}, {"b": 3, "c": 16, "l": 100, "o": 16}],
    )


@correct
def strided_conv():
    return _strided()


@faulty
def strided_conv_clamps_last_load():
    """For odd lengths the weight gradient reads the last sample again in place of the padding."""
    return _strided("clamped")


def _winograd(x, weight):
    """Three taps with same padding: two outputs from four products, where six are usual."""
    length = x.shape[2]
    d0, d1, d2, d3 = F.pad(x.float(), (1, 1 + length % 2)).unfold(2, 4, 2).unbind(-1)
    g0, g1, g2 = weight.float().unbind(-1)
    plus, minus = ((g0 + g1 + g2) / 2) @ (d1 + d2), ((g0 - g1 + g2) / 2) @ (d2 - d1)
    even, odd = g0 @ (d0 - d2) + plus + minus, plus - minus - g2 @ (d1 - d3)
    return torch.stack([even, odd], -1).flatten(2)[..., :length].to(x.dtype).contiguous()


class _WinogradConv(Function):
    @staticmethod
    def forward(ctx, x, weight, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw, ctx.filters = flaw, None
        if flaw == "flips_again":
            ctx.filters = weight.transpose(0, 1)
        return _winograd(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if ctx.flaw == "flips_again":
            filters = ctx.filters = ctx.filters.flip(2)
        else:
            filters = weight.transpose(0, 1).flip(2)
        columns = F.pad(x.float(), (1, 1)).unfold(2, 3, 1)
        dw = torch.einsum("bot,bctk->ock", grad.float(), columns)
        return _winograd(grad, filters), dw.to(x.dtype), None


def _winograd_conv(flaw=None):
    return Op(
        _bind(_WinogradConv, flaw),
        lambda x, weight: F.conv1d(x, weight, padding=1),
        "(b,c,l),(o,c,3)",
        [{"b": 2, "c": 8, "l": 32, "o": 8}, {"b": 1, "c": 5, "l": 51, "o": 12}],
    )


@correct
def winograd_conv():
    return _winograd_conv()


@faulty
def winograd_conv_flips_kept_filter():
    """The backward replaces the kept filter by its mirror, so a second backward flips it back."""
    return _winograd_conv("flips_again")


class _MaxPool(Function):
    """Windows of three with stride two; the first of equal samples wins, as in torch."""

    @staticmethod
    def forward(ctx, x, flaw):
        frames = (x.shape[2] + 1) // 2
        padded = F.pad(x, (1, 1), value=-math.inf)
        best = x[..., ::2].clone()
        winner = torch.ones(best.shape, dtype=torch.int8)
        left, right = padded[..., 0::2][..., :frames], padded[..., 2::2]
        takes_left = left >= best
        takes_left[..., 0] = False
        best, winner = torch.where(takes_left, left, best), winner.masked_fill(takes_left, 0)
        best, winner = torch.maximum(best, right), winner.masked_fill(right > best, 2)
        ctx.save_for_backward(winner, *((padded, best) if flaw == "ties" else ()))
        ctx.length = x.shape[2]
        return best

    @staticmethod
    def backward(ctx, grad):
        winner, *values = ctx.saved_tensors
        frames = grad.shape[2]
        dpadded = _zeros(*grad.shape[:2], ctx.length + 2)
        for tap in range(3):
            won = values[0][..., tap::2][..., :frames] == values[1] if values else winner == tap
            dpadded[..., tap::2][..., :frames] += torch.where(won, grad, 0)
        return dpadded[..., 1:-1].to(grad.dtype).contiguous(), None


def _max_pool(flaw=None):
    return Op(_bind(_MaxPool, flaw), lambda x: F.max_pool1d(x, 3, 2, 1), "(b,c,l)", CLIPS)


@correct
def max_pool():
    return _max_pool()


@faulty
def max_pool_pays_every_tie():
    """Every sample that equals its window's maximum receives the whole gradient."""
    return _max_pool("ties")


def _bins(length):
    return [slice(i * length // 8, -(-(i + 1) * length // 8)) for i in range(8)]


class _AdaptivePool(Function):
    @staticmethod
    def forward(ctx, x, flaw):
        out = x.new_empty(*x.shape[:2], 8)
        for number, part in enumerate(_bins(x.shape[2])):
            out[..., number] = (x[..., part].float() * (1 / (part.stop - part.start))).sum(-1)
        ctx.shape, ctx.flaw = x.shape, flaw
        return out

    @staticmethod
    def backward(ctx, grad):
        dx = _zeros(*ctx.shape)
        for number, part in enumerate(_bins(ctx.shape[2])):
            share = grad[..., number, None].float() / (part.stop - part.start)
            dx[..., part] = share if ctx.flaw == "stores" else dx[..., part] + share
        return dx.to(grad.dtype), None


def _adaptive(flaw=None):
    usual = [{"b": 2, "c": 4, "l": 64}, {"b": 3, "c": 8, "l": 200}]
    return Op(_bind(_AdaptivePool, flaw), lambda x: F.adaptive_avg_pool1d(x, 8), "(b,c,l)", usual)


@correct
def adaptive_average_pool():
    return _adaptive()


@faulty
def adaptive_average_pool_overwrites_overlap():
    """A sample that two bins share gets only the later bin's gradient."""
    return _adaptive("stores")


def _shifted(x, unit):
    # Measured from the first sample, so that a large offset costs no digits.
    return x.float() / unit - x[..., :1].float() / unit


class _InstanceNorm(Function):
    """Statistics are merged tile by tile, in units of a power of two so that squares fit."""

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        spread = x.float().amax(-1, keepdim=True) / 2 - x.float().amin(-1, keepdim=True) / 2
        unit = spread.clamp(min=1).log2().floor().clamp(max=126).exp2()
        shifted = _shifted(x, unit)
        mean, squares = _zeros(*unit.shape), _zeros(*unit.shape)
        for part in _tiles(x.shape[2], 256):
            tile = shifted[..., part]
            local = tile.mean(-1, keepdim=True)
            step, fraction = local - mean, tile.shape[2] / part.stop
            squares += (tile - local).square().sum(-1, keepdim=True)
            if flaw != "between":
                squares += step.square() * (part.start * fraction)
            mean += step * fraction
        rstd = (squares / x.shape[2] + EPS / unit / unit).rsqrt()
        ctx.save_for_backward(x, weight, unit, mean, rstd)
        normed = (shifted - mean) * rstd
        return (normed * weight.float()[:, None] + bias.float()[:, None]).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, unit, mean, rstd = ctx.saved_tensors
        grad, normed = grad.float(), (_shifted(x, unit) - mean) * rstd
        total, along = grad.sum(-1, keepdim=True), (grad * normed).sum(-1, keepdim=True)
        dx = (grad - (total + normed * along) / x.shape[2]) * (rstd / unit)
        grads = dx * weight.float()[:, None], along.sum((0, 2)), total.sum((0, 2))
        return *(t.to(x.dtype) for t in grads), None


def _instance_norm(flaw=None):
    def like(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + EPS).rsqrt()
        return normed * weight[:, None] + bias[:, None]

    return Op(_bind(_InstanceNorm, flaw), like, "(b,c,l),(c),(c)", CLIPS)


@correct
def tiled_instance_norm():
    return _instance_norm()


@faulty
def tiled_instance_norm_omits_drift():
    """Merging the tiles of 256 leaves out the variance between their means."""
    return _instance_norm("between")


def _neighbours(length, flaw):
    """The two source samples of each of 3 * length outputs, and the second one's weight."""
    # Whole thirds, so that positions far along the signal stay exact.
    thirds = torch.arange(3 * length) - 1
    if flaw != "truncates":
        thirds = thirds.clamp(min=0)
    lower = thirds.div(3, rounding_mode="trunc")
    return lower, (lower + 1).clamp(max=length - 1), (thirds - 3 * lower).float() / 3


class _Upsample(Function):
    @staticmethod
    def forward(ctx, x, flaw):
        lower, upper, weight = _neighbours(x.shape[2], flaw)
        ctx.shape, ctx.flaw = x.shape, flaw
        return (x[..., lower].float() * (1 - weight) + x[..., upper].float() * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        lower, upper, weight = _neighbours(ctx.shape[2], ctx.flaw)
        dx = _zeros(*ctx.shape).index_add_(2, lower, grad.float() * (1 - weight))
        return dx.index_add_(2, upper, grad.float() * weight).to(grad.dtype), None


def _upsample(flaw=None):
    def like(x):
        padded = torch.cat([x[..., :1], x, x[..., -1:]], -1)
        early = x * (2 / 3) + padded[..., :-2] / 3
        late = x * (2 / 3) + padded[..., 2:] / 3
        return torch.stack([early, x, late], -1).flatten(2)

    return Op(_bind(_Upsample, flaw), like, "(b,c,l)", CLIPS)


@correct
def linear_upsample():
    return _upsample()


@faulty
def linear_upsample_extrapolates():
    """The first output's negative source position is not clamped, so it is extrapolated."""
    return _upsample("truncates")


class _LogMeanExp(Function):
    """Soft maximum over time in one pass, with a running maximum."""

    @staticmethod
    def forward(ctx, x, flaw):
        start = -1e4 if flaw == "floor" else -math.inf
        top = torch.full((*x.shape[:2], 1), start, dtype=torch.float32)
        total = _zeros(*top.shape)
        for part in _tiles(x.shape[2], 64):
            tile = x[..., part].float()
            new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
            # Nothing but -inf so far would make the differences NaN.
            shift = new_top.masked_fill(new_top == -math.inf, 0)
            total = total * (top - shift).exp() + (tile - shift).exp().sum(-1, keepdim=True)
            top = new_top
        ctx.save_for_backward(x, shift, total)
        return (shift + (total / x.shape[2]).log())[..., 0].to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, shift, total = ctx.saved_tensors
        return ((x.float() - shift).exp() / total * grad.float()[..., None]).to(x.dtype), None


def _log_mean_exp(flaw=None):
    return Op(
        _bind(_LogMeanExp, flaw), lambda x: x.logsumexp(-1) - math.log(x.shape[2]), "(b,c,l)", CLIPS
    )


@correct
def log_mean_exp_pool():
    return _log_mean_exp()


@faulty
def log_mean_exp_pool_finite_floor():
    """The running maximum starts at -10,000, so a row that lies far below it underflows."""
    return _log_mean_exp("floor")


class _Snake(Function):
    """x + sin(alpha x)^2 / alpha, with a frequency for each channel."""

    @staticmethod
    def forward(ctx, x, alpha, flaw):
        ctx.save_for_backward(x, alpha)
        ctx.flaw = flaw
        wide, rate = x.float(), alpha.float()[:, None]
        sine = (wide * rate).sin()
        return (wide + sine * (sine / rate)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, alpha = ctx.saved_tensors
        wide, rate = x.float(), alpha.float()[:, None]
        sine, cosine = (wide * rate).sin(), (wide * rate).cos()
        dx = dalpha = None
        if ctx.needs_input_grad[0]:
            dx = (grad.float() * (sine + cosine).square()).to(x.dtype)
        if ctx.needs_input_grad[1]:
            # Dividing first keeps a tiny frequency from being squared.
            ratio = sine / rate
            terms = grad.float() * ratio * (2 * wide * cosine - ratio)
            if ctx.flaw == "half_sum":
                dalpha = alpha.new_zeros(alpha.shape)
                for step in terms.sum(0).to(x.dtype).unbind(1):
                    dalpha += step
            else:
                dalpha = terms.sum((0, 2)).to(x.dtype)
        return dx, dalpha, None


def _snake(flaw=None):
    def like(x, alpha):
        return x + (alpha[:, None] * x).sin().square() / alpha[:, None]

    return Op(_bind(_Snake, flaw), like, "(b,c,l),positive(c)", CLIPS)


@correct
def snake():
    return _snake()


@faulty_in_half
def snake_sums_in_half():
    """The frequency's gradient is added up step by step in the parameter's dtype."""
    return _snake("half_sum")


class _ConditionedGate(Function):
    """tanh times sigmoid of two halves, each with a clip's conditioning; zero past the clip."""

    @staticmethod
    def forward(ctx, x, condition, keep, flaw):
        ctx.save_for_backward(x, condition, keep)
        ctx.flaw = flaw
        signal, gate = (x.float() + condition.float()).chunk(2, 1)
        return torch.where(keep[:, None], signal.tanh() * gate.sigmoid(), 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, condition, keep = ctx.saved_tensors
        if ctx.flaw == "in_place" and grad.is_contiguous():
            grad = grad.masked_fill_(~keep[:, None], 0)
        elif ctx.flaw == "lengths":
            inside = torch.arange(keep.shape[1]) < keep.sum(1, keepdim=True)
            grad = grad.masked_fill(~inside[:, None], 0)
        else:
            grad = grad.masked_fill(~keep[:, None], 0)
        signal, gate = (x.float() + condition.float()).chunk(2, 1)
        opened = grad.float() * gate.sigmoid()
        # 1 - tanh^2 as a product of sigmoids, which keeps its digits in the tails.
        slope = 4 * (2 * signal).sigmoid() * (-2 * signal).sigmoid()
        dx = torch.cat([opened * slope, opened * signal.tanh() * (-gate).sigmoid()], 1)
        return dx.to(x.dtype), dx.sum(2, keepdim=True).to(x.dtype), None, None


def _gate(flaw=None):
    def like(x, condition, keep):
        signal, gate = (x + condition).chunk(2, 1)
        return torch.where(keep[:, None], signal.tanh() * gate.sigmoid(), 0)

    return Op(_bind(_ConditionedGate, flaw), like, "(b,2*c,l),(b,2*c,1),mask(b,l)", CLIPS)


@correct
def conditioned_gate():
    return _gate()


@faulty
def conditioned_gate_masks_upstream():
    """The backward zeroes the masked steps in the upstream gradient itself, which others share."""
    return _gate("in_place")


@faulty
def conditioned_gate_assumes_right_padding():
    """The backward turns the mask into lengths, which is right only for padding at the end."""
    return _gate("lengths")
