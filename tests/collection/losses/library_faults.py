"""Losses with one bug each, from fused kernels, small libraries and lessons."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def row_losses(logits, target):
    """Each row's cross-entropy, and its gradient."""
    log_p, rows = log_softmax(logits), np.arange(len(target))
    slope = np.exp(log_p)
    slope[rows, target] -= 1
    return -log_p[rows, target], slope


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def scale_saved(g, slope):
    return g * slope


def scale_saved_pair(g, slopes):
    return g * slopes[0], g * slopes[1]


@faulty("mutation")
def fused_cross_entropy_keeps_its_gradient_in_the_logits():
    """To save memory the forward overwrites the caller's logits with their gradient."""

    def forward(logits, target):
        losses, slope = row_losses(logits, target)
        saved = np.divide(slope, len(target), out=logits)
        return losses.mean(), saved

    return op(forward, scale_saved, like="cross_entropy")


@faulty("block", "size-factor", "accumulation")
def chunked_cross_entropy_averages_the_means_of_its_chunks():
    """Chunks of 128 rows count equally, so the rows of a short last chunk count for too much."""

    def forward(logits, target):
        starts = range(0, len(target), 128)
        total, saved = 0.0, np.empty_like(logits)
        for start in starts:
            rows = slice(start, start + 128)
            losses, slope = row_losses(logits[rows], target[rows])
            share = 1 / (len(starts) * len(losses))
            total += share * losses.sum()
            saved[rows] = share * slope
        return total, saved

    return op(forward, scale_saved, like="cross_entropy")


@faulty("block", "labels", "missing-term", "mask", "wrong-argument")
def vocabulary_tiles_compare_the_label_with_local_columns():
    """The backward omits a tile's offset, so past 512 classes the one-hot lands in wrong places."""

    def forward(logits, target):
        log_p = log_softmax(logits)
        return -log_p[np.arange(len(target)), target].mean(), (log_p, target)

    def backward(g, cache):
        log_p, target = cache
        dx = np.exp(log_p)
        for start in range(0, dx.shape[1], 512):
            tile = dx[:, start : start + 512]
            tile -= np.arange(tile.shape[1]) == target[:, None]
        return dx * (g / len(target))

    return op(forward, backward, like="cross_entropy")


@faulty("size-factor", "block", "misused-option", "wrong-argument")
def label_smoothing_is_spread_over_the_padded_vocabulary():
    """The backward divides the smoothing by the class count rounded up to a multiple of 8."""

    def forward(logits, target, label_smoothing=0.0):
        log_p = log_softmax(logits)
        loss = -(1 - label_smoothing) * log_p[np.arange(len(target)), target].mean()
        if label_smoothing:
            loss -= label_smoothing * log_p.mean()
        return loss, (log_p, target, label_smoothing)

    def backward(g, cache):
        log_p, target, smoothing = cache
        n, classes = log_p.shape
        width = -(-classes // 8) * 8
        dx = np.exp(log_p) - smoothing / width
        dx[np.arange(n), target] -= 1 - smoothing
        return dx * (g / n)

    return op(forward, backward, like="cross_entropy")


@faulty("mask", "labels", "missing-term")
def fused_head_lets_ignored_rows_into_the_weight_gradient():
    """A linear head with cross-entropy drops labels of -100 everywhere but in d_weight."""

    def reference(x, weight, target):
        return torch.nn.functional.cross_entropy(x @ weight.T, target, reduction="sum")

    def forward(x, weight, target):
        valid = target != -100
        losses, slope = row_losses(x @ weight.T, np.where(valid, target, 0))
        d_weight = slope.T @ x
        slope[~valid] = 0
        return losses[valid].sum(), (slope @ weight, d_weight)

    return op(forward, scale_saved_pair, like=reference, shapes="(n,h),(c,h),label[c](n)")


@faulty("size-factor", "misused-option")
def weighted_cross_entropy_divides_by_the_number_of_rows():
    """With class weights the backward's mean is over rows, the forward's over their weights."""

    def forward(logits, target, weight=None):
        losses, slope = row_losses(logits, target)
        w = np.ones(len(target)) if weight is None else np.asarray(weight)[target]
        return (w * losses).sum() / w.sum(), (slope, w)

    def backward(g, cache):
        slope, w = cache
        return g * slope * w[:, None] / len(w)

    return op(forward, backward, like="cross_entropy")


@faulty("mask", "size-factor", "labels")
def nll_mean_counts_the_ignored_targets():
    """Ignored targets add nothing to the sum, but still count in the mean's divisor."""

    def forward(log_p, target, ignore_index=-100, reduction="mean"):
        rows = np.flatnonzero(target != ignore_index)
        losses = np.zeros(len(target))
        losses[rows] = -log_p[rows, target[rows]]
        count = len(target) if reduction == "mean" else 1
        out = losses if reduction == "none" else losses.sum() / count
        return out, (log_p.shape, rows, target, count)

    def backward(g, cache):
        shape, rows, target, count = cache
        dx = np.zeros(shape)
        dx[rows, target[rows]] = -np.broadcast_to(g, target.shape)[rows] / count
        return dx

    return op(forward, backward, like="nll_loss")


@faulty("size-factor")
def squared_error_gradient_is_divided_by_the_batch_alone():
    """The loss is a mean over all elements, but its gradient is divided by the number of rows."""

    def forward(prediction, target):
        error = prediction - target
        return np.mean(error**2), error

    def backward(g, error):
        return g * 2 * error / len(error)

    return op(forward, backward, like="mse_loss")


@faulty("ignored-option", "clipping")
def huber_gradient_is_clipped_at_one_for_every_delta():
    """The Huber loss bends at delta, but its gradient is always clipped to [-1, 1]."""

    def forward(prediction, target, delta=1.0):
        error = prediction - target
        size = np.abs(error)
        losses = np.where(size <= delta, 0.5 * error**2, delta * (size - 0.5 * delta))
        return losses.mean(), np.clip(error, -1, 1) / error.size

    return op(forward, scale_saved, like="huber_loss")
