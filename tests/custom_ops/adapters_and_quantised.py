"""Low-rank adapters, fake quantisation, weight norm, scaled products and fused epilogues."""

import math

import torch
import torch.nn.functional as F
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty

TILE = 64
GROUP = 32  # weights that share one scale
ALPHA = 0.5  # the adapter's alpha / rank
KEEP = 0.8
EPS = 1e-6


def tiles(size, tile=TILE):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def widen(*tensors):
    return [tensor.float() for tensor in tensors]


def narrow(dtype, *tensors):
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in tensors)


def rows(x):
    return x.reshape(-1, x.shape[-1])


def load(matrix, down, across):
    """One float32 tile, addressed as a kernel would: a base pointer and two strides."""
    row_stride, column_stride = matrix.stride()
    base = matrix.storage_offset() + down.start * row_stride + across.start * column_stride
    size = (down.stop - down.start, across.stop - across.start)
    return matrix.as_strided(size, (row_stride, column_stride), base).float()


def row_norms(v):
    """sqrt(sum(v²) + EPS), scaled by the row's peak so that the squares stay in range."""
    peak = v.abs().amax(1, keepdim=True).clamp_min(math.sqrt(EPS))
    return peak * ((v / peak).square().sum(1, keepdim=True) + EPS / peak / peak).sqrt()


# LoRA beside a frozen weight


class Lora(Function):
    @staticmethod
    def forward(ctx, x, w, a, b):
        ctx.save_for_backward(x, w, a, b)
        flat = rows(x)
        w, a, b = widen(w, a, b)
        out = x.new_empty(*x.shape[:-1], len(w))
        for tile in tiles(len(flat)):
            block = flat[tile].float()
            rows(out)[tile] = block @ w.T + ALPHA * ((block @ a.T) @ b.T)
        return out

    @staticmethod
    def backward(ctx, dy):
        x, w, a, b = widen(*ctx.saved_tensors)
        g = rows(dy).float()
        dhidden = (ALPHA * g) @ b
        dx = da = db = None
        if ctx.needs_input_grad[0]:
            dx = (g @ w + dhidden @ a).view(x.shape)
        if ctx.needs_input_grad[2]:
            da = dhidden.T @ rows(x)
        if ctx.needs_input_grad[3]:
            db = (ALPHA * g).T @ (rows(x) @ a.T)
        return narrow(dy.dtype, dx, None, da, db)


def lora_op(candidate):
    return Op(
        candidate,
        lambda x, w, a, b: x @ w.T + ALPHA * (x @ a.T @ b.T),
        "(...,d),constant(n,d),(r,d),(n,r)",
        [{"d": 64, "n": 64, "r": 8}, {"d": 128, "n": 256, "r": 16}],
    )


@correct
def lora_linear():
    return lora_op(Lora.apply)


@faulty
def lora_input_gradient_unscaled():
    """The adapter's share of the input gradient is added without alpha."""

    class Kernel(Lora):
        @staticmethod
        def backward(ctx, dy):
            x, w, a, b = widen(*ctx.saved_tensors)
            g = rows(dy).float()
            dhidden = g @ b
            dx = torch.addmm(g @ w, dhidden, a).view(x.shape)
            da = ALPHA * (dhidden.T @ rows(x))
            db = ALPHA * (g.T @ (rows(x) @ a.T))
            return narrow(dy.dtype, dx, None, da, db)

    return lora_op(Kernel.apply)


