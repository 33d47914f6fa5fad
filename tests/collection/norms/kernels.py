"""Correct normalisation layers, from merged partial moments to staged lessons."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.collection.registry import correct, op


def merged_moments(rows, width):
    """Mean and biased variance along the last axis, merged from those of its tiles."""
    origin = rows[..., :1]
    count, mean, squares = 0, np.zeros_like(origin), np.zeros_like(origin)
    for start in range(0, rows.shape[-1], width):
        tile = rows[..., start : start + width] - origin
        size, tile_mean = tile.shape[-1], tile.mean(-1, keepdims=True)
        gap, share = tile_mean - mean, size / (count + size)
        squares += np.square(tile - tile_mean).sum(-1, keepdims=True) + gap * gap * count * share
        mean += gap * share
        count += size
    return origin + mean, squares / count


def column_sums(a, workers=8):
    """Sums over all leading axes, through one partial buffer per worker."""
    rows = a.reshape(-1, a.shape[-1])
    return np.sum([rows[worker::workers].sum(0) for worker in range(workers)], axis=0)


def through_standardising(d_hat, hat, rstd, axes):
    along = (d_hat * hat).mean(axes, keepdims=True)
    return rstd * (d_hat - d_hat.mean(axes, keepdims=True) - hat * along)


def root_mean_square_forward(x, weight, eps):
    squares = [
        np.square(x[..., start : start + 128]).sum(-1, keepdims=True)
        for start in range(0, x.shape[-1], 128)
    ]
    rstd = 1 / np.sqrt(sum(squares) / x.shape[-1] + eps)
    return x * rstd * weight, (x, weight, rstd)


def root_mean_square_backward(g, cache):
    x, weight, rstd = cache
    hat, d_hat = x * rstd, g * weight
    return rstd * (d_hat - hat * (d_hat * hat).mean(-1, keepdims=True)), column_sums(g * hat)


@correct
def layer_norm_merges_moments_of_tiles():
    """A fused layer norm that saves only each row's mean and reciprocal deviation."""

    def forward(x, weight, bias, eps=1e-5):
        if weight.ndim != 1:
            raise ValueError("the kernel normalises one axis")
        mean, variance = merged_moments(x, 32)
        rstd = 1 / np.sqrt(variance + eps)
        return (x - mean) * rstd * weight + bias, (x, weight, mean, rstd)

    def backward(g, cache):
        x, weight, mean, rstd = cache
        hat = (x - mean) * rstd
        dx = through_standardising(g * weight, hat, rstd, -1)
        return dx, column_sums(g * hat), column_sums(g)

    return op(forward, backward, like="layer_norm")


@correct
def rms_norm_with_partial_weight_buffers():
    """A float32 RMS norm with blocked row sums and one weight-gradient buffer per worker."""

    def forward(x, weight, eps=None):
        if weight.ndim != 1:
            raise ValueError("the kernel normalises one axis")
        eps = np.finfo(x.dtype).eps if eps is None else eps
        return root_mean_square_forward(x, weight, x.dtype.type(eps))

    return op(forward, root_mean_square_backward, like="rms_norm", dtype="float32")


@correct
def residual_add_fused_with_rms_norm():
    """A fused residual add and RMS norm that returns both the normed and the summed stream."""

    def reference(x, residual, weight):
        stream = x + residual
        return F.rms_norm(stream, weight.shape, weight, 1e-6), stream

    def forward(x, residual, weight):
        stream = x + residual
        y, cache = root_mean_square_forward(stream, weight, 1e-6)
        return (y, stream), cache

    def backward(upstream, cache):
        dy, d_stream = upstream
        dx, dw = root_mean_square_backward(dy, cache)
        dx += d_stream
        return dx, dx, dw

    return op(forward, backward, like=reference, shapes="(n,t,f),(n,t,f),(f)")


