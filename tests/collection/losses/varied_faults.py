"""Loss functions, each with one fault."""

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import faulty, op


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def reduce(values, reduction):
    """The reduced loss, and the share that each element has in it."""
    if reduction == "none":
        return values, 1.0
    share = 1 / values.size if reduction == "mean" else 1.0
    return values.sum() * share, share


def scaled(g, slope):
    return g * slope


@faulty("mask", "missing-term", "ignored-option", "misused-option", "labels")
def ignored_rows_keep_their_softmax_gradient():
    """Ignored rows lose their one-hot term but still pass back their probabilities."""

    def forward(logits, target, ignore_index=-100):
        log_p, valid = log_softmax(logits), target != ignore_index
        rows, count = np.flatnonzero(valid), valid.sum()
        slope = np.exp(log_p)
        slope[rows, target[rows]] -= 1
        return -log_p[rows, target[rows]].sum() / count, slope / max(count, 1)

    return op(forward, scaled, like="cross_entropy")


@faulty("block", "size-factor", "misused-option")
def smoothing_is_spread_over_the_padded_vocabulary():
    """Past one tile, the smoothing mass is divided by the class count rounded up to 128."""

    def forward(logits, target, label_smoothing=0.0):
        n, classes = logits.shape
        tile = min(classes, 128)
        padded = -(-classes // tile) * tile
        wanted = np.full(logits.shape, label_smoothing / padded)
        wanted[np.arange(n), target] += 1 - label_smoothing
        log_p = log_softmax(logits)
        slope = np.exp(log_p) * wanted.sum(1, keepdims=True) - wanted
        return -(wanted * log_p).sum() / n, slope / n

    return op(forward, scaled, like="cross_entropy")


@faulty("accumulation", "block", "size-factor")
def chunked_loss_averages_the_chunk_means():
    """Means over chunks of 32 rows are averaged equally, which overweights a short last chunk."""

    def forward(x, w, target):
        starts = range(0, len(x), 32)
        value, dx, dw = 0.0, np.zeros(x.shape), np.zeros(w.shape)
        for start in starts:
            part, labels = x[start : start + 32], target[start : start + 32]
            count = len(part) * len(starts)
            log_p, rows = log_softmax(part @ w.T), np.arange(len(part))
            value -= log_p[rows, labels].sum() / count
            slope = np.exp(log_p)
            slope[rows, labels] -= 1
            dx[start : start + 32] = slope @ w / count
            dw += slope.T @ part / count
        return value, (dx, dw)

    def backward(g, cache):
        return g * cache[0], g * cache[1]

    def projected(x, w, target):
        return F.cross_entropy(x @ w.T, target)

    return op(forward, backward, like=projected, shapes="(n,f),(c,f),index[c](n)")


@faulty("misused-option", "missing-term")
def positive_weight_scales_only_the_target_in_the_gradient():
    """The gradient is sigmoid - pos_weight * target, with the sigmoid left unweighted."""

    def forward(logits, target, pos_weight=None, reduction="mean"):
        positive = target if pos_weight is None else pos_weight * target
        values = positive * np.logaddexp(0, -logits) + (1 - target) * np.logaddexp(0, logits)
        value, share = reduce(values, reduction)
        return value, (sigmoid(logits) - positive) * share

    return op(forward, scaled, like="binary_cross_entropy_with_logits")


@faulty("ignored-option", "misused-option", "clipping")
def huber_gradient_is_clipped_at_one():
    """The gradient is clipped to plus or minus 1 instead of plus or minus delta."""

    def forward(prediction, target, delta=1.0, reduction="mean"):
        error = prediction - target
        size = np.abs(error)
        values = np.where(size <= delta, 0.5 * error**2, delta * (size - 0.5 * delta))
        value, share = reduce(values, reduction)
        return value, np.clip(error, -1, 1) * share

    return op(forward, scaled, like="huber_loss")


@faulty("zeros", "overflow")
def another_divergence_takes_the_log_of_a_zero_target():
    """A target of exactly zero gives 0 * log(0), which is NaN instead of 0."""

    def forward(log_q, target):
        terms = target * (np.log(target) - log_q)
        return terms.sum() / len(target), -target / len(target)

    def divergence(log_q, target):
        return F.kl_div(log_q, target, reduction="batchmean")

    return op(forward, scaled, like=divergence, shapes="(n,c),constant+probability(n,c)")


@faulty("size-factor", "misused-option")
def weighted_mean_divides_by_the_batch_size():
    """With class weights, the mean divides by the number of rows, not their total weight."""

    def forward(log_p, target, weight=None):
        rows = np.arange(len(target))
        each = np.ones(len(target)) if weight is None else weight[target]
        total = len(each)
        slope = np.zeros(log_p.shape)
        slope[rows, target] = -each / total
        return -(each * log_p[rows, target]).sum() / total, slope

    return op(forward, scaled, like="nll_loss")