@faulty
def lora_hidden_in_shared_workspace():
    """The low-rank activations wait in a workspace that the next forward call overwrites."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, x, w, a, b, hidden):
            ctx.save_for_backward(x, w, a, b)
            ctx.hidden = hidden
            flat, w, a, b = widen(rows(x), w, a, b)
            hidden.copy_(flat @ a.T)
            out = flat @ w.T + ALPHA * (hidden @ b.T)
            return out.view(*x.shape[:-1], len(w)).to(x.dtype, copy=True)

        @staticmethod
        def backward(ctx, dy):
            x, w, a, b = widen(*ctx.saved_tensors)
            g = rows(dy).float()
            dhidden = ALPHA * (g @ b)
            dx = (g @ w + dhidden @ a).view(x.shape)
            db = ALPHA * (g.T @ ctx.hidden)
            return narrow(dy.dtype, dx, None, dhidden.T @ rows(x), db, None)

    class Adapter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.workspace = None

        def forward(self, x, w, a, b):
            shape = (x.numel() // x.shape[-1], len(a))
            if self.workspace is None or self.workspace.shape != shape:
                self.workspace = torch.empty(shape, dtype=torch.float32, device=x.device)
            return Kernel.apply(x, w, a, b, self.workspace)

    return lora_op(Adapter())


@correct
def lora_branch_with_dropout():
    class Kernel(Function):
        @staticmethod
        def forward(ctx, base, x, keep, a, b):
            hidden = torch.where(keep, x, 0).float() @ a.float().T
            # It has only r columns, so keeping it in float32 costs little.
            ctx.save_for_backward(x, keep, a, b, hidden)
            return (base.float() + (ALPHA / KEEP * hidden) @ b.float().T).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            x, keep, a, b, hidden = ctx.saved_tensors
            a, b = widen(a, b)
            dx = x.new_empty(x.shape)
            da, db = torch.zeros_like(a), torch.zeros_like(b)
            for tile in tiles(len(x)):
                g = dy[tile].float() * (ALPHA / KEEP)
                dhidden = g @ b
                dx[tile] = torch.where(keep[tile], dhidden @ a, 0)
                da += dhidden.T @ torch.where(keep[tile], x[tile], 0).float()
                db += g.T @ hidden[tile]
            return narrow(dy.dtype, dy, dx, None, da, db)

    return Op(
        Kernel.apply,
        lambda base, x, keep, a, b: base + ALPHA / KEEP * ((x * keep) @ a.T @ b.T),
        "(m,n),(m,d),mask(m,d),(r,d),(n,r)",
        [{"m": 32, "n": 64, "d": 64, "r": 4}, {"m": 100, "n": 48, "d": 96, "r": 8}],
    )


# One adapter for each token, out of a pool


class PooledLora(Function):
    @staticmethod
    def forward(ctx, x, a, b, which):
        ctx.save_for_backward(x, a, b, which)
        out = x.new_empty(len(x), b.shape[1])
        for tile in tiles(len(x)):
            block, down, up = widen(x[tile, :, None], a[which[tile]], b[which[tile]])
            out[tile] = (up @ (down @ block)).squeeze(2)
        return out

    @staticmethod
    def token_gradients(x, down, up, g):
        x, down, up, g = widen(x[:, :, None], down, up, g[:, :, None])
        dhidden = up.mT @ g
        return (down.mT @ dhidden).squeeze(2), dhidden * x.mT, g * (down @ x).mT

    @staticmethod
    def backward(ctx, dy):
        x, a, b, which = ctx.saved_tensors
        dx = x.new_empty(x.shape)
        da, db = (p.new_zeros(p.shape, dtype=torch.float32) for p in (a, b))
        for tile in tiles(len(x)):
            ids = which[tile]
            dx[tile], ddown, dup = PooledLora.token_gradients(x[tile], a[ids], b[ids], dy[tile])
            da.index_add_(0, ids, ddown)
            db.index_add_(0, ids, dup)
        return narrow(dy.dtype, dx, da, db, None)


def pooled_lora_op(candidate):
    return Op(
        candidate,
        lambda x, a, b, which: (b[which] @ (a[which] @ x[:, :, None])).squeeze(2),
        "(m,d),(c,r,d),(c,n,r),index[c](m)",
        [{"m": 16, "d": 32, "c": 4, "r": 4, "n": 32}, {"m": 64, "d": 64, "c": 3, "r": 8, "n": 48}],
        {"sizes": {"r": [4, 8, 16]}},
    )


@correct
def pooled_lora():
    return pooled_lora_op(PooledLora.apply)


@faulty
def pooled_lora_idle_adapters_unwritten():
    """An adapter that no token picked keeps whatever its torch.empty gradient held."""

    class Kernel(PooledLora):
        @staticmethod
        def backward(ctx, dy):
            x, a, b, which = ctx.saved_tensors
            dx, ddown, dup = PooledLora.token_gradients(x, a[which], b[which], dy)
            active, segment = which.unique(return_inverse=True)
            da = torch.empty(a.shape, dtype=a.dtype, device=a.device)
            db = torch.empty(b.shape, dtype=b.dtype, device=b.device)
            for out, shares in ((da, ddown), (db, dup)):
                sums = shares.new_zeros(len(active), *shares.shape[1:])
                out[active] = sums.index_add_(0, segment, shares).to(out.dtype)
            return dx.to(dy.dtype), da, db, None

    return pooled_lora_op(Kernel.apply)


# DoRA and weight norm


class Dora(Function):
    @staticmethod
    def forward(ctx, w, a, b, magnitude):
        merged = w.float() + ALPHA * (b.float() @ a.float())
        norm = row_norms(merged)
        ctx.save_for_backward(w, a, b, magnitude, norm)
        return (merged / norm * magnitude.float()[:, None]).to(w.dtype)

    @staticmethod
    def backward(ctx, dy):
        w, a, b, magnitude, norm, g = widen(*ctx.saved_tensors, dy)
        direction = (w + ALPHA * (b @ a)) / norm
        dupdate = ALPHA * g * magnitude[:, None] / norm
        return narrow(dy.dtype, None, b.T @ dupdate, dupdate @ a.T, (g * direction).sum(1))


def dora_op(candidate):
    def like(w, a, b, magnitude):
        merged = w + ALPHA * (b @ a)
        # DoRA treats the norm as a constant.
        norm = (merged.square().sum(1, keepdim=True) + EPS).sqrt().detach()
        return merged / norm * magnitude[:, None]

    return Op(
        candidate,
        like,
        "constant(n,d),(r,d),(n,r),(n)",
        [{"n": 32, "d": 64, "r": 4}, {"n": 128, "d": 128, "r": 16}],
    )


@correct
def dora_merged_weight():
    return dora_op(Dora.apply)


@faulty
def dora_factored_norm_halves_cross_term():
    """The expanded square of the norm counts the cross term of base and update once, not twice."""

    class Kernel(Dora):
        @staticmethod
        def forward(ctx, w, a, b, magnitude):
            base, down, up = w.float(), a.float(), ALPHA * b.float()
            cross = ((base @ down.T) * up).sum(1)
            update = ((up @ (down @ down.T)) * up).sum(1)
            norm = ((base.square().sum(1) + cross + update).clamp_min(0) + EPS).sqrt()[:, None]
            ctx.save_for_backward(w, a, b, magnitude, norm)
            return ((base + up @ down) / norm * magnitude.float()[:, None]).to(w.dtype)

    return dora_op(Kernel.apply)


class WeightNorm(Function):
    @staticmethod
    def forward(ctx, v, gain):
        out = v.new_empty(v.shape)
        norm = v.new_empty(len(v), 1, dtype=torch.float32)
        for tile in tiles(len(v)):
            block = load(v, tile, slice(0, v.shape[1]))
            norm[tile] = row_norms(block)
            out[tile] = block / norm[tile] * gain[tile, None].float()
        ctx.save_for_backward(v, gain, norm)
        return out

    @staticmethod
    def backward(ctx, dy):
        v, gain, norm = ctx.saved_tensors
        dv, dgain = v.new_empty(v.shape), gain.new_empty(gain.shape)
        width = slice(0, v.shape[1])
        for tile in tiles(len(v)):
            unit, g = load(v, tile, width) / norm[tile], load(dy, tile, width)
            along = (g * unit).sum(1, keepdim=True)
            dv[tile] = (g - unit * along) * gain[tile, None].float() / norm[tile]
            dgain[tile] = along[:, 0]
        return dv, dgain


def weight_norm_op(candidate):
    return Op(
        candidate,
        lambda v, gain: v / (v.square().sum(1, keepdim=True) + EPS).sqrt() * gain[:, None],
        "(n,d),(n)",
        [{"n": 64, "d": 64}, {"n": 100, "d": 300}],
    )


@correct
def weight_norm_by_rows():
    return weight_norm_op(WeightNorm.apply)


@faulty
def weight_norm_direction_from_output():
    """Backward recovers the direction as output / gain, which is NaN where a gain is zero."""

    class Kernel(Function):
        @staticmethod
        def forward(ctx, v, gain):
            norm = row_norms(v.float())
            out = (v.float() / norm * gain.float()[:, None]).to(v.dtype)
            ctx.save_for_backward(out, gain, norm)
            return out

        @staticmethod
        def backward(ctx, dy):
            out, gain, norm, g = widen(*ctx.saved_tensors, dy)
            unit = out / gain[:, None]
            along = (g * unit).sum(1, keepdim=True)
            return narrow(dy.dtype, (g - unit * along) * gain[:, None] / norm, along[:, 0])

    return weight_norm_op(Kernel.apply)


# Fake quantisation

STEP = 1 / 16  # a power of two, so that dividing by it is exact in every dtype
LOWEST, HIGHEST = -128 * STEP, 127 * STEP


class FixedPoint(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward((x >= LOWEST) & (x <= HIGHEST))
        codes = (x.float().clamp(LOWEST, HIGHEST) / STEP).round().to(torch.int8)
        return codes.to(x.dtype) * STEP

    @staticmethod
    def backward(ctx, dy):
        (inside,) = ctx.saved_tensors
        return torch.where(inside, dy, 0)


def fixed_point_op(candidate):
    def like(x):
        value = (x.detach().clamp(LOWEST, HIGHEST) / STEP).round() * STEP
        return value + (x - x.detach()) * ((x >= LOWEST) & (x <= HIGHEST))

    return Op(candidate, like, "(...,d)", [{"d": 64}, {"d": 1000}])


@correct
def fixed_point_straight_through():
    return fixed_point_op(FixedPoint.apply)


@faulty
def fixed_point_top_code_wraps():
    """Codes are clamped to ±128, so the highest wraps to -128 when it is stored as int8."""

    class Kernel(FixedPoint):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward((x >= LOWEST) & (x <= HIGHEST))
            codes = (x.float() / STEP).round().clamp(-128, 128).to(torch.int32)
            return codes.to(torch.int8).to(x.dtype) * STEP

    return fixed_point_op(Kernel.apply)


@faulty
def fixed_point_ties_away_from_zero():
    """Halves are rounded away from zero, as by C's roundf, instead of to the even code."""

    class Kernel(FixedPoint):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward((x >= LOWEST) & (x <= HIGHEST))
            scaled = x.float().clamp(LOWEST, HIGHEST) / STEP
            codes = scaled.trunc() + scaled.sign() * (scaled.frac().abs() >= 0.5)
            return (codes * STEP).to(x.dtype)

    return fixed_point_op(Kernel.apply)


