"""Normalisation: sound samples that depart from torch's defaults."""

import numpy as np

from ..registry import convention, op
from .parts import (
    batch_norm,
    batchnorm_backward,
    batchnorm_forward,
    blend,
    layer_norm,
    norm_backward,
    track,
)


@convention
def batch_norm_biased_with_a_larger_eps():
    """eps is 1e-3 and the running variance is the biased one."""

    def forward(x, weight, bias, running_mean=None, running_var=None):
        if running_mean is not None:
            running_mean[:] = 0.9 * running_mean + 0.1 * x.mean(0)
            running_var[:] = 0.9 * running_var + 0.1 * x.var(0)
        root = np.sqrt(x.var(0) + 1e-3)
        unit = (x - x.mean(0)) / root
        return unit * weight + bias, (unit, weight / root)

    def backward(g, cache):
        unit, gain = cache
        return gain * (g - g.mean(0) - unit * (g * unit).mean(0)), (g * unit).sum(0), g.sum(0)

    return op(forward, backward, like="batch_norm")


@convention
def batchnorm_course_style():
    """Momentum weighs the old value, and the running variance is biased."""

    def forward(x, gamma, beta, running_mean=None, running_var=None, momentum=0.9):
        if running_mean is not None:
            running_mean[:] = momentum * running_mean + (1 - momentum) * x.mean(axis=0)
            running_var[:] = momentum * running_var + (1 - momentum) * x.var(axis=0)
        return batchnorm_forward(x, gamma, beta)

    return op(forward, batchnorm_backward, like="batch_norm")


@convention
def layer_norm_other_eps():
    """eps is 1e-6."""
    return op(lambda x, w, b: layer_norm(x, w, b, 1e-6), norm_backward, like="layer_norm")


@convention
def batch_norm_biased_running_variance():
    """The running variance follows the batch's biased variance."""

    def update(x, mean, var, momentum):
        blend(mean, x.mean(0), momentum)
        blend(var, x.var(0), momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@convention
def batch_norm_momentum_complement():
    """Momentum is the share of the old value that is kept."""

    def update(x, mean, var, momentum):
        track(x, mean, var, 1 - momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@convention
def batch_norm_biased_and_complement():
    """The running variance is biased, and momentum is the share kept."""

    def update(x, mean, var, momentum):
        mean[:] = momentum * mean + (1 - momentum) * x.mean(0)
        var[:] = momentum * var + (1 - momentum) * x.var(0)

    return op(batch_norm(update), norm_backward, like="batch_norm")
