"""Correct convolutions, by loops, gathered patches, shifted products and tiles."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def pair(value):
    first, second = np.broadcast_to(value, 2)
    return int(first), int(second)


def margins(padding, kernel, dilation):
    if isinstance(padding, str):
        totals = [dilation[i] * (kernel[i] - 1) * (padding == "same") for i in range(2)]
        return [(total // 2, total - total // 2) for total in totals]
    return [(amount, amount) for amount in pair(padding)]


@correct
def conv2d_sliding_one_window_at_a_time():
    """A convolution that visits each output position, with stride and padding."""

    def forward(x, weight, bias, stride=1, pad=0):
        n, _, height, width = x.shape
        filters, _, p, q = weight.shape
        down, across = pair(stride)
        (top, bottom), (left, right) = margins(pad, (p, q), (1, 1))
        padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
        rows = (height + top + bottom - p) // down + 1
        columns = (width + left + right - q) // across + 1
        out = np.zeros((n, filters, rows, columns))
        for i in range(rows):
            for j in range(columns):
                window = padded[:, :, i * down : i * down + p, j * across : j * across + q]
                out[:, :, i, j] = window.reshape(n, -1) @ weight.reshape(filters, -1).T + bias
        return out, (padded, weight, down, across, top, left, height, width)

    def backward(g, cache):
        padded, weight, down, across, top, left, height, width = cache
        _, _, p, q = weight.shape
        dpadded, dweight = np.zeros(padded.shape), np.zeros(weight.shape)
        for i in range(g.shape[2]):
            for j in range(g.shape[3]):
                at = np.s_[:, :, i * down : i * down + p, j * across : j * across + q]
                dpadded[at] += np.tensordot(g[:, :, i, j], weight, 1)
                dweight += np.tensordot(g[:, :, i, j].T, padded[at], 1)
        return dpadded[:, :, top : top + height, left : left + width], dweight, g.sum((0, 2, 3))

    return op(forward, backward, like="conv2d")


@correct
def conv2d_by_gathered_patches_with_groups():
    """Every convolution option through one gather, undone by a scatter that adds."""

    def forward(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        stride, dilation, kernel = pair(stride), pair(dilation), weight.shape[2:]
        n, _, height, width = x.shape
        sides = margins(padding, kernel, dilation)
        padded = np.pad(x, [(0, 0), (0, 0), *sides])
        places = []
        for axis in range(2):
            taps = np.arange(kernel[axis]) * dilation[axis]
            starts = np.arange(0, padded.shape[2 + axis] - taps[-1], stride[axis])
            places.append(taps[:, None] + starts)
        at = np.s_[:, :, places[0][:, None, :, None], places[1][None, :, None, :]]
        patches = padded[at]
        columns = patches.reshape(n, groups, weight[0].size, -1)
        filters = weight.reshape(groups, -1, weight[0].size)
        out = (filters @ columns).reshape(n, len(weight), *patches.shape[-2:])
        if bias is not None:
            out = out + bias[:, None, None]
        top, left = sides[0][0], sides[1][0]
        crop = np.s_[:, :, top : top + height, left : left + width]
        return out, (columns, filters, at, crop, padded.shape, weight.shape, bias is not None)

    def backward(g, cache):
        columns, filters, at, crop, padded_shape, weight_shape, biased = cache
        grouped = g.reshape(len(g), *filters.shape[:2], -1)
        dweight = (grouped @ columns.swapaxes(-1, -2)).sum(0).reshape(weight_shape)
        dcolumns = filters.swapaxes(-1, -2) @ grouped
        dpadded = np.zeros(padded_shape)
        np.add.at(dpadded, at, dcolumns.reshape(*padded_shape[:2], *weight_shape[2:], *g.shape[2:]))
        grads = dpadded[crop], dweight
        return (*grads, g.sum((0, 2, 3))) if biased else grads

    return op(forward, backward, like="conv2d")


@correct
def conv2d_channels_last_one_tap_at_a_time():
    """Single precision convolution as one matrix product for each tap of the filter."""

    def taps(kernel, size, stride, dilation):
        for a, b in np.ndindex(*kernel):
            top, left = a * dilation[0], b * dilation[1]
            rows = slice(top, top + (size[0] - 1) * stride[0] + 1, stride[0])
            columns = slice(left, left + (size[1] - 1) * stride[1] + 1, stride[1])
            yield a, b, np.s_[:, rows, columns]

    def forward(x, weight, bias, stride=1, dilation=1):
        stride, dilation, kernel = pair(stride), pair(dilation), weight.shape[2:]
        image = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        size = [
            (x.shape[2 + i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in range(2)
        ]
        out = np.zeros((len(x), *size, len(weight)), x.dtype)
        for a, b, at in taps(kernel, size, stride, dilation):
            out += image[at] @ weight[:, :, a, b].T
        return (out + bias).transpose(0, 3, 1, 2), (image, weight, stride, dilation)

    def backward(g, cache):
        image, weight, stride, dilation = cache
        last = g.transpose(0, 2, 3, 1)
        flat = np.ascontiguousarray(g.swapaxes(0, 1)).reshape(len(weight), -1)
        dimage, dweight = np.zeros_like(image), np.zeros_like(weight)
        for a, b, at in taps(weight.shape[2:], g.shape[2:], stride, dilation):
            dimage[at] += last @ weight[:, :, a, b]
            dweight[:, :, a, b] = flat @ image[at].reshape(-1, image.shape[3])
        return dimage.transpose(0, 3, 1, 2), dweight, flat.sum(1)

    return op(forward, backward, like="conv2d", dtype="float32")


@correct
def conv1d_as_correlations_of_single_signals():
    """A correlation for each signal and filter, and a full convolution going back."""

    def forward(x, weight, bias):
        n, channels, width = x.shape
        filters, _, taps = weight.shape
        out = np.zeros((n, filters, width - taps + 1))
        for b in range(n):
            for f in range(filters):
                for c in range(channels):
                    out[b, f] += np.correlate(x[b, c], weight[f, c], "valid")
                out[b, f] += bias[f]
        return out, (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dweight, dbias = np.zeros(x.shape), np.zeros(weight.shape), np.zeros(len(weight))
        for b in range(len(x)):
            for f in range(len(weight)):
                dbias[f] += g[b, f].sum()
                for c in range(x.shape[1]):
                    dx[b, c] += np.convolve(g[b, f], weight[f, c], "full")
                    dweight[f, c] += np.correlate(x[b, c], g[b, f], "valid")
        return dx, dweight, dbias

    return op(forward, backward, like="conv1d")


@correct
def transposed_conv1d_by_overlapping_stamps():
    """A transposed convolution of stride two, whose backward reads strided windows."""

    def forward(x, weight):
        n, _, width = x.shape
        _, outputs, taps = weight.shape
        stamps = np.einsum("niw,ioq->nowq", x, weight)
        out = np.zeros((n, outputs, 2 * (width - 1) + taps))
        for tap in range(taps):
            out[:, :, tap : tap + 2 * width - 1 : 2] += stamps[..., tap]
        return out, (x, weight)

    def backward(g, cache):
        x, weight = cache
        windows = np.lib.stride_tricks.sliding_window_view(g, weight.shape[2], axis=2)[:, :, ::2]
        return np.einsum("nowq,ioq->niw", windows, weight), np.einsum("nowq,niw->ioq", windows, x)

    def reference(x, weight):
        return torch.nn.functional.conv_transpose1d(x, weight, stride=2)

    return op(forward, backward, like=reference, shapes="(n,i,w),(i,o,3)")


@correct
def causal_depthwise_conv_carries_a_halo():
    """A causal filter for each channel, in time tiles that pass on their last three inputs."""

    def tiles(x):
        halo = np.zeros((*x.shape[:2], 3))
        for start in range(0, x.shape[2], 32):
            loaded = np.concatenate([halo, x[:, :, start : start + 32]], axis=2)
            yield start, loaded.shape[2] - 3, loaded
            halo = loaded[:, :, -3:]

    def forward(x, weight):
        parts = [
            sum(loaded[:, :, tap : tap + size] * weight[:, tap, None] for tap in range(4))
            for _, size, loaded in tiles(x)
        ]
        return np.concatenate(parts, axis=2), (x, weight)

    def backward(g, cache):
        x, weight = cache
        dx, dweight = np.zeros((*x.shape[:2], x.shape[2] + 3)), np.zeros(weight.shape)
        for start, size, loaded in tiles(x):
            part = g[:, :, start : start + size]
            for tap in range(4):
                dx[:, :, start + tap : start + tap + size] += part * weight[:, tap, None]
                dweight[:, tap] += (part * loaded[:, :, tap : tap + size]).sum((0, 2))
        return dx[:, :, 3:], dweight

    def reference(x, weight):
        padded = torch.nn.functional.pad(x, (3, 0))
        return torch.nn.functional.conv1d(padded, weight[:, None], groups=x.shape[1])

    return op(forward, backward, like=reference, shapes="(n,c,w),(c,4)->(n,c,w)")