class LearnedStep(Function):
    @staticmethod
    def quotient(w, step):
        # A float32 quotient can land on a tie or a bound that the true one misses.
        return w.double() / step.double()[:, None]

    @staticmethod
    def forward(ctx, w, step):
        ctx.save_for_backward(w, step)
        codes = LearnedStep.quotient(w, step).clamp(-8, 7).round().float()
        return (codes * step.float()[:, None]).to(w.dtype)

    @staticmethod
    def backward(ctx, dy):
        w, step = ctx.saved_tensors
        dw = w.new_empty(w.shape)
        dstep = step.new_zeros(step.shape, dtype=torch.float32)
        for tile in tiles(w.shape[1], 128):
            ratio = LearnedStep.quotient(w[:, tile], step)
            clipped = ratio.clamp(-8, 7)
            inside = clipped == ratio
            dw[:, tile] = torch.where(inside, dy[:, tile], 0)
            slope = torch.where(inside, clipped.round() - clipped, clipped)
            dstep += (dy[:, tile].float() * slope.float()).sum(1)
        return dw, dstep.to(step.dtype)


def learned_step_op(candidate):
    def like(w, step):
        step = step[:, None]
        ratio = (w / step).detach()
        clipped = ratio.clamp(-8, 7)
        # Zero in value; its gradient is that of step * (w / step) with the outer step held.
        through = (w - w.detach()) - clipped * (step - step.detach())
        return clipped.round() * step + through * (clipped == ratio)

    return Op(candidate, like, "(n,d),positive(n)", [{"n": 16, "d": 128}, {"n": 64, "d": 200}])


