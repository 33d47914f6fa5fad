"""Losses: what the samples share."""

import numpy as np

from ..parts import log_probs
from ..registry import op


def cost_op(cost, like, **keywords):
    def forward(a, y):
        return cost.fn(a, y), (a, y)

    return op(forward, lambda g, cache: g * cost.delta(*cache), like=like, **keywords)


class Quadratic:
    @staticmethod
    def fn(a, y):
        return np.mean(np.square(a - y))

    @staticmethod
    def delta(a, y):
        return 2 * (a - y) / a.size


class SoftmaxLoss:
    @staticmethod
    def fn(scores, y):
        return -log_probs(scores)[np.arange(len(y)), y].mean()

    @staticmethod
    def delta(scores, y):
        dscores = np.exp(log_probs(scores))
        dscores[np.arange(len(y)), y] -= 1
        return dscores / len(y)


def huber_forward(a, y, delta=1.0, reduction="mean"):
    error = a - y
    inner = np.minimum(np.abs(error), delta)
    each = inner * (np.abs(error) - inner / 2)
    loss = {"mean": each.mean(), "sum": each.sum(), "none": each}[reduction]
    return loss, (error, delta, reduction)


# torch keeps the floor of its BCE denominator as a float32 constant.
BCE_FLOOR = float(np.float32(1e-12))


def reduced(losses, slopes, reduction="mean"):
    """Return the reduced loss and, as the cache, its gradient for an upstream of one."""
    if reduction == "mean":
        return losses.mean(), slopes / losses.size
    return (losses.sum() if reduction == "sum" else losses), slopes


def chain(g, slopes):
    return g * slopes


def floored_bce(p, target):
    with np.errstate(divide="ignore"):
        log_p, log_q = np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)
    return -target * log_p - (1 - target) * log_q, (p - target) / np.maximum(p * (1 - p), BCE_FLOOR)


def plain_bce(p, target):
    return -(target * np.log(p) + (1 - target) * np.log(1 - p))


def one_hot(labels, scores):
    return (labels[:, None] == np.arange(scores.shape[1])).astype(scores.dtype)


def picked(scores, labels):
    return scores[np.arange(len(labels)), labels]


def reduce_rows(losses, slopes, kept, reduction):
    losses, slopes = np.where(kept, losses, 0), slopes * kept[:, None]
    if reduction == "none":
        return losses, slopes
    count = int(kept.sum()) if reduction == "mean" else 1
    # With every row ignored the mean is NaN and the gradient zero, as in torch.
    with np.errstate(invalid="ignore"):
        return losses.sum() / count, slopes / max(count, 1)
