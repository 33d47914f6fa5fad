"""Patches, convolutions, pooling, upsampling and windows, written as kernels are."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function

from tests.custom_ops import Op, correct, faulty, faulty_in_half


def _tiles(size, tile):
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def _taps(padded, stride):
    """The nine views of a padded image that a 3 by 3 kernel's taps see."""
    height, width = padded.shape[2] - 2, padded.shape[3] - 2
    for i, j in itertools.product(range(3), repeat=2):
        yield i, j, padded[:, :, i : i + height : stride, j : j + width : stride]


def _zeros_with_border(shape):
    return torch.zeros(*shape[:2], shape[2] + 2, shape[3] + 2, dtype=torch.float32)


def _pad_to_patches(x):
    return F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))


class _Patches(Function):
    @staticmethod
    def rows(x):
        patches = _pad_to_patches(x).unfold(2, 4, 4).unfold(3, 4, 4)
        return patches.permute(0, 2, 3, 1, 4, 5).reshape(-1, 48).float()

    @staticmethod
    def forward(ctx, x, weight, bias, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        out = torch.addmm(bias.float(), _Patches.rows(x), weight.flatten(1).float().T)
        return out.view(len(x), -1, len(bias)).to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        batch, _, height, width = x.shape
        g = dy.reshape(-1, len(weight)).float()
        dx = None
        if ctx.needs_input_grad[0]:
            down, across = -(-height // 4), -(-width // 4)
            dx = (g @ weight.flatten(1).float()).view(batch, down, across, 3, 4, 4)
            dx = dx.permute(0, 3, 1, 4, 2, 5).reshape(batch, 3, 4 * down, 4 * across)
            dx = dx[:, :, :height, :width].to(x.dtype)
        if ctx.flaw == "border":
            x = F.pad(x, (0, -width % 4, 0, -height % 4), mode="replicate")
        rows = _Patches.rows(x)
        dw = torch.zeros(len(weight), 48, dtype=torch.float32)
        for t in _tiles(len(g), 512):
            dw.addmm_(g[t].T, rows[t])
        return dx, dw.view(weight.shape).to(weight.dtype), g.sum(0).to(weight.dtype), None


class _PatchEmbedding(nn.Module):
    def __init__(self, embed):
        super().__init__()
        generator = torch.Generator().manual_seed(5)
        self.weight = nn.Parameter(torch.randn(20, 3, 4, 4, generator=generator) / 7)
        self.bias = nn.Parameter(torch.randn(20, generator=generator) / 7)
        self.embed = embed

    def forward(self, x):
        return self.embed(x, self.weight, self.bias)


def _patch_embedding(flaw=None):
    def like(x, weight, bias):
        return F.conv2d(_pad_to_patches(x), weight, bias, stride=4).flatten(2).transpose(1, 2)

    return Op(
        _PatchEmbedding(lambda x, weight, bias: _Patches.apply(x, weight, bias, flaw)),
        _PatchEmbedding(like),
        "(b,3,h,w)",
        [{"b": 2, "h": 16, "w": 16}, {"b": 1, "h": 32, "w": 48}],
    )


@correct
def patch_embedding_module():
    return _patch_embedding()


@faulty
def patch_embedding_clamps_border_loads():
    """The weight gradient repeats the edge pixels of ragged patches, which the forward zeroes."""
    return _patch_embedding("border")


class _Depthwise(Function):
    @staticmethod
    def forward(ctx, x, weight, flaw):
        ctx.save_for_backward(x, weight)
        ctx.flaw = flaw
        out = 0
        for i, j, tap in _taps(F.pad(x.float(), (1, 1, 1, 1)), 2):
            out = out + tap * weight[:, i, j, None, None].float()
        return out.to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        g = dy.float()
        dx = dw = None
        if ctx.needs_input_grad[0]:
            padded = _zeros_with_border(x.shape)
            for i, j, tap in _taps(padded, 2):
                tap += g * weight[:, i, j, None, None].float()
            dx = padded[:, :, 1:-1, 1:-1].to(x.dtype)
        if ctx.needs_input_grad[1]:
            dw = weight.new_empty(weight.shape)
            images = slice(32 if ctx.flaw == "grid" else None)
            for i, j, tap in _taps(F.pad(x.float(), (1, 1, 1, 1)), 2):
                dw[:, i, j] = (tap[images] * g[images]).sum((0, 2, 3))
        return dx, dw, None


def _depthwise(flaw=None):
    return Op(
        lambda x, weight: _Depthwise.apply(x, weight, flaw),
        lambda x, weight: F.conv2d(x, weight[:, None], stride=2, padding=1, groups=len(weight)),
        "(b,c,h,w),(c,3,3)",
        [{"b": 2, "c": 8, "h": 14, "w": 14}, {"b": 4, "c": 3, "h": 7, "w": 9}],
    )


@correct
def strided_depthwise_by_taps():
    return _depthwise()


@faulty
def strided_depthwise_caps_its_grid():
    """The weight gradient's grid is capped at 32 images and never loops over the rest."""
    return _depthwise("grid")


class _AdaptiveAverage(Function):
    @staticmethod
    def bins(height, width):
        for i, j in itertools.product(range(3), repeat=2):
            rows = slice(i * height // 3, -(-(i + 1) * height // 3))
            columns = slice(j * width // 3, -(-(j + 1) * width // 3))
            yield i, j, rows, columns, (rows.stop - rows.start) * (columns.stop - columns.start)

    @staticmethod
    def forward(ctx, x, flaw):
        ctx.shape, ctx.flaw = x.shape, flaw
        out = x.new_empty(*x.shape[:2], 3, 3)
        for i, j, rows, columns, area in _AdaptiveAverage.bins(*x.shape[2:]):
            # Dividing first keeps the sum within the inputs' range.
            out[:, :, i, j] = (x[:, :, rows, columns].float() / area).sum((2, 3))
        return out

    @staticmethod
    def backward(ctx, dy):
        dx = torch.zeros(ctx.shape, dtype=torch.float32)
        for i, j, rows, columns, area in _AdaptiveAverage.bins(*ctx.shape[2:]):
            share = dy[:, :, i, j, None, None].float() / area
            if ctx.flaw == "store":
                dx[:, :, rows, columns] = share
            else:
                dx[:, :, rows, columns] += share
        return dx.to(dy.dtype), None


def _adaptive_average(flaw=None):
    return Op(
        lambda x: _AdaptiveAverage.apply(x, flaw),
        lambda x: F.adaptive_avg_pool2d(x, 3),
        "(b,c,h,w)",
        [{"b": 2, "c": 4, "h": 12, "w": 12}, {"b": 1, "c": 8, "h": 24, "w": 18}],
    )


@correct
def adaptive_average_pool_by_bins():
    return _adaptive_average()


@faulty
def adaptive_average_pool_overwrites_overlaps():
    """The backward stores instead of adding, which is wrong where uneven bins overlap."""
    return _adaptive_average("store")


class _MaxPool(Function):
    @staticmethod
    def forward(ctx, x, flaw):
        taps = _taps(F.pad(x, (1, 1, 1, 1), value=-torch.inf), 2)
        best = next(taps)[2].clone()
        winners = torch.ones(best.shape, dtype=torch.int16)
        for i, j, tap in taps:
            bit = 1 << (3 * i + j)
            if flaw == "ties":
                winners = torch.where(tap == best, winners | bit, winners)
            # A strict comparison gives a tie to the first tap, as torch does.
            winners = winners.masked_fill(tap > best, bit)
            best = torch.maximum(best, tap)
        ctx.save_for_backward(winners)
        ctx.shape = x.shape
        return best

    @staticmethod
    def backward(ctx, dy):
        (winners,) = ctx.saved_tensors
        padded = _zeros_with_border(ctx.shape)
        for i, j, tap in _taps(padded, 2):
            tap += torch.where(winners & (1 << (3 * i + j)) != 0, dy, 0)
        return padded[:, :, 1:-1, 1:-1].to(dy.dtype), None


def _max_pool(flaw=None):
    return Op(
        lambda x: _MaxPool.apply(x, flaw),
        lambda x: F.max_pool2d(x, 3, stride=2, padding=1),
        "(b,c,h,w)",
        [{"b": 2, "c": 4, "h": 8, "w": 8}, {"b": 1, "c": 3, "h": 15, "w": 12}],
    )


@correct
def max_pool_with_winner_bits():
    return _max_pool()


@faulty
def max_pool_pays_every_tied_winner():
    """Every entry that ties for a window's maximum gets the whole of its gradient."""
    return _max_pool("ties")


class _Bilinear(Function):
    """Doubles the height and the width, one axis after the other."""

    @staticmethod
    def sources(size, dtype):
        position = ((torch.arange(2 * size).to(dtype) + 0.5) / 2 - 0.5).clamp_min(0).float()
        low = position.long().clamp_max(size - 1)
        return low, (low + 1).clamp_max(size - 1), position - low

    @staticmethod
    def forward(ctx, x, flaw):
        ctx.position_dtype = x.dtype if flaw == "half" else torch.float32
        for _ in range(2):
            low, high, part = _Bilinear.sources(x.shape[3], ctx.position_dtype)
            # The image between the two passes is stored in the input dtype.
            x = (x[..., low] * (1 - part) + x[..., high] * part).to(x.dtype).transpose(2, 3)
        return x.contiguous()

    @staticmethod
    def backward(ctx, dy):
        g = dy.float()
        for _ in range(2):
            size = g.shape[3] // 2
            low, high, part = _Bilinear.sources(size, ctx.position_dtype)
            total = g.new_zeros(*g.shape[:3], size)
            g = total.index_add_(3, low, g * (1 - part)).index_add_(3, high, g * part).mT
        return g.to(dy.dtype), None


def _bilinear(flaw=None):
    return Op(
        lambda x: _Bilinear.apply(x, flaw),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=False),
        "(b,c,h,w)",
        [{"b": 2, "c": 3, "h": 8, "w": 8}, {"b": 1, "c": 4, "h": 13, "w": 20}],
    )


@correct
def bilinear_upsampling_in_two_passes():
    return _bilinear()


@faulty_in_half
def bilinear_upsampling_with_half_positions():
    """Source positions are computed in the input dtype, which cannot hold them on long axes."""
    return _bilinear("half")


def _windows(x):
    """(b, 4 h, 4 w, d) to (b h w, 16, d)."""
    x = x.unflatten(2, (-1, 4)).unflatten(1, (-1, 4))
    return x.transpose(2, 3).reshape(-1, 16, x.shape[-1])


def _image(windows, shape):
    batch, height, width = shape[:3]
    x = windows.reshape(batch, height // 4, width // 4, 4, 4, -1)
    return x.transpose(2, 3).reshape(batch, height, width, -1)


def _relative_offsets():
    row, column = torch.arange(16) // 4, torch.arange(16) % 4
    return (row[:, None] - row + 3) * 7 + (column[:, None] - column + 3)


class _WindowAttention(Function):
    @staticmethod
    def probabilities(q, k, table):
        return torch.softmax(q * q.shape[-1] ** -0.5 @ k.mT + table[_relative_offsets()], -1)

    @staticmethod
    def forward(ctx, qkv, table, flaw):
        ctx.save_for_backward(qkv, table)
        ctx.flaw = flaw
        q, k, v = _windows(qkv).float().chunk(3, -1)
        out = v.new_empty(v.shape)
        for t in _tiles(len(q), 64):
            p = _WindowAttention.probabilities(q[t], k[t], table.float())
            # Tensor cores take the probabilities in the input dtype.
            out[t] = p.to(qkv.dtype).float() @ v[t]
        return _image(out, qkv.shape).to(qkv.dtype, copy=True)

    @staticmethod
    def backward(ctx, dy):
        qkv, table = ctx.saved_tensors
        q, k, v = _windows(qkv).float().chunk(3, -1)
        g, scale = _windows(dy).float(), q.shape[-1] ** -0.5
        dqkv = qkv.new_empty(len(q), 16, qkv.shape[-1])
        dbias = torch.zeros(16, 16, dtype=torch.float32)
        for t in _tiles(len(q), 64):
            p = _WindowAttention.probabilities(q[t], k[t], table.float())
            dp = g[t] @ v[t].mT
            ds = p * (dp - (p * dp).sum(-1, keepdim=True))
            dqkv[t] = torch.cat([ds @ k[t] * scale, ds.mT @ q[t] * scale, p.mT @ g[t]], -1)
            dbias += ds.sum(0)
        dtable = dbias.new_zeros(49).index_add_(0, _relative_offsets().flatten(), dbias.flatten())
        shape = qkv.shape
        if ctx.flaw == "square":
            shape = (shape[0], shape[2], shape[1])
        return _image(dqkv, shape).reshape(qkv.shape), dtable.to(table.dtype), None


def _window_attention(flaw=None):
    def like(qkv, table):
        q, k, v = _windows(qkv).chunk(3, -1)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + table[_relative_offsets()]
        return _image(scores.softmax(-1) @ v, qkv.shape)

    return Op(
        lambda qkv, table: _WindowAttention.apply(qkv, table, flaw),
        like,
        "(b,4*h,4*w,3*d),(49)",
        [{"b": 2, "h": 2, "w": 2, "d": 16}, {"b": 1, "h": 4, "w": 4, "d": 32}],
        keywords={"sizes": {"d": [16, 32, 64]}},
    )


@correct
def window_attention_with_relative_bias():
    return _window_attention()


@faulty
def window_attention_assumes_square_images():
    """The backward swaps height and width when it puts the windows back together."""
    return _window_attention("square")


class _LayerScale(Function):
    """A residual sum whose branch is scaled by channel and dropped by sample."""

    SURVIVAL = 0.8

    @staticmethod
    def forward(ctx, x, branch, gamma, keep, flaw):
        ctx.save_for_backward(branch, gamma, keep)
        ctx.flaw = flaw
        factor = keep[:, None, None] * (gamma.float() / _LayerScale.SURVIVAL)
        return torch.addcmul(x.float(), branch.float(), factor).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        branch, gamma, keep = ctx.saved_tensors
        g = torch.where(keep[:, None, None], dy.float(), 0) / _LayerScale.SURVIVAL
        dgamma = torch.zeros(gamma.shape, dtype=torch.float32)
        for t in _tiles(g.shape[1], 100):
            dgamma += (g[:, t] * branch[:, t].float()).sum((0, 1))
        dx = dy
        if ctx.flaw == "reuse":
            dx, dbranch = dy.clone(), dy.contiguous().copy_(g * gamma.float())
        else:
            dbranch = (g * gamma.float()).to(branch.dtype)
        return dx, dbranch, dgamma.to(gamma.dtype), None, None


def _layer_scale(flaw=None):
    def like(x, branch, gamma, keep):
        return x + torch.where(keep[:, None, None], gamma * branch, 0) / _LayerScale.SURVIVAL

    return Op(
        lambda x, branch, gamma, keep: _LayerScale.apply(x, branch, gamma, keep, flaw),
        like,
        "(b,l,d),(b,l,d),(d),mask(b)",
        [{"b": 4, "l": 49, "d": 32}, {"b": 2, "l": 197, "d": 48}],
    )


@correct
def layer_scale_with_drop_path():
    return _layer_scale()


@faulty
def layer_scale_reuses_upstream_gradient():
    """The branch's gradient is written over the upstream gradient, which others may still read."""
    return _layer_scale("reuse")
