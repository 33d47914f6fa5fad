"""Modulations, normalisations by length, and pointwise activations, written as kernels are."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half

EPS = 1e-6


def _tiles(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _inverse_length(x, eps, count=1):
    """rsqrt(sum(x^2) / count + eps), scaled so that the squares cannot overflow."""
    scale = x.abs().amax(-1, keepdim=True).clamp_min(eps**0.5 if eps else 1e-37)
    total = (x / scale).square().sum(-1, keepdim=True) / count
    return torch.rsqrt(total + eps / scale / scale) / scale


class _AdaLN(Function):
    TILE = 64

    @staticmethod
    def forward(ctx, x, modulation, flaw):
        shift, scale = modulation.float()[:, None].chunk(2, -1)
        out = x.new_empty(x.shape)
        mean = torch.empty(*x.shape[:2], 1, dtype=torch.float32)
        rstd = torch.empty_like(mean)
        for t in _tiles(x.shape[1], _AdaLN.TILE):
            # Measured from its first entry, a constant row centres to exactly zero.
            rows = x[:, t].float() - x[:, t, :1].float()
            mean[:, t] = (rows / x.shape[2]).sum(-1, keepdim=True)
            rows = rows - mean[:, t]
            rstd[:, t] = _inverse_length(rows, EPS, x.shape[2])
            out[:, t] = rows * rstd[:, t] * (1 + scale) + shift
        ctx.save_for_backward(x, modulation, mean, rstd)
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, dy):
        x, modulation, mean, rstd = ctx.saved_tensors
        batch, length, width = x.shape
        gain = 1 + modulation[:, None, width:].float()
        tiles = _tiles(length, _AdaLN.TILE)
        dx = x.new_empty(x.shape)
        partial = torch.empty(len(tiles), batch, 2 * width, dtype=torch.float32)
        for i, t in enumerate(tiles):
            unit = (x[:, t].float() - x[:, t, :1].float() - mean[:, t]) * rstd[:, t]
            g = dy[:, t].float()
            partial[i] = torch.cat([g.sum(1), (g * unit).sum(1)], -1)
            g = g * gain
            along = (g * unit).mean(-1, keepdim=True)
            dx[:, t] = (g - g.mean(-1, keepdim=True) - unit * along) * rstd[:, t]
        if ctx.flaw == "floor":
            partial = partial[: max(1, length // _AdaLN.TILE)]
        return dx, partial.sum(0).to(modulation.dtype), None


def _adaln(flaw=None):
    def like(x, modulation):
        shift, scale = modulation[:, None].chunk(2, -1)
        return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift

    usual = [{"b": 2, "l": 16, "d": 64}, {"b": 2, "l": 256, "d": 96}]
    return Op(lambda x, m: _AdaLN.apply(x, m, flaw), like, "(b,l,d),(b,2*d)", usual)


@correct
def adaln_with_packed_modulation():
    return _adaln()


@faulty
def adaln_drops_last_partial_sum():
    """The modulation gradient leaves out a ragged last tile that follows full ones."""
    return _adaln("floor")


class _Film(Function):
    @staticmethod
    def forward(ctx, x, gamma, beta, flaw):
        ctx.save_for_backward(x, gamma)
        ctx.flaw = flaw
        # As eager code does, this rounds the product before adding the shift.
        return (x * gamma[..., None]).add_(beta[..., None])

    @staticmethod
    def backward(ctx, dy):
        x, gamma = ctx.saved_tensors
        want_x, want_gamma, want_beta, _ = ctx.needs_input_grad
        dx = dy * gamma[..., None] if want_x else None
        sums = torch.zeros(2, *gamma.shape, dtype=torch.float32)
        if want_gamma or (want_beta and ctx.flaw != "needs"):
            for t in _tiles(x.shape[2], 128):
                g = dy[..., t].float()
                sums[0] += (g * x[..., t].float()).sum(-1)
                sums[1] += g.sum(-1)
        dgamma = sums[0].to(x.dtype) if want_gamma else None
        dbeta = sums[1].to(x.dtype) if want_beta else None
        return dx, dgamma, dbeta, None


def _film(flaw=None):
    return Op(
        lambda x, gamma, beta: _Film.apply(x, gamma, beta, flaw),
        lambda x, gamma, beta: gamma[..., None] * x + beta[..., None],
        "(b,c,t),(b,c),(b,c)",
        [{"b": 2, "c": 16, "t": 64}, {"b": 3, "c": 8, "t": 200}],
    )


@correct
def film_over_time():
    return _film()


@faulty
def film_skips_reduction_for_frozen_gain():
    """The shift's gradient is zero whenever the gain needs no gradient."""
    return _film("needs")


