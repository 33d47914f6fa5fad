"""Correct normalisation layers, as fused kernels, as library ops and as exercises."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def tiles(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


def row_mean(x):
    width = x.shape[-1]
    return sum(x[..., t].sum(-1, keepdims=True) for t in tiles(width, 64)) / width


def column_sum(x, workers=4):
    rows = x.reshape(-1, x.shape[-1])
    return np.stack([rows[worker::workers].sum(0) for worker in range(workers)]).sum(0)


def moments(x, axes):
    mean = x.mean(axes, keepdims=True)
    mean = mean + (x - mean).mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def project(d, unit, axes):
    return d - d.mean(axes, keepdims=True) - unit * (d * unit).mean(axes, keepdims=True)


@correct
def layer_norm_merging_tile_moments():
    """A layer norm that merges the mean and spread of each tile, and recomputes going back."""

    def forward(x, weight, bias, eps=1e-5):
        (width,) = weight.shape
        count, mean, spread = 0, 0.0, 0.0
        for t in tiles(width, 32):
            size = x[..., t].shape[-1]
            local, variance = moments(x[..., t], -1)
            gap = local - mean
            spread = spread + size * variance + gap * gap * (count * size / (count + size))
            count += size
            mean = mean + gap * (size / count)
        scale = 1 / np.sqrt(spread / width + eps)
        return (x - mean) * scale * weight + bias, (x, weight, mean, scale)

    def backward(g, cache):
        x, weight, mean, scale = cache
        unit, d = (x - mean) * scale, g * weight
        dx = (d - (unit * row_mean(unit * d) + row_mean(d))) * scale
        return dx, column_sum(g * unit), column_sum(g)

    return op(forward, backward, like="layer_norm")


@correct
def rms_norm_with_striped_weight_gradient():
    """A float32 RMS norm with tiled row sums and a weight gradient striped across workers."""

    def forward(x, weight, eps=None):
        (_,) = weight.shape
        scale = 1 / np.sqrt(row_mean(x * x) + float(np.finfo(x.dtype).eps if eps is None else eps))
        return x * scale * weight, (x, weight, scale)

    def backward(g, cache):
        x, weight, scale = cache
        unit, d = x * scale, g * weight
        return scale * (d - unit * row_mean(d * unit)), column_sum(g * unit)

    return op(forward, backward, like="rms_norm", dtype="float32")


@correct
def fused_residual_add_and_rms_norm():
    """A fused residual sum and RMS norm with two outputs, whose inputs share one gradient array."""

    def reference(x, residual, weight):
        stream = x + residual
        return stream * torch.rsqrt(stream.square().mean(-1, keepdim=True) + 1e-6) * weight, stream

    def forward(x, residual, weight):
        stream = x + residual
        scale = (row_mean(stream * stream) + 1e-6) ** -0.5
        return (stream * scale * weight, stream), (stream * scale, scale, weight)

    def backward(upstream, cache):
        (g, g_stream), (unit, scale, weight) = upstream, cache
        d = g * weight
        shared = g_stream + scale * (d - unit * row_mean(d * unit))
        return shared, shared, column_sum(g * unit)

    return op(forward, backward, like=reference, shapes="(n,f),(n,f),(f)->(n,f),(n,f)")


@correct
def another_layer_norm_over_several_trailing_axes():
    """A layer norm of any rank over as many trailing axes as its normalised shape has."""

    def forward(x, weight, bias, normalized_shape=None, eps=1e-5):
        depth = weight.ndim if normalized_shape is None else np.size(normalized_shape)
        axes = tuple(range(x.ndim - depth, x.ndim))
        mean, variance = moments(x, axes)
        deviation = np.sqrt(variance + eps)
        unit = (x - mean) / deviation
        return unit * weight + bias, (unit, deviation, weight, axes)

    def backward(g, cache):
        unit, deviation, weight, axes = cache
        leading = tuple(range(axes[0]))
        return project(g * weight, unit, axes) / deviation, (g * unit).sum(leading), g.sum(leading)

    return op(forward, backward, like="layer_norm")


@correct
def batch_norm_of_any_rank_with_buffers():
    """Batch norm over every axis but the channels, with running statistics and an eval mode."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        axes = (0, *range(2, x.ndim))
        if training:
            mean, variance = moments(x, axes)
            count = x.size // x.shape[1]
            unbiased = variance * count / (count - 1)
            for buffer, fresh in (running_mean, mean), (running_var, unbiased):
                if buffer is not None:
                    buffer[...] = (1 - momentum) * buffer + momentum * fresh.ravel()
        else:
            mean, variance = np.expand_dims(running_mean, axes), np.expand_dims(running_var, axes)
        scale, gain = 1 / np.sqrt(variance + eps), np.expand_dims(weight, axes)
        unit = (x - mean) * scale
        return unit * gain + np.expand_dims(bias, axes), (unit, scale * gain, axes, training)

    def backward(g, cache):
        unit, gain, axes, training = cache
        return gain * (project(g, unit, axes) if training else g), (g * unit).sum(axes), g.sum(axes)

    return op(forward, backward, like="batch_norm")


