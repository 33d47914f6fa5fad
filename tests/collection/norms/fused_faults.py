"""Normalisation kernels and layers, each with one bug."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _standardise(x, axis, eps):
    centred = x - x.mean(axis, keepdims=True)
    inverse = 1 / np.sqrt((centred**2).mean(axis, keepdims=True) + eps)
    return centred * inverse, inverse


def _project(d, unit, axis):
    return d - d.mean(axis, keepdims=True) - unit * (d * unit).mean(axis, keepdims=True)


def _layer_backward(g, cache):
    unit, inverse, weight = cache
    return inverse * _project(g * weight, unit, 1), (g * unit).sum(0), g.sum(0)


def _batch_backward(g, cache):
    unit, inverse, weight, from_batch = cache
    d = _project(g * weight, unit, 0) if from_batch else g * weight
    return inverse * d, (g * unit).sum(0), g.sum(0)


def _track(x, running_mean, running_var, momentum):
    if running_mean is not None and len(x) > 1:
        running_mean[...] = (1 - momentum) * running_mean + momentum * x.mean(0)
        running_var[...] = (1 - momentum) * running_var + momentum * x.var(0, ddof=1)


def _batch_forward(x, weight, bias, running_mean, running_var, training, eps):
    if training:
        unit, inverse = _standardise(x, 0, eps)
    else:
        inverse = 1 / np.sqrt(running_var + eps)
        unit = (x - running_mean) * inverse
    return unit * weight + bias, (unit, inverse, weight, training)


@faulty("block", "missing-term")
def welford_merge_omits_the_spread_between_tiles():
    """Tiles of 256 add their squared deviations without the term for their differing means."""

    def forward(x, weight, bias, eps=1e-5):
        count, mean, squares = 0, 0, 0
        for start in range(0, x.shape[1], 256):
            tile = x[:, start : start + 256]
            size, tile_mean = tile.shape[1], tile.mean(1, keepdims=True)
            gap, share = tile_mean - mean, size / (count + size)
            squares = squares + ((tile - tile_mean) ** 2).sum(1, keepdims=True)
            mean, count = mean + gap * share, count + size
        inverse = 1 / np.sqrt(squares / count + eps)
        unit = (x - mean) * inverse
        return unit * weight + bias, (unit, inverse, weight)

    return op(forward, _layer_backward, like="layer_norm")


@faulty("block", "mask", "size-factor")
def layer_norm_centres_its_padding_lanes_too():
    """Rows are padded to a power of two, and each spare lane adds mean**2 to the variance."""

    def forward(x, weight, bias, eps=1e-5):
        width = x.shape[1]
        lanes = np.pad(x, ((0, 0), (0, (1 << (width - 1).bit_length()) - width)))
        centred = lanes - lanes.sum(1, keepdims=True) / width
        inverse = 1 / np.sqrt((centred**2).sum(1, keepdims=True) / width + eps)
        unit = centred[:, :width] * inverse
        return unit * weight + bias, (unit, inverse, weight)

    return op(forward, _layer_backward, like="layer_norm")


@faulty("block", "missing-term", "dropped-batch")
def rms_weight_gradient_rounds_rows_per_program_down():
    """Rows are shared among 48 programs by floor division, and the leftover rows are not summed."""

    def forward(x, weight, eps=1e-6):
        eps = np.finfo(x.dtype).eps if eps is None else eps
        inverse = 1 / np.sqrt((x**2).mean(1, keepdims=True) + eps)
        return x * inverse * weight, (x * inverse, inverse, weight)

    def backward(g, cache):
        unit, inverse, weight = cache
        d, products = g * weight, g * unit
        programs = min(len(g), 48)
        rows = len(g) // programs
        partial = [products[i * rows : (i + 1) * rows].sum(0) for i in range(programs)]
        return inverse * (d - unit * (d * unit).mean(1, keepdims=True)), np.sum(partial, 0)

    return op(forward, backward, like="rms_norm")


@faulty("running-statistics", "ignored-option", "misused-option", "mutation")
def batch_norm_goes_on_tracking_in_evaluation():
    """The running statistics are updated after every forward, in evaluation as well."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        result = _batch_forward(x, weight, bias, running_mean, running_var, training, eps)
        _track(x, running_mean, running_var, momentum)
        return result

    return op(forward, _batch_backward, like="batch_norm")


@faulty("running-statistics", "ignored-option", "wrong-function")
def frozen_batch_norm_is_differentiated_as_if_training():
    """In evaluation the backward still takes off the terms for the batch's mean and variance."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        if training:
            _track(x, running_mean, running_var, momentum)
        return _batch_forward(x, weight, bias, running_mean, running_var, training, eps)

    def backward(g, cache):
        return _batch_backward(g, (*cache[:3], True))

    return op(forward, backward, like="batch_norm")


@faulty("wrong-argument", "missing-term")
def layer_norm_pulls_its_gain_out_of_the_row_means():
    """The backward multiplies by the gain last, as batch norm may, though it varies in a row."""

    def forward(x, weight, bias, eps=1e-5):
        unit, inverse = _standardise(x, 1, eps)
        return unit * weight + bias, (unit, inverse, weight)

    def backward(g, cache):
        unit, inverse, weight = cache
        return inverse * weight * _project(g, unit, 1), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="layer_norm")


@faulty("lost-precision")
def single_pass_batch_variance_cancels_in_float32():
    """The variance is the mean square less the squared mean, which cancels under an offset."""

    def forward(x, weight, bias, eps=1e-5):
        mean = x.mean(0)
        variance = np.maximum((x * x).mean(0) - mean * mean, 0)
        inverse = 1 / np.sqrt(variance + eps)
        unit = (x - mean) * inverse
        return unit * weight + bias, (unit, inverse, weight, True)

    return op(forward, _batch_backward, like="batch_norm", dtype="float32")


@faulty("memory-order", "wrong-axis", "swapped", "indexing")
def group_norm_deals_channels_out_to_groups_in_turn():
    """Channels are split as (size, groups), so groups hold alternate channels, not neighbours."""

    def grouped(a):
        return a.reshape(len(a), 3, 2, -1)

    axes = (1, 3)

    def forward(x, weight, bias):
        unit, inverse = _standardise(grouped(x), axes, 1e-5)
        return unit.reshape(x.shape) * weight[:, None] + bias[:, None], (unit, inverse, weight)

    def backward(g, cache):
        unit, inverse, weight = cache
        dx = inverse * _project(grouped(g * weight[:, None]), unit, axes)
        return dx.reshape(g.shape), (g * unit.reshape(g.shape)).sum((0, 2)), g.sum((0, 2))

    return op(forward, backward, like=torch.nn.GroupNorm(2, 6), shapes="(n,6,w)->(n,6,w)")