@correct
def learned_step_per_channel():
    return learned_step_op(LearnedStep.apply)


@faulty
def learned_step_range_tested_after_rounding():
    """Backward tests the rounded code, so weights up to half a step outside count as inside."""

    class Kernel(LearnedStep):
        @staticmethod
        def backward(ctx, dy):
            ratio = LearnedStep.quotient(*ctx.saved_tensors)
            codes = ratio.round()
            inside = (codes >= -8) & (codes <= 7)
            slope = torch.where(inside, codes - ratio, codes.clamp(-8, 7)).float()
            return narrow(dy.dtype, torch.where(inside, dy, 0), (dy.float() * slope).sum(1))

    return learned_step_op(Kernel.apply)


@correct
def binary_weights_with_row_scale():
    class Kernel(Function):
        @staticmethod
        def forward(ctx, w):
            scale = (w.float().abs() / w.shape[1]).sum(1, keepdim=True)
            ctx.save_for_backward(w, scale)
            return torch.where(w >= 0, scale, -scale).to(w.dtype)

        @staticmethod
        def backward(ctx, dy):
            w, scale, g = widen(*ctx.saved_tensors, dy)
            dscale = (torch.where(w >= 0, g, -g) / w.shape[1]).sum(1, keepdim=True)
            return (torch.where(w.abs() <= 1, g, 0) * scale + dscale * w.sign()).to(dy.dtype)

    def like(w):
        signs = 2 * (w >= 0).to(w.dtype) - 1
        return (signs + (w - w.detach()) * (w.abs() <= 1)) * w.abs().mean(1, keepdim=True)

    return Op(Kernel.apply, like, "(n,d)", [{"n": 32, "d": 64}, {"n": 10, "d": 288}])


