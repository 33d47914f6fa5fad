"""Correct losses, as chunked kernels, library functions and plain lessons."""

import math

import numpy as np
import torch

from scratchnet_conformance import loss
from tests.collection.registry import correct, op


def _reduce(values, reduction):
    """The reduced loss, and what each element's gradient is divided by."""
    if reduction == "none":
        return values, 1
    count = values.size if reduction == "mean" else 1
    return values.sum() / count, count


def _sum_to(grad, shape):
    grad = grad.sum(axis=tuple(range(grad.ndim - len(shape))))
    return grad.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def _class_rows(scores):
    """The scores as rows of classes, and a function that undoes that layout."""
    axis = min(1, scores.ndim - 1)
    last = np.moveaxis(scores, axis, -1)
    return last.reshape(-1, last.shape[-1]), lambda a: np.moveaxis(a.reshape(last.shape), -1, axis)


def _over(top, bottom):
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(top, bottom)


@correct
def cross_entropy_streams_over_classes():
    """An online normaliser over tiles of 128 classes, with weights, smoothing and ignored rows."""

    def forward(
        logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
    ):
        rows, restore = _class_rows(logits)
        count, classes = rows.shape
        weight = np.ones(classes, rows.dtype) if weight is None else np.asarray(weight)
        live = np.ravel(target) != ignore_index
        labels = np.where(live, np.ravel(target), 0)
        peak, total = np.full(count, np.finfo(rows.dtype).min), np.zeros(count, rows.dtype)
        for start in range(0, classes, 128):
            tile = rows[:, start : start + 128]
            higher = np.maximum(peak, tile.max(1))
            total = total * np.exp(peak - higher) + np.exp(tile - higher[:, None]).sum(1)
            peak = higher
        surprise = np.log(total) + (peak - rows[np.arange(count), labels])
        losses = (1 - label_smoothing) * weight[labels] * np.where(live, surprise, 0)
        if label_smoothing > 0:
            for start in range(0, classes, 128):
                tile = np.log(total)[:, None] + (peak[:, None] - rows[:, start : start + 128])
                losses += label_smoothing / classes * (tile @ weight[start : start + 128])
        losses = np.where(live, losses, 0)
        divisor = weight[labels][live].sum() if reduction == "mean" else 1
        cache = rows, restore, labels, live, weight, peak, total, label_smoothing, divisor
        if reduction == "none":
            return losses.reshape(np.shape(target)), cache
        return _over(losses.sum(), divisor), cache

    def backward(g, cache):
        rows, restore, labels, live, weight, peak, total, smoothing, divisor = cache
        classes = rows.shape[1]
        scale = np.where(live, _over(np.ravel(g), divisor), 0)[:, None]
        hard = (1 - smoothing) * weight[labels][:, None]
        mass = hard + smoothing * weight.mean()
        grad = np.empty(rows.shape, rows.dtype)
        for start in range(0, classes, 128):
            ids = np.arange(start, min(start + 128, classes))
            p = np.exp(rows[:, ids] - peak[:, None]) / total[:, None]
            wanted = hard * (ids == labels[:, None]) + smoothing / classes * weight[ids]
            grad[:, ids] = scale * (mass * p - wanted)
        return restore(grad)

    return op(forward, backward, like="cross_entropy")


@correct
def output_head_fused_with_cross_entropy():
    """Logits exist for 16 rows at a time, and the forward already works out both gradients."""

    def reference(hidden, weight, target):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction="sum")

    def forward(hidden, weight, target):
        d_hidden, d_weight, total = np.zeros_like(hidden), np.zeros_like(weight), 0.0
        kept = np.flatnonzero(target != -100)
        for start in range(0, len(kept), 16):
            rows = kept[start : start + 16]
            picked = np.arange(len(rows)), target[rows]
            logits = hidden[rows] @ weight.T
            logits -= logits.max(1, keepdims=True)
            p = np.exp(logits)
            norm = p.sum(1)
            total += (np.log(norm) - logits[picked]).sum()
            p /= norm[:, None]
            p[picked] -= 1
            d_hidden[rows] = p @ weight
            d_weight += p.T @ hidden[rows]
        return np.asarray(total, hidden.dtype), (d_hidden, d_weight)

    def backward(g, cache):
        return g * cache[0], g * cache[1]

    return op(forward, backward, like=reference, shapes="(n,f),(c,f),label[c](n)")


