"""Correct convolutions: implicit products, haloed tiles, strided views and loops."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from tests.collection.registry import correct, op


def pair(option):
    return tuple(int(v) for v in np.broadcast_to(option, 2))


def tiles(size, width):
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


@correct
def convolution_as_an_implicit_matrix_product():
    """A float32 conv2d that gathers each tile of patches by index arithmetic and masked loads."""

    def patch_tiles(x, kernel, grid, stride, padding, dilation):
        channel, p, q = np.indices(kernel).reshape(3, 1, -1)
        for tile in tiles(int(np.prod(grid)), 128):
            image, i, j = np.unravel_index(np.arange(tile.start, tile.stop), grid)
            row = i[:, None] * stride[0] - padding[0] + p * dilation[0]
            column = j[:, None] * stride[1] - padding[1] + q * dilation[1]
            live = (row >= 0) & (row < x.shape[2]) & (column >= 0) & (column < x.shape[3])
            address = np.ravel_multi_index((image[:, None], channel, row, column), x.shape, "clip")
            yield tile, address, live, np.where(live, x.flat[address], 0)

    def forward(x, weight, bias, stride=1, padding=0, dilation=1):
        n, _, height, width = x.shape
        options = pair(stride), pair(padding), pair(dilation)
        spans = zip((height, width), weight.shape[2:], *options)
        grid = (n, *[(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in spans])
        plan, filters = (weight.shape[1:], grid, *options), weight.reshape(len(weight), -1)
        y = np.concatenate([patches @ filters.T + bias for *_, patches in patch_tiles(x, *plan)])
        return y.reshape(*grid, -1).transpose(0, 3, 1, 2), (x, filters, plan)

    def backward(g, cache):
        x, filters, plan = cache
        g = g.transpose(0, 2, 3, 1).reshape(-1, len(filters))
        dx, dw, db = np.zeros(x.size, x.dtype), np.zeros_like(filters), np.zeros_like(g[0])
        for tile, address, live, patches in patch_tiles(x, *plan):
            np.add.at(dx, address[live], (g[tile] @ filters)[live])
            dw += g[tile].T @ patches
            db += g[tile].sum(0)
        return dx.reshape(x.shape), dw.reshape(-1, *plan[0]), db

    return op(forward, backward, like="conv2d", dtype="float32")


@correct
def causal_depthwise_convolution_with_halos():
    """A causal depthwise conv1d of four taps, in tiles that each load a halo of three steps."""

    def reference(x, weight, bias):
        return F.conv1d(F.pad(x, (3, 0)), weight.unsqueeze(1), bias, groups=x.shape[1])

    def forward(x, weight, bias):
        padded, y = np.pad(x, ((0, 0), (0, 0), (3, 0))), np.empty_like(x)
        for tile in tiles(x.shape[2], 32):
            taps = sliding_window_view(padded[..., tile.start : tile.stop + 3], 4, axis=2)
            y[..., tile] = np.einsum("nctk,ck->nct", taps, weight) + bias[:, None]
        return y, (padded, weight)

    def backward(g, cache):
        padded, weight = cache
        ahead = np.pad(g, ((0, 0), (0, 0), (0, 3)))
        dx, dw = np.empty_like(g), np.zeros_like(weight)
        for tile in tiles(g.shape[2], 32):
            halo = slice(tile.start, tile.stop + 3)
            future = sliding_window_view(ahead[..., halo], 4, axis=2)
            past = sliding_window_view(padded[..., halo], 4, axis=2)
            dx[..., tile] = np.einsum("nctk,ck->nct", future, weight[:, ::-1])
            dw += np.einsum("nctk,nct->ck", past, g[..., tile])
        return dx, dw, g.sum((0, 2))

    return op(forward, backward, like=reference, shapes="(n,c,t),(c,4),(c)")


@correct
def grouped_convolution_with_pair_options():
    """Library conv2d with groups, pairs, named paddings and an optional batch axis."""

    def forward(x, weight, bias, stride=1, padding=0, dilation=1, groups=1):
        (sh, sw), (dh, dw) = pair(stride), pair(dilation)
        reach = dh * (weight.shape[2] - 1), dw * (weight.shape[3] - 1)
        if isinstance(padding, str):
            pads = {"same": [(r // 2, r - r // 2) for r in reach], "valid": [(0, 0)] * 2}[padding]
        else:
            pads = [(p, p) for p in pair(padding)]
        grouped = x.reshape(-1, groups, x.shape[-3] // groups, *x.shape[-2:])
        padded = np.pad(grouped, [(0, 0)] * 3 + pads)
        windows = sliding_window_view(padded, (reach[0] + 1, reach[1] + 1), axis=(3, 4))
        windows = windows[..., ::sh, ::sw, ::dh, ::dw]
        filters = weight.reshape(groups, -1, *weight.shape[1:])
        y = np.einsum("ngihwpq,goipq->ngohw", windows, filters)
        y = y.reshape(*x.shape[:-3], -1, *y.shape[-2:]) + bias[:, None, None]
        return y, (windows, filters, padded.shape, x.shape, pads, (sh, sw, dh, dw))

    def backward(g, cache):
        windows, filters, padded_shape, shape, ((top, _), (left, _)), (sh, sw, dh, dw) = cache
        rows, columns = g.shape[-2:]
        g = g.reshape(-1, *filters.shape[:2], rows, columns)
        d_padded = np.zeros(padded_shape, g.dtype)
        for p, q in np.ndindex(filters.shape[-2:]):
            reached = d_padded[..., p * dh :: sh, q * dw :: sw][..., :rows, :columns]
            reached += np.einsum("ngohw,goi->ngihw", g, filters[..., p, q])
        dx = d_padded[..., top : top + shape[-2], left : left + shape[-1]].reshape(shape)
        d_filters = np.einsum("ngohw,ngihwpq->goipq", g, windows)
        return dx, d_filters.reshape(-1, *filters.shape[2:]), g.sum((0, 3, 4)).reshape(-1)

    return op(forward, backward, like="conv2d")


@correct
def transposed_convolution_stamps_each_tap():
    """Library transposed convolution with unequal strides, held to a module."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(8)
        module = torch.nn.ConvTranspose2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 0))

    def forward(x, weight, bias):
        n, _, h, w = x.shape
        canvas = np.zeros((n, 3, 2 * h + 1, w + 1), x.dtype)
        for p, q in np.ndindex(3, 2):
            stamp = np.einsum("nihw,io->nohw", x, weight[..., p, q])
            canvas[..., p : p + 2 * h : 2, q : q + w] += stamp
        return canvas[:, :, 1:-1] + bias[:, None, None], (x, weight)

    def backward(g, cache):
        x, weight = cache
        canvas = np.pad(g, ((0, 0), (0, 0), (1, 1), (0, 0)))
        windows = sliding_window_view(canvas, (3, 2), axis=(2, 3))[:, :, ::2]
        dx = np.einsum("nohwpq,iopq->nihw", windows, weight)
        return dx, np.einsum("nihw,nohwpq->iopq", x, windows), g.sum((0, 2, 3))

    return op(forward, backward, like=module, shapes="(n,2,h,w)")