class _WeightNorm(Function):
    @staticmethod
    def forward(ctx, v, g, workspace):
        inverse = _inverse_length(v.float(), 0)
        if workspace is not None:
            if len(v) not in workspace:
                workspace[len(v)] = torch.empty_like(inverse)
            inverse = workspace[len(v)].copy_(inverse)
        ctx.save_for_backward(v, g)
        ctx.inverse = inverse
        return (v.float() * inverse * g.float()[:, None]).to(v.dtype)

    @staticmethod
    def backward(ctx, dw):
        v, g = ctx.saved_tensors
        dv, dg = v.new_empty(v.shape), g.new_empty(g.shape)
        for t in _tiles(len(v), 96):
            unit, grad = v[t].float() * ctx.inverse[t], dw[t].float()
            along = (unit * grad).sum(-1, keepdim=True)
            dg[t] = along[:, 0]
            dv[t] = (grad - unit * along) * (g[t, None].float() * ctx.inverse[t])
        return dv, dg, None


def _plain_weight_norm(v, g):
    return g[:, None] * v / torch.linalg.vector_norm(v, dim=1, keepdim=True)


class _NormedLinear(nn.Module):
    def __init__(self, normalise):
        super().__init__()
        generator = torch.Generator().manual_seed(3)
        self.direction = nn.Parameter(torch.randn(24, 40, generator=generator))
        self.magnitude = nn.Parameter(0.5 + torch.rand(24, generator=generator))
        self.normalise = normalise

    def forward(self, x):
        return F.linear(x, self.normalise(self.direction, self.magnitude))


@correct
def weight_normed_linear_module():
    return Op(
        _NormedLinear(lambda v, g: _WeightNorm.apply(v, g, None)),
        _NormedLinear(_plain_weight_norm),
        "(n,40)",
        [{"n": 8}, {"n": 100}],
    )


@faulty
def weight_norm_shares_its_norm_buffer():
    """The row norms live in a shared workspace, which a second pending call overwrites."""
    workspace = {}
    return Op(
        lambda v, g: _WeightNorm.apply(v, g, workspace),
        _plain_weight_norm,
        "(o,i),(o)",
        [{"o": 32, "i": 64}, {"o": 128, "i": 48}],
    )


class _UnitLength(Function):
    @staticmethod
    def forward(ctx, x, flaw):
        inverse = _inverse_length(x.float(), EPS)
        out = (x.float() * inverse).to(x.dtype)
        if flaw == "eps":
            inverse = 1 / (x.float().norm(dim=-1, keepdim=True) + EPS)
        # The next layer keeps the output anyway, so saving it lets the input be freed.
        ctx.save_for_backward(out, inverse)
        return out

    @staticmethod
    def backward(ctx, dy):
        out, inverse = ctx.saved_tensors
        y, g = out.float(), dy.float()
        return ((g - y * (g * y).sum(-1, keepdim=True)) * inverse).to(out.dtype), None


def _unit_length(flaw=None):
    return Op(
        lambda x: _UnitLength.apply(x, flaw),
        lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS),
        "(n,h,d)",
        [{"n": 16, "h": 4, "d": 64}, {"n": 50, "h": 2, "d": 32}],
    )


@correct
def unit_length_from_saved_output():
    return _unit_length()


@faulty
def unit_length_saves_eps_outside_root():
    """The saved inverse norm adds eps outside the root, which is wrong for short rows."""
    return _unit_length("eps")


class _GatedGroupRms(Function):
    """RMS norm over each of two groups of channels, then a weight and a SiLU gate."""

    @staticmethod
    def forward(ctx, x, z, weight, flaw):
        groups = x.float().unflatten(1, (2, -1))
        rstd = _inverse_length(groups, EPS, groups.shape[-1])
        ctx.save_for_backward(x, z, weight, rstd)
        ctx.flaw = flaw
        return ((groups * rstd).flatten(1) * weight.float() * F.silu(z.float())).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, z, weight, rstd = ctx.saved_tensors
        dx, dz, w = x.new_empty(x.shape), z.new_empty(z.shape), weight.float()
        dw = torch.zeros(w.shape, dtype=x.dtype if ctx.flaw == "half" else torch.float32)
        for t in _tiles(len(x), 4 if ctx.flaw == "half" else 128):
            unit = x[t].float().unflatten(1, (2, -1)) * rstd[t]
            g, gate = dy[t].float(), z[t].float()
            s = gate.sigmoid()
            dz[t] = g * unit.flatten(1) * w * (s + gate * s * torch.sigmoid(-gate))
            g = g * (gate * s)
            dw += (g * unit.flatten(1)).sum(0)
            g = (g * w).view_as(unit)
            dx[t] = ((g - unit * (g * unit).mean(-1, keepdim=True)) * rstd[t]).flatten(1)
        return dx, dz, dw.to(weight.dtype), None


def _gated_group_rms(flaw=None):
    def like(x, z, weight):
        groups = x.unflatten(1, (2, -1))
        unit = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + EPS)
        return unit.flatten(1) * weight * F.silu(z)

    return Op(
        lambda x, z, weight: _GatedGroupRms.apply(x, z, weight, flaw),
        like,
        "(n,2*d),(n,2*d),(2*d)",
        [{"n": 8, "d": 32}, {"n": 32, "d": 64}],
    )


@correct
def grouped_rms_then_gate():
    return _gated_group_rms()


@faulty_in_half
def grouped_rms_adds_weight_gradient_in_half():
    """Every four rows add their share of the weight gradient to a buffer in the input dtype."""
    return _gated_group_rms("half")


