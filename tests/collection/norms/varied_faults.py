"""Normalisation layers, each with one fault."""

import numpy as np
from torch import nn

from tests.collection.registry import faulty, op


def standardise(x, axis, eps):
    centred = x - x.mean(axis, keepdims=True)
    rstd = 1 / np.sqrt((centred**2).mean(axis, keepdims=True) + eps)
    return centred * rstd, rstd


def through(d, unit, rstd, axis):
    along = (d * unit).mean(axis, keepdims=True)
    return rstd * (d - d.mean(axis, keepdims=True) - unit * along)


def affine_backward(g, cache):
    unit, rstd, w, axis = cache
    return through(g * w, unit, rstd, axis), (g * unit).sum(0), g.sum(0)


@faulty("block", "mask", "size-factor")
def padding_lanes_enter_the_variance():
    """Rows are padded to a power of two, and the padding is centred and squared with the rest."""

    def forward(x, w, b, eps=1e-5):
        width = x.shape[1]
        lanes = np.zeros((len(x), 1 << (width - 1).bit_length()))
        lanes[:, :width] = x
        centred = lanes - lanes.sum(1, keepdims=True) / width
        rstd = 1 / np.sqrt((centred**2).sum(1, keepdims=True) / width + eps)
        unit = centred[:, :width] * rstd
        return unit * w + b, (unit, rstd, w, 1)

    return op(forward, affine_backward, like="layer_norm")


@faulty("block", "missing-term")
def merged_variance_omits_the_gap_between_means():
    """Tiles of 256 features are merged without the term for the difference of their means."""

    def forward(x, w, b, eps=1e-5):
        count, mean, squares = 0, 0.0, 0.0
        for start in range(0, x.shape[1], 256):
            tile = x[:, start : start + 256]
            size, local = tile.shape[1], tile.mean(1, keepdims=True)
            gap = local - mean
            squares += ((tile - local) ** 2).sum(1, keepdims=True)
            count += size
            mean += gap * (size / count)
        rstd = 1 / np.sqrt(squares / count + eps)
        unit = (x - mean) * rstd
        return unit * w + b, (unit, rstd, w, 1)

    return op(forward, affine_backward, like="layer_norm")


@faulty("block", "missing-term", "dropped-batch")
def rows_per_program_are_rounded_down():
    """The weight gradient shares rows among at most 48 programs and drops the remainder."""

    def forward(x, w, eps=1e-6):
        eps = np.finfo(x.dtype).eps if eps is None else eps
        rstd = 1 / np.sqrt((x**2).mean(1, keepdims=True) + eps)
        return x * rstd * w, (x * rstd, rstd, w)

    def backward(g, cache):
        unit, rstd, w = cache
        programs = min(len(g), 48)
        each = len(g) // programs
        partial = np.zeros((programs, len(w)))
        for program in range(programs):
            rows = slice(program * each, (program + 1) * each)
            partial[program] = (g[rows] * unit[rows]).sum(0)
        d = g * w
        return rstd * (d - unit * (d * unit).mean(1, keepdims=True)), partial.sum(0)

    return op(forward, backward, like="rms_norm")


@faulty("lost-precision", "overflow")
def batch_variance_is_a_difference_of_moments():
    """The variance is E[x^2] - E[x]^2, which cancels when the mean is large."""

    def forward(x, w, b, eps=1e-5):
        mean = x.mean(0)
        variance = (x * x).mean(0) - mean * mean
        rstd = 1 / np.sqrt(variance + eps)
        unit = (x - mean) * rstd
        return unit * w + b, (unit, rstd, w, 0)

    return op(forward, affine_backward, like="batch_norm", dtype="float32")


@faulty("running-statistics", "wrong-argument", "wrong-function")
def running_variance_tracks_the_standard_deviation():
    """The running variance is updated with the batch's standard deviation."""

    def forward(x, w, b, running_mean=None, running_var=None, momentum=0.1, eps=1e-5):
        unit, rstd = standardise(x, 0, eps)
        if running_mean is not None:
            running_mean += momentum * (x.mean(0) - running_mean)
            running_var += momentum * (x.std(0, ddof=1) - running_var)
        return unit * w + b, (unit, rstd, w, 0)

    return op(forward, affine_backward, like="batch_norm")


@faulty("eps", "ignored-option", "missing-term")
def recomputed_statistics_use_the_default_eps():
    """The backward recomputes the statistics with the default eps instead of the given one."""

    def forward(x, w, b, eps=1e-5):
        return standardise(x, 1, eps)[0] * w + b, (x, w)

    def backward(g, cache):
        x, w = cache
        return affine_backward(g, (*standardise(x, 1, 1e-5), w, 1))

    return op(forward, backward, like="layer_norm")


@faulty("ignored-upstream", "missing-term", "wrong-argument", "other")
def group_norm_applies_its_gain_after_the_projection():
    """The backward multiplies by the channel gains after removing the group's means, not before."""

    def grouped(a):
        return a.reshape(len(a), 2, -1)

    def forward(x, w, b):
        unit, rstd = standardise(grouped(x), 2, 1e-5)
        return unit.reshape(x.shape) * w[:, None] + b[:, None], (unit, rstd, w[:, None])

    def backward(g, cache):
        unit, rstd, gain = cache
        dx = through(grouped(g), unit, rstd, 2).reshape(g.shape) * gain
        return dx, (g * unit.reshape(g.shape)).sum((0, 2)), g.sum((0, 2))

    return op(forward, backward, like=nn.GroupNorm(2, 6), shapes="(n,6,t)->(n,6,t)")