# Scaled products


class GroupScaled(Function):
    @staticmethod
    def forward(ctx, x, codes, scales):
        ctx.save_for_backward(x, codes, scales)
        acc = x.new_zeros(len(x), len(codes), dtype=torch.float32)
        for group, tile in enumerate(tiles(x.shape[1], GROUP)):
            weight = codes[:, tile].float() * scales[:, group, None].float()
            acc.addmm_(x[:, tile].float(), weight.T)
        return acc.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, codes, scales = ctx.saved_tensors
        g = dy.float()
        dx, dscales = x.new_empty(x.shape), scales.new_empty(scales.shape)
        for group, tile in enumerate(tiles(x.shape[1], GROUP)):
            block = codes[:, tile].float()
            dx[:, tile] = g @ (block * scales[:, group, None].float())
            dscales[:, group] = ((g.T @ x[:, tile].float()) * block).sum(1)
        return dx, None, dscales


def group_scaled_op(candidate):
    return Op(
        candidate,
        lambda x, codes, scales: x @ (codes * scales.repeat_interleave(GROUP, 1)).T,
        "(m,32*k),constant(n,32*k),positive(n,k)",
        [{"m": 16, "n": 32, "k": 2}, {"m": 48, "n": 64, "k": 4}],
    )


@correct
def group_scaled_matmul():
    return group_scaled_op(GroupScaled.apply)


@faulty
def group_scaled_split_k_drops_remainder():
    """Long rows are split four ways by floor division, which leaves out the last groups."""

    class Kernel(GroupScaled):
        @staticmethod
        def forward(ctx, x, codes, scales):
            ctx.save_for_backward(x, codes, scales)
            groups = scales.shape[1]
            splits = 4 if groups >= 16 else 1
            span = groups // splits * GROUP
            weight = codes.float() * scales.float().repeat_interleave(GROUP, 1)
            partial = x.new_empty(splits, len(x), len(codes), dtype=torch.float32)
            for split in range(splits):
                part = slice(split * span, (split + 1) * span)
                partial[split] = x[:, part].float() @ weight[:, part].T
            return partial.sum(0).to(x.dtype)

    return group_scaled_op(Kernel.apply)