@correct
def group_norm_module_by_regrouping():
    """A group norm of two groups, held to the module, that reshapes each group into one row."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        module = torch.nn.GroupNorm(2, 6)

    def forward(x, weight, bias):
        groups, axes = x.reshape(x.shape[0], 2, -1), (0, *range(2, x.ndim))
        mean, variance = moments(groups, -1)
        scale, gain = (variance + 1e-5) ** -0.5, np.expand_dims(weight, axes)
        unit = (groups - mean) * scale
        return unit.reshape(x.shape) * gain + np.expand_dims(bias, axes), (unit, scale, gain, axes)

    def backward(g, cache):
        unit, scale, gain, axes = cache
        dx = scale * project((g * gain).reshape(unit.shape), unit, -1)
        return dx.reshape(g.shape), (g * unit.reshape(g.shape)).sum(axes), g.sum(axes)

    return op(forward, backward, like=module, shapes="(n,6,w)->(n,6,w)")


@correct
def batch_norm_worked_back_step_by_step():
    """Two-axis batch norm whose backward goes through the variance and the mean by name."""

    def forward(x, gamma, beta, epsilon=1e-5):
        n, _ = x.shape
        centred = x - np.sum(x, axis=0) / n
        std = np.sqrt(np.sum(centred**2, axis=0) / n + epsilon)
        return gamma * centred / std + beta, (centred, std, gamma)

    def backward(g, cache):
        centred, std, gamma = cache
        d_hat = g * gamma
        d_var = np.sum(d_hat * centred, axis=0) * -0.5 / std**3
        d_centred = d_hat / std + 2 * centred * d_var / len(g)
        d_mean = -np.sum(d_centred, axis=0)
        return d_centred + d_mean / len(g), np.sum(g * centred / std, axis=0), g.T.sum(axis=-1)

    return op(forward, backward, like="batch_norm")


@correct
def layer_norm_with_mixed_axis_spellings():
    """Two-axis layer norm that names its feature axis as -1, as 1 and by transposing."""

    def forward(x, gamma, beta, eps=1e-5):
        mean = x.mean(axis=-1).reshape(len(x), 1)
        std = np.sqrt(x.var(axis=1, keepdims=True) + eps)
        x_hat = (x - mean) / std
        return gamma * x_hat + beta, (x_hat, std, gamma)

    def backward(g, cache):
        x_hat, std, gamma = cache
        d, features = g * gamma, g.shape[1]
        first = d.sum(axis=1, keepdims=True)
        second = (x_hat.T * (d * x_hat).sum(axis=-1)).T
        dx = (features * d - first - second) / (features * std)
        return dx, (g * x_hat).sum(axis=0), g.sum(axis=0)

    return op(forward, backward, like="layer_norm")
