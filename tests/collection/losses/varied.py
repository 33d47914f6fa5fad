"""Correct losses, from plain formulas to chunked and fused ones."""

import numpy as np
import torch

from scratchnet_conformance import loss
from tests.collection.registry import correct, op


def reduced(values, reduction):
    """The reduced loss, and what its upstream gradient is to be divided by."""
    if reduction == "none":
        return values, 1
    count = values.size if reduction == "mean" else 1
    return values.sum() / count, count


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@correct
def squared_error_added_up_in_a_loop():
    """Mean squared error as a running total over the examples."""

    def value(prediction, target):
        examples, outputs = prediction.shape
        if target.shape != prediction.shape:
            raise ValueError("give one target for each prediction")
        total = 0.0
        for i in range(examples):
            miss = prediction[i] - target[i]
            total += np.dot(miss, miss)
        return total / examples / outputs

    def gradient(prediction, target):
        examples, outputs = prediction.shape
        return -2 * (target - prediction) / examples / outputs

    return op(*loss(value, gradient), like="mse_loss")


@correct
def another_absolute_error_counts_a_tie_as_too_high():
    """Mean absolute error whose slope is plus one where the prediction is exact."""

    def value(prediction, target):
        if target.shape != prediction.shape:
            raise ValueError("give one target for each prediction")
        return np.mean(np.abs(prediction - target))

    def gradient(prediction, target):
        return np.where(prediction >= target, 1.0, -1.0) / prediction.size

    return op(*loss(value, gradient), like="l1_loss")


@correct
def huber_loss_from_one_clipped_difference():
    """Huber loss with no branches, where the clipped difference is also the slope."""

    def forward(prediction, target, reduction="mean", delta=1.0):
        miss = prediction - target
        slope = np.clip(miss, -delta, delta)
        value, count = reduced(slope * (miss - slope / 2), reduction)
        return value, (slope / count, prediction.shape)

    def backward(g, cache):
        slope, shape = cache
        full = (g * slope).sum(tuple(range(slope.ndim - len(shape))))
        return full.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)

    return op(forward, backward, like="huber_loss")


@correct
def logit_loss_as_two_weighted_softplus_terms():
    """Binary cross-entropy on logits, with broadcast weights for entries and positives."""

    def forward(logits, target, weight=None, reduction="mean", pos_weight=None):
        yes = target if pos_weight is None else target * pos_weight
        no = 1 - target
        if weight is not None:
            yes, no = yes * weight, no * weight
        if_yes, if_no = np.logaddexp(0, -logits), np.logaddexp(0, logits)
        value, count = reduced(yes * if_yes + no * if_no, reduction)
        return value, (no * np.exp(-if_yes) - yes * np.exp(-if_no)) / count

    def backward(g, slope):
        return g * slope

    return op(forward, backward, like="binary_cross_entropy_with_logits")


@correct
def binary_cross_entropy_with_floored_logarithms():
    """The textbook formula, with the floors that torch puts on its logs and its divisor."""
    floor = float(np.float32(1e-12))

    def value(p, target):
        with np.errstate(divide="ignore"):
            log_yes = np.maximum(np.log(p), -100)
            log_no = np.maximum(np.log1p(-p), -100)
        return -np.mean(target * log_yes + (1 - target) * log_no)

    def gradient(p, target):
        return (p - target) / np.maximum(p * (1 - p), floor) / p.size

    return op(*loss(value, gradient), like="binary_cross_entropy")


