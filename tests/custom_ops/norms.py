"""RMS, layer, group and L2 norms. A faulty kernel overrides one step of a sound one."""

import torch
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_float32

EPS = 1e-5
ROWS = [{"n": 4, "f": 64}, {"n": 128, "f": 256}]


def blocks(length, width):
    return [slice(start, min(start + width, length)) for start in range(0, length, width)]


def values(*shape, mean=0.0, std=0.3):
    generator = torch.Generator().manual_seed(sum(shape) + int(100 * (mean + std)))
    return mean + std * torch.randn(shape, generator=generator)


class Layer(nn.Module):
    """Calls a function on the inputs followed by the parameters."""

    def __init__(self, function, **parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            self.register_parameter(name, nn.Parameter(value.clone()))

    def forward(self, *inputs):
        return self.function(*inputs, *self.parameters())


def layer_op(kernel, like, shapes, usual, **parameters):
    return Op(Layer(kernel.apply, **parameters), Layer(like, **parameters), shapes, usual)


def rms_like(x, w):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * w


class RMSNorm(Function):
    """Each program takes 64 rows and leaves a partial weight gradient."""

    @staticmethod
    def reduce(partials, rows):
        return partials.sum(0)

    @classmethod
    def forward(cls, ctx, x, w):
        y = x.new_empty(x.shape)
        rstd = torch.empty(len(x), 1, dtype=torch.float32)
        for rows in blocks(len(x), 64):
            tile = x[rows].float()
            rstd[rows] = torch.rsqrt((tile * tile).sum(1, keepdim=True) / x.shape[1] + EPS)
            y[rows] = tile * rstd[rows] * w.float()
        ctx.save_for_backward(x, w, rstd)
        return y

    @classmethod
    def backward(cls, ctx, dy):
        x, w, rstd = ctx.saved_tensors
        programs = blocks(len(x), 64)
        dx, partials = x.new_empty(x.shape), rstd.new_empty(len(programs), len(w))
        for pid, rows in enumerate(programs):
            xhat, g = x[rows].float() * rstd[rows], dy[rows].float()
            partials[pid] = (g * xhat).sum(0)
            g = g * w.float()
            dx[rows] = (g - xhat * (g * xhat).mean(1, keepdim=True)) * rstd[rows]
        return dx, cls.reduce(partials, len(x)).to(w.dtype)


@correct
def rms_norm_row_blocks():
    return Op(RMSNorm.apply, rms_like, "(n,f),(f)", ROWS)


@faulty
def rms_norm_last_partial_lost():
    """The weight gradient sums rows // 64 partials, losing a short last block."""

    class Kernel(RMSNorm):
        @staticmethod
        def reduce(partials, rows):
            return partials[: max(1, rows // 64)].sum(0)

    return Op(Kernel.apply, rms_like, "(n,f),(f)", ROWS)


class OffsetRMSNorm(Function):
    """Scales by 1 + w, after rounding the normalised values to the input dtype."""

    @staticmethod
    def backward_gain(w):
        return 1 + w

    @classmethod
    def forward(cls, ctx, x, w):
        rstd = (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()
        xhat = (x * rstd).to(x.dtype)
        ctx.save_for_backward(xhat, w, rstd)
        return xhat * (1 + w)

    @classmethod
    def backward(cls, ctx, dy):
        xhat, w, rstd = ctx.saved_tensors
        dx = dw = None
        if ctx.needs_input_grad[0]:
            g = (dy * cls.backward_gain(w)).float()
            dx = (rstd * (g - xhat * (g * xhat).mean(-1, keepdim=True))).to(dy.dtype)
        if ctx.needs_input_grad[1]:
            dw = (dy * xhat).sum((0, 1))
        return dx, dw


def offset_rms_op(kernel):
    usual = [{"b": 2, "t": 8}, {"b": 3, "t": 41}]
    return layer_op(kernel, lambda x, w: rms_like(x, 1 + w), "(b,t,48)", usual, weight=values(48))


@correct
def offset_rms_module():
    return offset_rms_op(OffsetRMSNorm)


@faulty
def offset_rms_module_gain_without_one():
    """The input gradient uses w where the forward pass used 1 + w."""

    class Kernel(OffsetRMSNorm):
        @staticmethod
        def backward_gain(w):
            return w

    return offset_rms_op(Kernel)


def layer_like(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return rms_like(centred, w) + b


class LayerNorm(Function):
    """Merges the moments of blocks of 128 columns, taken about the first element."""

    @staticmethod
    def count(tile, seen):
        return tile.shape[1]

    @classmethod
    def moments(cls, x):
        pivot = x[:, :1]
        mean, m2, seen = torch.zeros_like(pivot), torch.zeros_like(pivot), 0
        for cols in blocks(x.shape[1], 128):
            tile = x[:, cols] - pivot
            k, local = cls.count(tile, seen), tile.mean(1, keepdim=True)
            delta = local - mean
            m2 += (tile - local).square().sum(1, keepdim=True)
            m2 += delta.square() * (seen * k / (seen + k))
            mean += delta * (k / (seen + k))
            seen += k
        return pivot + mean, m2 / x.shape[1]

    @classmethod
    def forward(cls, ctx, x, w, b):
        mean, var = cls.moments(x.float())
        rstd = (var + EPS).rsqrt()
        ctx.save_for_backward(x, w, mean, rstd)
        return ((x.float() - mean) * rstd * w + b).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, w, mean, rstd = ctx.saved_tensors
        xhat, dy = (x.float() - mean) * rstd, dy.float()
        g = dy * w
        dx = (g - (xhat * (g * xhat).mean(1, keepdim=True) + g.mean(1, keepdim=True))) * rstd
        return tuple(t.to(x.dtype) for t in (dx, (dy * xhat).sum(0), dy.sum(0)))


@correct
def layer_norm_welford():
    return Op(LayerNorm.apply, layer_like, "(n,f),(f),(f)", ROWS)


@faulty
def layer_norm_tail_counted_in_full():
    """A short last block is merged into the moments with the weight of a full one."""

    class Kernel(LayerNorm):
        @staticmethod
        def count(tile, seen):
            return 128 if seen else tile.shape[1]

    return Op(Kernel.apply, layer_like, "(n,f),(f),(f)", ROWS)


@faulty_in_float32
def layer_norm_one_pass_variance():
    """The variance is E[x^2] - E[x]^2, which cancels, though less than half precision rounds."""

    class Kernel(LayerNorm):
        @classmethod
        def moments(cls, x):
            mean = x.mean(1, keepdim=True)
            return mean, (x * x).mean(1, keepdim=True) - mean * mean

    return Op(Kernel.apply, layer_like, "(n,f),(f),(f)", ROWS)


@correct
def layer_norm_mean_in_half():
    """The mean is saved in the input dtype, as any intermediate of the formula may be."""

    class Kernel(LayerNorm):
        @classmethod
        def forward(cls, ctx, x, w, b):
            y = super().forward(ctx, x, w, b)
            mean, var = cls.moments(x.float())
            ctx.save_for_backward(x, w, mean.to(x.dtype), (var + EPS).rsqrt())
            return y

    return Op(Kernel.apply, layer_like, "(n,f),(f),(f)", ROWS)


class EagerLayerNorm(Function):
    """Float32 statistics, with everything after them stored in the input dtype."""

    @staticmethod
    def forward(ctx, x, w, b):
        var, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        std = (var + EPS).sqrt()
        xhat = ((x - mean) / std).to(x.dtype)
        ctx.save_for_backward(xhat, w, std.to(x.dtype))
        return xhat * w + b

    @staticmethod
    def backward(ctx, dy):
        xhat, w, std = ctx.saved_tensors
        g = dy * w
        dx = g - g.mean(-1, keepdim=True) - xhat * (g * xhat).mean(-1, keepdim=True)
        return dx / std, (dy * xhat).sum(0), dy.sum(0)


@correct
def layer_norm_eager_module():
    affine = {"weight": values(40, mean=1.0), "bias": values(40)}
    return layer_op(EagerLayerNorm, layer_like, "(n,40)", [{"n": 8}, {"n": 50}], **affine)


class GroupNorm(Function):
    """Three groups. The backward pass starts from sums by channel and recomputes rstd."""

    backward_eps = EPS

    @classmethod
    def forward(cls, ctx, x, w, b):
        groups = x.float().reshape(len(x), 3, -1)
        var, mean = torch.var_mean(groups, 2, correction=0, keepdim=True)
        ctx.save_for_backward(x, w, mean, var)
        xhat = ((groups - mean) * (var + EPS).rsqrt()).reshape(x.shape)
        return (xhat * w[:, None] + b[:, None]).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, w, mean, var = ctx.saved_tensors
        shape = (len(x), 3, -1, x.shape[2])
        rstd = (var + cls.backward_eps).rsqrt()[..., None]
        xhat = (x.float().reshape(shape) - mean[..., None]) * rstd
        dy, gain = dy.float().reshape(shape), w.float().reshape(3, -1, 1)
        ds, db = (dy * xhat).sum(3, keepdim=True), dy.sum(3, keepdim=True)
        c1, c2 = ((s * gain).mean(2, keepdim=True) / x.shape[2] for s in (ds, db))
        dx = ((dy * gain - xhat * c1 - c2) * rstd).reshape(x.shape)
        return tuple(t.to(x.dtype) for t in (dx, ds.sum(0).flatten(), db.sum(0).flatten()))


def group_op(kernel):
    def like(x, w, b):
        xhat = layer_like(x.reshape(len(x), 3, -1), 1, 0).reshape(x.shape)
        return xhat * w[:, None] + b[:, None]

    usual = [{"n": 2, "l": 16}, {"n": 4, "l": 49}]
    return layer_op(kernel, like, "(n,12,l)", usual, weight=values(12, mean=1.0), bias=values(12))


@correct
def group_norm_module():
    return group_op(GroupNorm)


@faulty
def group_norm_module_other_eps():
    """The backward pass recomputes rstd with a default eps of 1e-6 instead of 1e-5."""

    class Kernel(GroupNorm):
        backward_eps = 1e-6

    return group_op(Kernel)


class AddRMSNorm(Function):
    """Returns the norm and the new residual stream, which is kept in float32 for backward."""

    @staticmethod
    def distribute(through_norm, dstream):
        return through_norm + dstream, through_norm + dstream

    @classmethod
    def forward(cls, ctx, x, residual, w):
        stream = x.float() + residual.float()
        rstd = (stream.square().mean(-1, keepdim=True) + EPS).rsqrt()
        ctx.save_for_backward(stream, w, rstd)
        return (stream * rstd * w).to(x.dtype), stream.to(x.dtype, copy=True)

    @classmethod
    def backward(cls, ctx, dy, dstream):
        stream, w, rstd = ctx.saved_tensors
        xhat, g = stream * rstd, dy.float() * w
        through_norm = rstd * (g - xhat * (g * xhat).mean(-1, keepdim=True))
        grads = (*cls.distribute(through_norm, dstream), (dy * xhat).sum(0))
        return tuple(t.to(w.dtype) for t in grads)


def add_rms_like(x, residual, w):
    return rms_like(x + residual, w), x + residual


@correct
def fused_add_rms_norm():
    return Op(AddRMSNorm.apply, add_rms_like, "(n,f),(n,f),(f)", ROWS)


@faulty
def fused_add_rms_norm_stream_skips_x():
    """The gradient of the second output reaches the residual but not x."""

    class Kernel(AddRMSNorm):
        @staticmethod
        def distribute(through_norm, dstream):
            return through_norm, through_norm + dstream

    return Op(Kernel.apply, add_rms_like, "(n,f),(n,f),(f)", ROWS)


class L2Norm(Function):
    @staticmethod
    def gradient_buffer(dy):
        return dy.new_empty(dy.shape)

    @classmethod
    def forward(cls, ctx, x):
        parts = [x[:, c].float().square().sum(1, keepdim=True) for c in blocks(x.shape[1], 256)]
        inverse = (torch.stack(parts).sum(0) + 1e-6).rsqrt()
        ctx.save_for_backward(x, inverse)
        return (x * inverse).to(x.dtype)

    @classmethod
    def backward(cls, ctx, dy):
        x, inverse = ctx.saved_tensors
        y, dx = x * inverse, cls.gradient_buffer(dy)
        dot = (dy * y).sum(1, keepdim=True)
        for cols in blocks(x.shape[1], 256):
            dx[:, cols] = (dy[:, cols] - dot * y[:, cols]) * inverse
        return dx


def l2_like(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


@correct
def l2_norm_split():
    return Op(L2Norm.apply, l2_like, "(n,f)", ROWS)


@faulty
def l2_norm_overwrites_upstream():
    """The result is written over the upstream gradient, which other nodes may still need."""

    class Kernel(L2Norm):
        @staticmethod
        def gradient_buffer(dy):
            return dy.contiguous().data

    return Op(Kernel.apply, l2_like, "(n,f)", ROWS)
