"""Normalisation layers with one bug each, mostly in fused and tiled forms."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def mean(x, axis=-1):
    return x.mean(axis, keepdims=True)


def affine(x, centre, variance, weight, bias, eps):
    rstd = 1 / np.sqrt(variance + eps)
    unit = (x - centre) * rstd
    return unit * weight + bias, (unit, rstd, weight)


def project(h, unit, axis):
    return h - mean(h, axis) - unit * mean(h * unit, axis)


def layer_norm_backward(g, cache):
    unit, rstd, weight = cache
    return rstd * project(g * weight, unit, -1), (g * unit).sum(0), g.sum(0)


def rms_forward(x, weight, eps=1e-6):
    eps = np.finfo(x.dtype).eps if eps is None else eps
    rstd = 1 / np.sqrt(mean(x * x) + eps)
    return x * rstd * weight, (x * rstd, rstd, weight)


def rms_input_gradient(g, cache):
    unit, rstd, weight = cache
    return rstd * (g * weight - unit * mean(g * weight * unit))


@faulty("lost-precision")
def one_pass_layer_norm_subtracts_the_squared_mean():
    """Float32 variance as E[x * x] - E[x] ** 2, which cancels for rows with a large offset."""

    def forward(x, weight, bias, eps=1e-5):
        variance = np.maximum(mean(x * x) - mean(x) ** 2, 0)
        return affine(x, mean(x), variance, weight, bias, eps)

    return op(forward, layer_norm_backward, like="layer_norm", dtype="float32")


@faulty("block", "mask", "size-factor")
def layer_norm_centres_its_spare_lanes_too():
    """Lanes past the row load as 0 but are not masked after centring, and swell the variance."""

    def forward(x, weight, bias, eps=1e-5):
        width = x.shape[1]
        lanes = np.pad(x, [(0, 0), (0, (1 << (width - 1).bit_length()) - width)])
        centre = lanes.sum(1, keepdims=True) / width
        variance = ((lanes - centre) ** 2).sum(1, keepdims=True) / width
        return affine(x, centre, variance, weight, bias, eps)

    return op(forward, layer_norm_backward, like="layer_norm")


@faulty("block", "missing-term", "accumulation")
def merged_tile_variances_leave_out_the_gap_between_means():
    """Layer norm merges tiles of 256 by adding their squared deviations, with no cross term."""

    def forward(x, weight, bias, eps=1e-5):
        count, centre, squares = 0, 0.0, 0.0
        for start in range(0, x.shape[1], 256):
            tile = x[:, start : start + 256]
            size = tile.shape[1]
            gap = mean(tile) - centre
            squares = squares + size * tile.var(1, keepdims=True)
            count += size
            centre = centre + gap * (size / count)
        return affine(x, centre, squares / count, weight, bias, eps)

    return op(forward, layer_norm_backward, like="layer_norm")


@faulty("block", "missing-term", "dropped-batch")
def rms_norm_shares_rows_among_programs_by_floor_division():
    """At most 48 programs sum n // 48 rows each for d_weight, and nobody takes the remainder."""

    def backward(g, cache):
        products = g * cache[0]
        programs = min(len(g), 48)
        each = len(g) // programs
        partial = [products[i * each : (i + 1) * each].sum(0) for i in range(programs)]
        return rms_input_gradient(g, cache), np.sum(partial, axis=0)

    return op(rms_forward, backward, like="rms_norm")


@faulty("ignored-upstream", "missing-term")
def fused_add_and_norm_drops_the_gradient_of_its_residual_output():
    """Returns the normed sum and the sum itself, but backpropagates through only the first."""

    def reference(x, residual, weight):
        total = x + residual
        return total * torch.rsqrt((total * total).mean(-1, keepdim=True) + 1e-6) * weight, total

    def forward(x, residual, weight):
        total = x + residual
        y, cache = rms_forward(total, weight)
        return (y, total), cache

    def backward(upstream, cache):
        g, _g_total = upstream
        dx = rms_input_gradient(g, cache)
        return dx, dx.copy(), (g * cache[0]).sum(0)

    return op(forward, backward, like=reference, shapes="(n,f),(n,f),(f)->(n,f),(n,f)")


@faulty("missing-term", "wrong-argument")
def group_norm_applies_its_weight_after_the_reductions():
    """The backward scales by the weight last, as batch norm may, though it varies in a group."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = torch.nn.GroupNorm(2, 6)
        torch.nn.init.normal_(module.weight, 1.0, 0.3)

    def grouped(x):
        return x.reshape(len(x), 2, -1)

    def forward(x, weight, bias):
        rows = grouped(x)
        rstd = 1 / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        unit = ((rows - mean(rows)) * rstd).reshape(x.shape)
        return unit * weight[:, None] + bias[:, None], (unit, rstd, weight[:, None])

    def backward(g, cache):
        unit, rstd, weight = cache
        dx = (rstd * project(grouped(g), grouped(unit), -1)).reshape(g.shape) * weight
        return dx, (g * unit).sum((0, 2)), g.sum((0, 2))

    return op(forward, backward, like=module, shapes="(n,6,w)->(n,6,w)")


@faulty("running-statistics", "ignored-option", "mutation")
def batch_norm_keeps_tracking_in_eval_mode():
    """Normalises by the running statistics in eval mode, but then updates them all the same."""

    def forward(x, weight, bias, running_mean, running_var, training=True, momentum=0.1):
        if training:
            y, cache = affine(x, x.mean(0), x.var(0), weight, bias, 1e-5)
        else:
            y, cache = affine(x, running_mean, running_var, weight, bias, 1e-5)
        if running_mean is not None and len(x) > 1:
            running_mean[...] = (1 - momentum) * running_mean + momentum * x.mean(0)
            running_var[...] = (1 - momentum) * running_var + momentum * x.var(0, ddof=1)
        return y, (*cache, training)

    def backward(g, cache):
        unit, rstd, weight, training = cache
        h = project(g * weight, unit, 0) if training else g * weight
        return rstd * h, (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")


@faulty("eps", "missing-term", "ignored-option", "overflow")
def batch_norm_backward_recomputes_the_deviation_without_eps():
    """The backward divides by x.std(0), not by the forward's sqrt(variance + eps)."""

    def forward(x, weight, bias, eps=1e-5):
        y, (unit, _, _) = affine(x, x.mean(0), x.var(0), weight, bias, eps)
        return y, (x, unit, weight, eps)

    def backward(g, cache):
        x, unit, weight, _eps = cache
        return project(g * weight, unit, 0) / x.std(0), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")