@correct
def squared_error_by_a_lane_reduction():
    """Sixty-four lanes stride over the errors and then fold in halves, in single precision."""

    def forward(prediction, target, reduction="mean"):
        error = prediction - target
        if reduction == "none":
            return error * error, (error, 2.0, prediction.shape)
        lanes = np.zeros(64, error.dtype)
        for part in np.pad(error.ravel(), (0, -error.size % 64)).reshape(-1, 64):
            lanes += part * part
        while len(lanes) > 1:
            lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
        share = 1 / error.size if reduction == "mean" else 1.0
        return lanes[0] * share, (error, 2 * share, prediction.shape)

    def backward(g, cache):
        error, factor, shape = cache
        return _sum_to(error * (g * factor), shape)

    return op(forward, backward, like="mse_loss", dtype="float32")


@correct
def logit_loss_from_two_softplus_terms():
    """Binary cross entropy on logits as two positive terms, with both weights broadcast."""

    def forward(logits, target, weight=None, reduction="mean", pos_weight=None):
        on = target if pos_weight is None else target * pos_weight
        off = 1 - target
        if weight is not None:
            on, off = on * weight, off * weight
        miss, alarm = np.logaddexp(0, -logits), np.logaddexp(0, logits)
        out, count = _reduce(on * miss + off * alarm, reduction)
        return out, (off * np.exp(-miss) - on * np.exp(-alarm)) / count

    def backward(g, slope):
        return g * slope

    return op(forward, backward, like="binary_cross_entropy_with_logits")


@correct
def likelihood_loss_gathers_along_the_class_axis():
    """Negative log likelihood of any rank, with class weights and ignored targets."""

    def forward(log_p, target, weight=None, ignore_index=-100, reduction="mean"):
        axis = min(1, log_p.ndim - 1)
        live = np.expand_dims(target != ignore_index, axis)
        labels = np.where(live, np.expand_dims(target, axis), 0)
        shares = live * (1.0 if weight is None else np.asarray(weight)[labels])
        losses = -shares * np.where(live, np.take_along_axis(log_p, labels, axis), 0)
        divisor = shares.sum() if reduction == "mean" else 1
        out = losses.squeeze(axis) if reduction == "none" else _over(losses.sum(), divisor)
        return out, (log_p.shape, axis, labels, np.where(live, _over(-shares, divisor), 0))

    def backward(g, cache):
        shape, axis, labels, slopes = cache
        grad = np.zeros(shape)
        upstream = np.expand_dims(g, axis) if np.ndim(g) else g
        np.put_along_axis(grad, labels, upstream * slopes, axis)
        return grad

    return op(forward, backward, like="nll_loss")


@correct
def huber_loss_from_one_clipped_error():
    """Huber loss with no branch: the clipped error gives both the value and the slope."""

    def forward(prediction, target, reduction="mean", delta=1.0):
        error = prediction - target
        clipped = np.clip(error, -delta, delta)
        out, count = _reduce(clipped * (error - clipped / 2), reduction)
        return out, (clipped / count, prediction.shape)

    def backward(g, cache):
        slope, shape = cache
        return _sum_to(g * slope, shape)

    return op(forward, backward, like="huber_loss")


@correct
def absolute_error_counts_a_tie_as_too_high():
    """Mean absolute error whose slope is plus one where the guess equals the answer."""

    def value(guess, answer):
        return np.mean(np.abs(guess - answer))

    def gradient(guess, answer):
        return np.where(guess >= answer, 1.0, -1.0) / guess.size

    return op(*loss(value, gradient), like="l1_loss")


@correct
def cross_entropy_example_by_example():
    """A loop over the examples that shifts each row of scores by its largest."""

    def value(scores, labels):
        n, _ = scores.shape
        total = 0.0
        for i in range(n):
            shifted = scores[i] - max(scores[i])
            total += math.log(sum(math.exp(s) for s in shifted)) - shifted[labels[i]]
        return total / n

    def gradient(scores, labels):
        n, classes = scores.shape
        grad = np.zeros((n, classes))
        for i in range(n):
            e = np.exp(scores[i] - max(scores[i]))
            grad[i] = e / sum(e)
            grad[i, labels[i]] -= 1
        return grad / n

    return op(*loss(value, gradient), like="cross_entropy")


@correct
def another_binary_cross_entropy_with_floored_logs():
    """Mean binary cross entropy with torch's floors on the logarithms and on the divisor."""
    floor = float(np.float32(1e-12))

    def value(p, target):
        with np.errstate(divide="ignore"):
            log_yes, log_no = np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)
        return -np.mean(target * log_yes + (1 - target) * log_no)

    def gradient(p, target):
        return (p - target) / np.maximum(p * (1 - p), floor) / p.size

    return op(*loss(value, gradient), like="binary_cross_entropy")