@correct
def group_norm_with_one_program_per_group():
    """A group norm kernel that treats each group as a row of tiles, held to a module."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        module = torch.nn.GroupNorm(2, 6)
        torch.nn.init.normal_(module.weight)
        torch.nn.init.normal_(module.bias)

    def forward(x, weight, bias):
        rows = x.reshape(len(x), 2, -1)
        mean, variance = merged_moments(rows, 64)
        rstd = 1 / np.sqrt(variance + 1e-5)
        hat = (rows - mean) * rstd
        return hat.reshape(x.shape) * weight[:, None] + bias[:, None], (hat, rstd, weight)

    def backward(g, cache):
        hat, rstd, weight = cache
        dx = through_standardising((g * weight[:, None]).reshape(hat.shape), hat, rstd, -1)
        dw = column_sums((g * hat.reshape(g.shape)).sum(-1))
        return dx.reshape(g.shape), dw, column_sums(g.sum(-1))

    return op(forward, backward, like=module, shapes="(n,6,w)")


@correct
def layer_norm_over_several_trailing_axes():
    """Library layer norm over as many trailing axes as `normalized_shape` or the weight has."""

    def forward(x, weight, bias, normalized_shape=None, eps=1e-5):
        depth = weight.ndim if normalized_shape is None else np.size(normalized_shape)
        axes = tuple(range(x.ndim - depth, x.ndim))
        centred = x - x.mean(axes, keepdims=True)
        rstd = (np.square(centred).mean(axes, keepdims=True) + eps) ** -0.5
        hat = centred * rstd
        return hat * weight + bias, (hat, rstd, weight, axes)

    def backward(g, cache):
        hat, rstd, weight, axes = cache
        leading = tuple(range(axes[0]))
        dx = through_standardising(g * weight, hat, rstd, axes)
        return dx, (g * hat).sum(leading), g.sum(leading)

    return op(forward, backward, like="layer_norm", shapes="(...,f),(f),(f)")


@correct
def batch_norm_of_any_rank_in_both_modes():
    """Library batch norm of any rank, with running statistics and an eval mode."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        axes, shape = (0, *range(2, x.ndim)), (1, -1, *[1] * (x.ndim - 2))
        if training:
            mean, variance, count = x.mean(axes), x.var(axes), x.size // x.shape[1]
            if running_mean is not None:
                running_mean[...] = (1 - momentum) * running_mean + momentum * mean
            if running_var is not None:
                unbiased = variance * count / (count - 1)
                running_var[...] = (1 - momentum) * running_var + momentum * unbiased
        else:
            mean, variance = running_mean, running_var
        rstd = 1 / np.sqrt(variance.reshape(shape) + eps)
        hat, gain = (x - mean.reshape(shape)) * rstd, weight.reshape(shape)
        return hat * gain + bias.reshape(shape), (hat, rstd, gain, axes, training)

    def backward(g, cache):
        hat, rstd, gain, axes, training = cache
        dx = through_standardising(g * gain, hat, rstd, axes) if training else g * gain * rstd
        return dx, (g * hat).sum(axes), g.sum(axes)

    return op(forward, backward, like="batch_norm")


@correct
def batch_norm_backward_stage_by_stage():
    """A learner's batch norm on a table, whose backward undoes one step of the graph at a time."""

    def forward(x, gamma, beta, epsilon=1e-5):
        n, _ = x.shape
        centred = x - np.sum(x, axis=0) / n
        deviation = np.sqrt(np.sum(centred**2, axis=0) / n + epsilon)
        return gamma * centred / deviation + beta, (centred, deviation, gamma)

    def backward(g, cache):
        centred, deviation, gamma = cache
        n = len(g)
        d_hat = g * gamma
        d_deviation = -np.sum(d_hat * centred, axis=0) / deviation**2
        d_variance = d_deviation / (2 * deviation)
        d_centred = d_hat / deviation + 2 * centred * d_variance / n
        d_mean = -np.sum(d_centred, axis=0)
        return d_centred + d_mean / n, np.sum(g * centred / deviation, axis=0), np.sum(g, axis=0)

    return op(forward, backward, like="batch_norm")


@correct
def layer_norm_row_by_row_without_parameters():
    """A learner's layer norm with no gain or bias, one row at a time."""

    def forward(x):
        n, f = x.shape
        y, deviations = np.zeros((n, f)), []
        for i in range(n):
            deviations.append(np.sqrt(np.var(x[i]) + 1e-5))
            y[i] = (x[i] - np.mean(x[i])) / deviations[i]
        return y, (y, deviations)

    def backward(g, cache):
        y, deviations = cache
        n, f = y.shape
        dx = np.zeros((n, f))
        for i in range(n):
            dx[i] = (f * g[i] - np.sum(g[i]) - y[i] * np.dot(g[i], y[i])) / (f * deviations[i])
        return dx

    return op(forward, backward, like="layer_norm")
