"""The losses, each a pure pair like the layers, and each a mean as in torch."""

from typing import NamedTuple

import numpy as np

from .ops import Array, Op, log_softmax, sigmoid

# torch's guards for a probability of exactly 0 or 1.
LOG_FLOOR = -100.0
VARIANCE_FLOOR = float(np.float32(1e-12))  # torch holds it in float32, whatever the dtype


class ErrorCache(NamedTuple):
    error: Array  # prediction - target


class ProbabilityCache(NamedTuple):
    p: Array
    target: Array


class ClassCache(NamedTuple):
    log_p: Array  # (batch, classes)
    labels: Array  # (batch,)


def _terms(values: Array) -> int:
    count: int = values.shape[-2] * values.shape[-1]
    return count


def _mean(values: Array) -> Array:
    mean: Array = np.add.reduce(values, axis=(-2, -1)) / _terms(values)
    return mean


def mse(prediction: Array, target: Array) -> tuple[Array, ErrorCache]:
    """L = mean (y - t)²"""
    error = prediction - target
    return _mean(error * error), ErrorCache(error)


def mse_backward(upstream: float, cache: ErrorCache) -> Array:
    """dL/dy = 2 (y - t) / n"""
    return cache.error * (2.0 * upstream / _terms(cache.error))


def bce(p: Array, target: Array) -> tuple[Array, ProbabilityCache]:
    """L = -mean (t log p + (1 - t) log(1 - p))"""
    with np.errstate(divide="ignore"):
        log_p = np.maximum(np.log(p), LOG_FLOOR)
        log_not_p = np.maximum(np.log1p(-p), LOG_FLOOR)
    return -_mean(target * log_p + (1.0 - target) * log_not_p), ProbabilityCache(p, target)


def bce_backward(upstream: float, cache: ProbabilityCache) -> Array:
    """dL/dp = (p - t) / (p (1 - p)) / n"""
    p, target = cache
    gradient: Array = (p - target) / np.maximum(p * (1.0 - p), VARIANCE_FLOOR)
    return gradient * (upstream / _terms(p))


def bce_with_logits(z: Array, target: Array) -> tuple[Array, ErrorCache]:
    """L = mean (log(1 + eᶻ) - t z), which is bce(sigmoid(z), t) without rounding p to 0 or 1."""
    return _mean(np.logaddexp(0.0, z) - target * z), ErrorCache(sigmoid(z)[0] - target)


def bce_with_logits_backward(upstream: float, cache: ErrorCache) -> Array:
    """dL/dz = (p - t) / n: the sigmoid's p (1 - p) cancels the one under the loss."""
    return cache.error * (upstream / _terms(cache.error))


def cross_entropy(z: Array, labels: Array) -> tuple[Array, ClassCache]:
    """L = -mean log softmax(z)[label]"""
    log_p, _ = log_softmax(z)
    return -log_p[np.arange(len(z)), labels].sum() / len(z), ClassCache(log_p, labels)


def cross_entropy_backward(upstream: float, cache: ClassCache) -> Array:
    """dL/dz = (softmax(z) - one_hot(label)) / batch"""
    error: Array = np.exp(cache.log_p)
    error[np.arange(len(error)), cache.labels] -= 1.0
    return error * (upstream / len(error))


MSE = Op(mse, mse_backward)
BCE = Op(bce, bce_backward)
BCE_WITH_LOGITS = Op(bce_with_logits, bce_with_logits_backward)
CROSS_ENTROPY = Op(cross_entropy, cross_entropy_backward)
LOSSES = {"mse": MSE, "bce": BCE, "bce-logits": BCE_WITH_LOGITS, "cross-entropy": CROSS_ENTROPY}
