"""Correct convolutions, as tiled kernels, library functions and plain lessons."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tests.collection.registry import correct, op


def _pair(value):
    return tuple(int(v) for v in np.broadcast_to(value, 2))


def _margins(padding, spans):
    """The padding before and after each spatial axis, for a number, a pair or a word."""
    if isinstance(padding, str):
        totals = [span - 1 if padding == "same" else 0 for span in spans]
        return [(total // 2, total - total // 2) for total in totals]
    return [(int(p), int(p)) for p in np.broadcast_to(padding, len(spans))]


@correct
def conv2d_as_an_implicit_matrix_product():
    """Tiles of 96 output pixels gather their own patches, with masked loads for the padding."""

    def plan(x, weight, stride, padding, dilation):
        (sh, sw), (dh, dw) = _pair(stride), _pair(dilation)
        n, _, h, w = x.shape
        spans = dh * (weight.shape[2] - 1) + 1, dw * (weight.shape[3] - 1) + 1
        (top, bottom), (left, right) = _margins(padding, spans)
        grid = n, (h + top + bottom - spans[0]) // sh + 1, (w + left + right - spans[1]) // sw + 1
        c, p, q = np.indices(weight.shape[1:]).reshape(3, -1)
        count, tiles = int(np.prod(grid)), []
        for start in range(0, count, 96):
            pixels = np.arange(start, min(start + 96, count))
            b, i, j = (a[:, None] for a in np.unravel_index(pixels, grid))
            row, column = i * sh - top + p * dh, j * sw - left + q * dw
            inside = (row >= 0) & (row < h) & (column >= 0) & (column < w)
            tiles.append((pixels, b, row.clip(0, h - 1), column.clip(0, w - 1), inside))
        return grid, c, tiles

    def forward(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        images = x.reshape(-1, *x.shape[-3:])
        grid, c, tiles = plan(images, weight, stride, padding, dilation)
        filters = weight.reshape(groups, len(weight) // groups, -1)
        out = np.zeros((int(np.prod(grid)), *filters.shape[:2]), x.dtype)
        for pixels, b, row, column, inside in tiles:
            for group in range(groups):
                at = b, c + group * weight.shape[1], row, column
                out[pixels, group] = np.where(inside, images[at], 0) @ filters[group].T
        out = out.reshape(*grid, -1)
        if bias is not None:
            out += bias
        out = out.transpose(0, 3, 1, 2)
        cache = x, weight, bias is not None, groups, c, tiles
        return out.reshape(x.shape[:-3] + out.shape[1:]), cache

    def backward(g, cache):
        x, weight, has_bias, groups, c, tiles = cache
        images = x.reshape(-1, *x.shape[-3:])
        filters = weight.reshape(groups, len(weight) // groups, -1)
        rows = np.moveaxis(g, -3, -1).reshape(-1, *filters.shape[:2])
        dx, dw = np.zeros(images.shape, x.dtype), np.zeros(filters.shape, x.dtype)
        for pixels, b, row, column, inside in tiles:
            for group in range(groups):
                at = b, c + group * weight.shape[1], row, column
                dw[group] += rows[pixels, group].T @ np.where(inside, images[at], 0)
                np.add.at(dx, at, np.where(inside, rows[pixels, group] @ filters[group], 0))
        grads = dx.reshape(x.shape), dw.reshape(weight.shape)
        return (*grads, rows.sum(0).ravel()) if has_bias else grads

    return op(forward, backward, like="conv2d")


@correct
def causal_depthwise_conv_fused_with_silu():
    """A four-tap causal filter per channel in chunks with a halo, in single precision."""

    def reference(x, weight, bias):
        functional = torch.nn.functional
        padded = functional.pad(x, (3, 0))
        return functional.silu(functional.conv1d(padded, weight[:, None], bias, groups=len(bias)))

    def chunks(x, weight, bias):
        halo = np.zeros((*x.shape[:2], 3), x.dtype)
        for start in range(0, x.shape[2], 64):
            shared = np.concatenate([halo, x[:, :, start : start + 64]], axis=2)
            width = shared.shape[2] - 3
            z = bias[:, None]
            for tap in range(4):
                z = z + weight[:, tap, None] * shared[:, :, tap : tap + width]
            yield start, width, shared, z
            halo = shared[:, :, -3:]

    def logistic(z):
        return np.exp(np.minimum(z, 0)) / (1 + np.exp(-np.abs(z)))

    def forward(x, weight, bias):
        parts = [z * logistic(z) for *_, z in chunks(x, weight, bias)]
        return np.concatenate(parts, axis=2), (x, weight, bias)

    def backward(g, cache):
        x, weight, bias = cache
        dx = np.zeros((*x.shape[:2], x.shape[2] + 3), x.dtype)
        dw, db = np.zeros_like(weight), np.zeros_like(bias)
        for start, width, shared, z in chunks(x, weight, bias):
            dz = g[:, :, start : start + width] * logistic(z) * (1 + z * logistic(-z))
            db += dz.sum((0, 2))
            for tap in range(4):
                dw[:, tap] += (dz * shared[:, :, tap : tap + width]).sum((0, 2))
                dx[:, :, start + tap : start + tap + width] += dz * weight[:, tap, None]
        return dx[:, :, 3:], dw, db

    shapes = "(n,c,w),(c,4),(c)->(n,c,w)"
    return op(forward, backward, like=reference, shapes=shapes, dtype="float32")


@correct
def conv2d_from_window_views_and_einsum():
    """A grouped, dilated convolution over a view of windows, with or without a batch axis."""

    def forward(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        (sh, sw), (dh, dw) = _pair(stride), _pair(dilation)
        spans = dh * (weight.shape[2] - 1) + 1, dw * (weight.shape[3] - 1) + 1
        margins = _margins(padding, spans)
        grouped = x.reshape(-1, groups, weight.shape[1], *x.shape[-2:])
        padded = np.pad(grouped, [(0, 0)] * 3 + margins)
        windows = sliding_window_view(padded, spans, axis=(3, 4))[..., ::sh, ::sw, ::dh, ::dw]
        filters = weight.reshape(groups, -1, *weight.shape[1:])
        out = np.einsum("ngihwpq,goipq->ngohw", windows, filters)
        out = out.reshape(*x.shape[:-3], len(weight), *out.shape[-2:])
        if bias is not None:
            out = out + bias[:, None, None]
        return out, (x.shape, padded.shape, windows, filters, bias, margins, (sh, sw, dh, dw))

    def backward(g, cache):
        shape, padded_shape, windows, filters, bias, margins, (sh, sw, dh, dw) = cache
        rows, columns = g.shape[-2:]
        g = g.reshape(-1, *filters.shape[:2], rows, columns)
        d_padded = np.zeros(padded_shape, g.dtype)
        for p, q in np.ndindex(filters.shape[-2:]):
            reached = d_padded[..., p * dh :: sh, q * dw :: sw][..., :rows, :columns]
            reached += np.einsum("ngohw,goi->ngihw", g, filters[..., p, q])
        (top, _), (left, _) = margins
        dx = d_padded[..., top : top + shape[-2], left : left + shape[-1]].reshape(shape)
        d_weight = np.einsum("ngohw,ngihwpq->goipq", g, windows).reshape(-1, *filters.shape[2:])
        return (dx, d_weight) if bias is None else (dx, d_weight, g.sum((0, 3, 4)).ravel())

    return op(forward, backward, like="conv2d")


@correct
def transposed_conv1d_scatters_each_tap():
    """A transposed convolution of stride two, whose backward gathers what the forward spread."""

    def reference(x, weight, bias):
        return torch.nn.functional.conv_transpose1d(x, weight, bias, stride=2)

    def forward(x, weight, bias):
        reach, taps = 2 * x.shape[-1] - 1, weight.shape[-1]
        out = np.zeros((*x.shape[:-2], len(bias), reach + taps - 1), x.dtype)
        for tap in range(taps):
            out[..., tap : tap + reach : 2] += weight[..., tap].T @ x
        return out + bias[:, None], (x, weight)

    def backward(g, cache):
        x, weight = cache
        batch = g.reshape(-1, *g.shape[-2:])
        windows = sliding_window_view(batch, weight.shape[-1], axis=-1)[:, :, ::2]
        dx = np.einsum("nowq,ioq->niw", windows, weight).reshape(x.shape)
        dw = np.einsum("nowq,niw->ioq", windows, x.reshape(-1, *x.shape[-2:]))
        return dx, dw, batch.sum((0, 2))

    return op(forward, backward, like=reference, shapes="(n,i,w),(i,o,q),(o)")


@correct
def conv2d_slides_a_patch_in_loops():
    """A convolution with one whole number each for stride and padding, a patch at a time."""

    def forward(x, weight, bias, stride=1, pad=0):
        n, _, height, width = x.shape
        filters, _, p, q = weight.shape
        rows = (height + 2 * pad - p) // stride + 1
        columns = (width + 2 * pad - q) // stride + 1
        padded = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)))
        out = np.zeros((n, filters, rows, columns))
        for i in range(rows):
            for j in range(columns):
                patch = padded[:, :, i * stride : i * stride + p, j * stride : j * stride + q]
                out[:, :, i, j] = patch.reshape(n, -1) @ weight.reshape(filters, -1).T + bias
        return out, (padded, weight, stride, pad)

    def backward(g, cache):
        padded, weight, stride, pad = cache
        _, _, p, q = weight.shape
        d_padded, dw = np.zeros(padded.shape), np.zeros(weight.shape)
        for i in range(g.shape[2]):
            for j in range(g.shape[3]):
                down, across = slice(i * stride, i * stride + p), slice(j * stride, j * stride + q)
                d_padded[:, :, down, across] += np.tensordot(g[:, :, i, j], weight, 1)
                dw += np.tensordot(g[:, :, i, j].T, padded[:, :, down, across], 1)
        dx = d_padded[:, :, pad : padded.shape[2] - pad, pad : padded.shape[3] - pad]
        return dx, dw, g.sum(axis=(0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def conv1d_from_correlate_and_convolve():
    """A valid correlation for each pair of channels, and a full convolution on the way back."""

    def forward(x, weight, bias):
        n, channels, width = x.shape
        filters, _, taps = weight.shape
        out = np.zeros((n, filters, width - taps + 1))
        for b in range(n):
            for o in range(filters):
                out[b, o] = bias[o]
                for c in range(channels):
                    out[b, o] += np.correlate(x[b, c], weight[o, c], "valid")
        return out, (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dw, db = np.zeros(x.shape), np.zeros(weight.shape), np.zeros(len(weight))
        for b in range(len(x)):
            for o in range(len(weight)):
                db[o] += g[b, o].sum()
                for c in range(x.shape[1]):
                    dx[b, c] += np.convolve(g[b, o], weight[o, c], "full")
                    dw[o, c] += np.correlate(x[b, c], g[b, o], "valid")
        return dx, dw, db

    return op(forward, backward, like="conv1d")