class RowColumnScaled(Function):
    @staticmethod
    def product(a, b):
        (m, k), n = a.shape, b.shape[1]
        acc = a.new_zeros(m, n, dtype=torch.float32)
        for tile in tiles(k, 128):
            acc += load(a, slice(0, m), tile) @ load(b, tile, slice(0, n))
        return acc

    @staticmethod
    def forward(ctx, a, b, row_scale, column_scale):
        ctx.save_for_backward(a, b, row_scale, column_scale)
        acc = RowColumnScaled.product(a, b)
        return (acc * row_scale.float()[:, None] * column_scale.float()).to(a.dtype)

    @staticmethod
    def backward(ctx, dy):
        a, b, row_scale, column_scale = ctx.saved_tensors
        product = RowColumnScaled.product
        acc, row_scale = product(a, b), row_scale.float()[:, None]
        g = dy.float() * column_scale.float()
        dacc = g * row_scale
        dcolumn = (dy.float() * (acc * row_scale)).sum(0)
        return narrow(dy.dtype, product(dacc, b.T), product(a.T, dacc), (g * acc).sum(1), dcolumn)


def row_column_scaled_op(candidate):
    return Op(
        candidate,
        lambda a, b, row_scale, column_scale: (a @ b) * row_scale[:, None] * column_scale,
        "(m,k),(k,n),positive(m),positive(n)",
        [{"m": 32, "k": 128, "n": 32}, {"m": 50, "k": 200, "n": 70}],
    )


@correct
def row_and_column_scaled_matmul():
    return row_column_scaled_op(RowColumnScaled.apply)


@faulty
def scaled_matmul_scales_read_as_dense():
    """The epilogue is given no stride for the row scales and reads them as adjacent."""

    class Kernel(RowColumnScaled):
        @staticmethod
        def forward(ctx, a, b, row_scale, column_scale):
            ctx.save_for_backward(a, b, row_scale, column_scale)
            per_row = row_scale.as_strided((len(a), 1), (1, 1)).float()
            return (RowColumnScaled.product(a, b) * per_row * column_scale.float()).to(a.dtype)

    return row_column_scaled_op(Kernel.apply)


# Bias, GELU and residual in one pass


def normal_cdf(z):
    # Unlike 1 + erf, erfc keeps its digits in the negative tail.
    return 0.5 * torch.erfc(-z * math.sqrt(0.5))


def gelu_slope(z):
    return normal_cdf(z) + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


class BiasGeluResidual(Function):
    @staticmethod
    def forward(ctx, x, bias, residual):
        ctx.save_for_backward(x, bias)
        z = x.float() + bias.float()
        return (z * normal_cdf(z) + residual.float()).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, bias = ctx.saved_tensors
        flat, g, dx = rows(x), rows(dy), x.new_empty(x.shape)
        programs = tiles(len(flat), 32)
        partial = x.new_empty(len(programs), len(bias), dtype=torch.float32)
        for program, tile in enumerate(programs):
            dz = g[tile].float() * gelu_slope(flat[tile].float() + bias.float())
            rows(dx)[tile] = dz
            partial[program] = dz.sum(0)
        return dx, partial.sum(0).to(bias.dtype), dy


def bias_gelu_residual_op(candidate):
    return Op(
        candidate,
        lambda x, bias, residual: F.gelu(x + bias) + residual,
        "(b,t,d),(d),(b,t,d)",
        [{"b": 2, "t": 16, "d": 64}, {"b": 4, "t": 50, "d": 96}],
    )


@correct
def bias_gelu_residual():
    return bias_gelu_residual_op(BiasGeluResidual.apply)


@faulty
def bias_gelu_partial_sums_overwritten():
    """Past 16 tiles a program takes a second one, whose bias sum replaces that of its first."""

    class Kernel(BiasGeluResidual):
        @staticmethod
        def backward(ctx, dy):
            x, bias = ctx.saved_tensors
            flat, g, dx = rows(x), rows(dy), x.new_empty(x.shape)
            partial = x.new_zeros(16, len(bias), dtype=torch.float32)
            for number, tile in enumerate(tiles(len(flat), 32)):
                dz = g[tile].float() * gelu_slope(flat[tile].float() + bias.float())
                rows(dx)[tile] = dz
                partial[number % 16] = dz.sum(0)
            return dx, partial.sum(0).to(bias.dtype), dy

    return bias_gelu_residual_op(Kernel.apply)