@correct
def cross_entropy_streams_over_class_chunks():
    """Single precision cross-entropy with a running maximum and ignored targets."""

    def forward(logits, target, reduction="mean", ignore_index=-100):
        n, classes = logits.shape
        top = np.full(n, np.finfo(logits.dtype).min, logits.dtype)
        total = np.zeros(n, logits.dtype)
        with np.errstate(over="ignore"):
            for start in range(0, classes, 128):
                chunk = logits[:, start : start + 128]
                new_top = np.maximum(top, chunk.max(1))
                total = total * np.exp(top - new_top) + np.exp(chunk - new_top[:, None]).sum(1)
                top = new_top
        live = np.flatnonzero(target != ignore_index)
        values = np.zeros(n, logits.dtype)
        values[live] = (top[live] - logits[live, target[live]]) + np.log(total[live])
        count = len(live) if reduction == "mean" else 1
        with np.errstate(invalid="ignore"):
            out = values if reduction == "none" else values.sum() / count
        return out, (logits, target, live, top, total, max(count, 1))

    def backward(g, cache):
        logits, target, live, top, total, count = cache
        dx = np.zeros(logits.shape, logits.dtype)
        for start in range(0, logits.shape[1], 128):
            at = np.s_[live, start : start + 128]
            dx[at] = np.exp(logits[at] - top[live, None]) / total[live, None]
        dx[live, target[live]] -= 1
        dx *= np.reshape(g, (-1, 1)) / count
        return dx

    return op(forward, backward, like="cross_entropy", dtype="float32")


@correct
def cross_entropy_against_a_weighted_soft_target():
    """Class weights, smoothing and ignored targets, all folded into one table of masses."""

    def forward(
        logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
    ):
        axis = min(1, logits.ndim - 1)
        log_p = log_softmax(np.moveaxis(logits, axis, -1), -1)
        classes = log_p.shape[-1]
        weight = np.ones(classes) if weight is None else np.asarray(weight)
        target = np.asarray(target)[..., None]
        live = (target != ignore_index) * weight
        hit = (target == np.arange(classes)) * live
        mass = (1 - label_smoothing) * hit + label_smoothing / classes * live
        values = -(mass * np.where(mass == 0, 0, log_p)).sum(-1)
        slope = np.exp(log_p) * mass.sum(-1, keepdims=True) - mass
        count = hit.sum() if reduction == "mean" else 1.0
        with np.errstate(invalid="ignore", divide="ignore"):
            out = values if reduction == "none" else values.sum() / count
        return out, (slope / (count or 1.0), axis)

    def backward(g, cache):
        slope, axis = cache
        return np.moveaxis(slope * np.asarray(g)[..., None], -1, axis)

    return op(forward, backward, like="cross_entropy")


@correct
def negative_log_likelihood_picked_in_a_loop():
    """The mean of minus the log probability of each example's right answer."""

    def forward(log_p, target):
        examples, classes = log_p.shape
        total = 0.0
        for i in range(examples):
            total -= log_p[i, target[i]]
        return total / examples, (target, classes)

    def backward(g, cache):
        target, classes = cache
        slope = np.zeros((len(target), classes))
        for i, answer in enumerate(target):
            slope[i, answer] = -g / len(target)
        return slope

    return op(forward, backward, like="nll_loss")


@correct
def output_layer_fused_with_summed_cross_entropy():
    """Logits exist for 32 rows at a time, and both gradients are made in the forward pass."""

    def forward(hidden, weight, target):
        n, _ = hidden.shape
        total, dhidden, dweight = 0.0, np.zeros(hidden.shape), np.zeros(weight.shape)
        for start in range(0, n, 32):
            rows = start + np.flatnonzero(target[start : start + 32] != -100)
            log_p = log_softmax(hidden[rows] @ weight.T, 1)
            answers = np.arange(len(rows)), target[rows]
            total -= log_p[answers].sum()
            dlogits = np.exp(log_p)
            dlogits[answers] -= 1
            dhidden[rows] = dlogits @ weight
            dweight += dlogits.T @ hidden[rows]
        return total, (dhidden, dweight)

    def backward(g, cache):
        return g * cache[0], g * cache[1]

    def reference(hidden, weight, target):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target, reduction="sum")

    return op(forward, backward, like=reference, shapes="(n,f),(c,f),label[c](n)")