class _Snake(Function):
    @staticmethod
    def forward(ctx, x, alpha):
        ctx.save_for_backward(x, alpha)
        a = alpha.float()[:, None]
        sine = torch.sin(a * x.float())
        return torch.addcmul(x.float(), sine, sine / (a + 1e-9)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, alpha = ctx.saved_tensors
        a = alpha.float()[:, None]
        inverse = 1 / (a + 1e-9)
        dx, dalpha = x.new_empty(x.shape), torch.zeros(len(a), dtype=torch.float32)
        for t in _tiles(x.shape[2], 256):
            v, g = x[..., t].float(), dy[..., t].float()
            slope = torch.sin(2 * (a * v)) * inverse
            dx[..., t] = g * (1 + a * slope)
            dalpha += (g * (v * slope - (torch.sin(a * v) * inverse).square())).sum((0, 2))
        return dx, dalpha.to(alpha.dtype)


@correct
def snake_with_double_angle():
    def like(x, alpha):
        return x + torch.sin(alpha[:, None] * x).square() / (alpha[:, None] + 1e-9)

    usual = [{"b": 2, "c": 8, "t": 128}, {"b": 1, "c": 16, "t": 300}]
    return Op(_Snake.apply, like, "(b,c,t),positive(c)", usual)


class _Mish(Function):
    @staticmethod
    def parts(x, flaw):
        # tanh(softplus(x)) is rational in exp(x), and is 1 in float32 well before x = 20.
        e = torch.exp(x if flaw == "overflow" else x.clamp_max(20))
        top = e * (e + 2)
        return e, top, top + 2

    @staticmethod
    def forward(ctx, x, flaw):
        ctx.save_for_backward(x)
        ctx.flaw = flaw
        v = x.float()
        _, top, bottom = _Mish.parts(v, flaw)
        return torch.where(v > 20, v, v * (top / bottom)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        v = x.float()
        e, top, bottom = _Mish.parts(v, ctx.flaw)
        slope = top / bottom + v.clamp_max(20) * (4 * e / bottom) * ((e + 1) / bottom)
        return (dy.float() * slope).to(x.dtype), None


def _mish(flaw=None):
    usual = [{"n": 16, "f": 128}, {"n": 7, "f": 300}]
    return Op(lambda x: _Mish.apply(x, flaw), F.mish, "(n,f)", usual)


@correct
def mish_with_one_exponential():
    return _mish()


@faulty
def mish_backward_lacks_threshold():
    """Only the forward has a threshold, so the gradient is NaN for inputs above about 44."""
    return _mish("overflow")


class _SquaredReluGate(Function):
    @staticmethod
    def forward(ctx, packed):
        gate, up = packed.chunk(2, -1)
        ctx.active = gate.relu()
        ctx.save_for_backward(packed)
        return (ctx.active.float().square() * up.float()).to(packed.dtype)

    @staticmethod
    def backward(ctx, dy):
        (packed,) = ctx.saved_tensors
        dpacked = packed.new_empty(packed.shape)
        dgate, dup = dpacked.chunk(2, -1)
        dgate.copy_(2 * ctx.active.float() * packed.chunk(2, -1)[1].float() * dy.float())
        dup.copy_(ctx.active.square_().float() * dy.float())
        return dpacked


@faulty
def squared_relu_gate_squares_its_stash():
    """The backward squares the kept activation in place, so a second backward is wrong."""

    def like(packed):
        gate, up = packed.chunk(2, -1)
        return gate.relu().square() * up

    return Op(_SquaredReluGate.apply, like, "(n,2*f)", [{"n": 8, "f": 64}, {"n": 33, "f": 100}])


class _SoftCap(Function):
    CAP = 30.0

    @staticmethod
    def forward(ctx, x, flaw):
        ctx.save_for_backward(x)
        ctx.flaw = flaw
        return (torch.tanh(x.float() / _SoftCap.CAP) * _SoftCap.CAP).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        flat, grad = x.reshape(-1), dy.reshape(-1)
        if ctx.flaw == "dense" and dy.t().is_contiguous():
            grad = dy.as_strided((dy.numel(),), (1,))
        dx = x.new_empty(x.numel())
        for t in _tiles(len(flat), 16384):
            # Unlike 1 - tanh^2, this keeps its relative accuracy in the tails.
            e = torch.exp(flat[t].float().abs() * (-2 / _SoftCap.CAP))
            dx[t] = grad[t].float() * (4 * e / (1 + e).square())
        return dx.view(x.shape), None


def _soft_cap(flaw=None):
    return Op(
        lambda x: _SoftCap.apply(x, flaw),
        lambda x: _SoftCap.CAP * torch.tanh(x / _SoftCap.CAP),
        "(n,v)",
        [{"n": 8, "v": 512}, {"n": 20, "v": 1000}],
    )


@correct
def soft_cap_with_exact_tails():
    return _soft_cap()


@faulty
def soft_cap_takes_dense_for_contiguous():
    """A transposed upstream gradient is read in memory order, as if it were contiguous."""
    return _soft_cap("dense")
