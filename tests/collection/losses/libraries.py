"""Correct losses, as fused kernels, as library ops and as exercises."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def tiles(size, block):
    return [slice(start, start + block) for start in range(0, size, block)]


def sum_to(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def reduce_terms(terms, reduction, count):
    """The reduced loss, summed in two stages, and the factor that its gradient carries."""
    if reduction == "none":
        return terms, 1
    flat = np.ravel(terms)
    total = np.array([flat[t].sum() for t in tiles(flat.size, 128)]).sum()
    if reduction == "sum":
        return total, 1
    return (total / count, 1 / count) if count else (total * np.nan, 0)


@correct
def cross_entropy_streamed_over_the_vocabulary():
    """Online cross-entropy with class weights, smoothing, ignored labels and every reduction."""

    def forward(
        logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
    ):
        n, classes = logits.shape
        weight = np.ones(classes) if weight is None else np.asarray(weight)
        live = target != ignore_index
        label = np.where(live, target, 0)
        top, total = np.full(n, -np.inf), np.zeros(n)
        for t in tiles(classes, 64):
            new = np.maximum(top, logits[:, t].max(1))
            shift = np.where(np.isneginf(new), 0, new)
            total = total * np.exp(top - shift) + np.exp(logits[:, t] - shift[:, None]).sum(1)
            top = new
        hard, soft = (1 - label_smoothing) * weight[label], label_smoothing / classes * weight
        terms = hard * ((top - logits[np.arange(n), label]) + np.log(total))
        if label_smoothing:
            for t in tiles(classes, 64):
                terms += ((top[:, None] - logits[:, t]) + np.log(total)[:, None]) @ soft[t]
        value, factor = reduce_terms(np.where(live, terms, 0), reduction, weight[label][live].sum())
        return value, (logits, label, top, total, hard, soft, live * factor)

    def backward(g, cache):
        logits, label, top, total, hard, soft, factor = cache
        dx = np.empty(logits.shape)
        mass = ((hard + soft.sum()) / total)[:, None]
        for t in tiles(logits.shape[1], 64):
            dx[:, t] = np.exp(logits[:, t] - top[:, None]) * mass - soft[t]
        dx[np.arange(label.size), label] -= hard
        return dx * (g * factor)[:, None]

    return op(forward, backward, like="cross_entropy")


@correct
def fused_projection_and_cross_entropy():
    """A projection and summed cross-entropy in row chunks, with gradients made in the forward."""

    def reference(x, weight, target):
        return torch.nn.functional.cross_entropy(x @ weight.T, target, reduction="sum")

    def forward(x, weight, target):
        value, dx, dw = np.float64(0), np.zeros(x.shape), np.zeros(weight.shape)
        kept = np.flatnonzero(target != -100)
        for t in tiles(kept.size, 16):
            rows = kept[t]
            picks = np.arange(rows.size), target[rows]
            z = x[rows] @ weight.T
            z -= z.max(1, keepdims=True)
            z -= np.log(np.exp(z).sum(1, keepdims=True))
            value -= z[picks].sum()
            np.exp(z, out=z)
            z[picks] -= 1
            dx[rows] = z @ weight
            dw += z.T @ x[rows]
        return value, (dx, dw)

    def backward(g, cache):
        return tuple(g * part for part in cache)

    return op(forward, backward, like=reference, shapes="(n,i),(c,i),label[c](n)")


@correct
def fused_logistic_loss_with_partial_sums():
    """A float32 weighted logistic loss that shares one exponential and sums block by block."""

    def forward(logits, target, weight=None, reduction="mean", pos_weight=None):
        on, off = target, 1 - target
        if pos_weight is not None:
            on = on * np.asarray(pos_weight, logits.dtype)
        if weight is not None:
            on, off = (side * np.asarray(weight, logits.dtype) for side in (on, off))
        small = np.exp(-np.abs(logits))
        tail = np.log1p(small)
        terms = on * (np.maximum(-logits, 0) + tail) + off * (np.maximum(logits, 0) + tail)
        slope = np.where(logits >= 0, off - on * small, off * small - on) / (1 + small)
        value, factor = reduce_terms(terms, reduction, terms.size)
        return value, slope * factor

    def backward(g, slope):
        return (g * slope).astype(slope.dtype)

    return op(forward, backward, like="binary_cross_entropy_with_logits", dtype="float32")


@correct
def squared_error_with_broadcasting():
    """Squared error of any rank that broadcasts both ways and counts the broadcast elements."""

    def forward(prediction, target, reduction="mean"):
        gap = prediction - target
        value, factor = reduce_terms(gap * gap, reduction, gap.size)
        return value, lambda g: sum_to(2 * factor * g * gap, prediction.shape)

    return op(forward, lambda g, pull: pull(g), like="mse_loss")


@correct
def huber_composed_from_a_shared_minimum():
    """Huber loss from abs and a minimum that halves its ties, differentiated piece by piece."""

    def forward(prediction, target, reduction="mean", delta=1.0):
        gap = prediction - target
        size = np.abs(gap)
        inner = np.minimum(size, delta)
        value, factor = reduce_terms(inner * (size - inner / 2), reduction, gap.size)
        share = (size < delta) + 0.5 * (size == delta)
        return value, (factor * np.sign(gap) * (inner + share * (size - inner)), prediction.shape)

    def backward(g, cache):
        slope, shape = cache
        return sum_to(g * slope, shape)

    return op(forward, backward, like="huber_loss")


@correct
def nll_gathered_along_the_class_axis():
    """Weighted negative log-likelihood of any rank, with classes on axis one and ignored labels."""

    def forward(log_p, target, weight=None, ignore_index=-100, reduction="mean"):
        axis = min(1, log_p.ndim - 1)
        live = target != ignore_index
        label = np.where(live, target, 0)
        share = np.where(live, 1.0 if weight is None else np.asarray(weight)[label], 0)
        index = np.expand_dims(label, axis)
        picked = np.where(live, np.take_along_axis(log_p, index, axis).squeeze(axis), 0)
        value, factor = reduce_terms(-share * picked, reduction, share.sum())
        return value, (log_p.shape, axis, index, -share * factor)

    def backward(g, cache):
        shape, axis, index, slope = cache
        dx = np.zeros(shape)
        np.put_along_axis(dx, index, np.expand_dims(g * slope, axis), axis)
        return dx

    return op(forward, backward, like="nll_loss")


@correct
def cross_entropy_indexed_by_range():
    """Mean cross-entropy of two-axis scores, indexed with range and returned as a Python float."""

    def forward(scores, y):
        shifted = scores - scores.max(axis=-1, keepdims=True)
        sums = np.exp(shifted).sum(axis=1)
        losses = [np.log(sums[i]) - shifted[i, y[i]] for i in range(len(y))]
        return float(sum(losses)) / len(scores), ((np.exp(shifted).T / sums).T, y)

    def backward(g, cache):
        probabilities, y = cache
        d_scores = probabilities.copy()
        d_scores[range(len(y)), y] -= 1
        return g * d_scores / d_scores.shape[0]

    return op(forward, backward, like="cross_entropy")


@correct
def binary_cross_entropy_with_floored_logs():
    """Two-axis binary cross-entropy with the standard floors on its logs and its denominator."""

    def forward(p, y):
        rows, columns = p.shape
        with np.errstate(divide="ignore"):
            terms = y * np.maximum(np.log(p), -100) + (1 - y) * np.maximum(np.log1p(-p), -100)
        return -terms.sum(axis=1).sum() / (rows * columns), (p, y)

    def backward(g, cache):
        p, y = cache
        floor = float(np.float32(1e-12))  # torch keeps this constant in single precision
        return g * (p - y) / np.maximum(p * (1 - p), floor) / len(p) / p.shape[1]

    return op(forward, backward, like="binary_cross_entropy")


@correct
def absolute_error_leaning_upward_at_zero():
    """Two-axis mean absolute error, as a mean of row means, with slope one where it is zero."""

    def forward(prediction, target):
        total = 0.0
        for i in range(len(prediction)):
            total += float(np.abs(prediction[i] - target[i]).mean(axis=-1))
        return total / len(prediction), prediction >= target

    def backward(g, above):
        return g * np.where(above, 1.0, -1.0) / (len(above) * above.shape[1])

    return op(forward, backward, like="l1_loss")