@correct
def convolution_slides_over_every_position():
    """A learner's conv2d with a whole-number stride and pad, one output position at a time."""

    def forward(x, weight, bias, stride=1, pad=0):
        n, _, h, w = x.shape
        filters, _, kh, kw = weight.shape
        rows, columns = (h + 2 * pad - kh) // stride + 1, (w + 2 * pad - kw) // stride + 1
        padded = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)))
        y = np.zeros((n, filters, rows, columns))
        for i in range(rows):
            for j in range(columns):
                patch = padded[:, :, i * stride : i * stride + kh, j * stride : j * stride + kw]
                y[:, :, i, j] = patch.reshape(n, -1) @ weight.reshape(filters, -1).T + bias
        return y, (padded, weight, stride, pad, h, w)

    def backward(g, cache):
        padded, weight, stride, pad, h, w = cache
        kh, kw = weight.shape[2:]
        dx, dw = np.zeros(padded.shape), np.zeros(weight.shape)
        for i in range(g.shape[2]):
            for j in range(g.shape[3]):
                rows = slice(i * stride, i * stride + kh)
                columns = slice(j * stride, j * stride + kw)
                dx[:, :, rows, columns] += np.tensordot(g[:, :, i, j], weight, 1)
                dw += np.tensordot(g[:, :, i, j].T, padded[:, :, rows, columns], 1)
        return dx[:, :, pad : pad + h, pad : pad + w], dw, g.sum(axis=(0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def signal_convolution_from_correlate_and_convolve():
    """A learner's conv1d with no options or bias, from NumPy's correlate and convolve."""

    def forward(x, weight):
        n, channels, width = x.shape
        filters, _, taps = weight.shape
        y = np.zeros((n, filters, width - taps + 1))
        for i, o, c in np.ndindex(n, filters, channels):
            y[i, o] += np.correlate(x[i, c], weight[o, c], "valid")
        return y, (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dw = np.zeros(x.shape), np.zeros(weight.shape)
        for i, o, c in np.ndindex(len(x), len(weight), x.shape[1]):
            dx[i, c] += np.convolve(g[i, o], weight[o, c], "full")
            dw[o, c] += np.correlate(x[i, c], g[i, o], "valid")
        return dx, dw

    return op(forward, backward, like="conv1d")
