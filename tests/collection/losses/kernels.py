"""Correct losses: fused and chunked, fully optioned, and plain."""

import math

import numpy as np
import torch.nn.functional as F

from tests.collection.registry import correct, op


def tiles(size, width):
    return [slice(start, min(start + width, size)) for start in range(0, size, width)]


def reduced(losses, reduction, count):
    """The reduced loss, and the factor that the reduction puts on each element's gradient."""
    if reduction == "none":
        return losses, 1.0
    if reduction == "sum":
        return losses.sum(), 1.0
    if count == 0:
        return losses.dtype.type(np.nan), 0.0
    return losses.sum() / count, 1 / count


def unbroadcast(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@correct
def cross_entropy_streams_over_the_vocabulary():
    """Fused float32 cross-entropy that streams over blocks of classes and skips ignored rows."""

    def forward(logits, target, reduction="mean", ignore_index=-100):
        n, classes = logits.shape
        peak, total = np.full(n, -np.inf, logits.dtype), np.zeros(n, logits.dtype)
        for tile in tiles(classes, 64):
            raised = np.maximum(peak, logits[:, tile].max(1))
            shift = np.where(np.isneginf(raised), 0, raised)
            total = total * np.exp(peak - shift) + np.exp(logits[:, tile] - shift[:, None]).sum(1)
            peak = raised
        live = target != ignore_index
        picked = logits[np.arange(n), np.where(live, target, 0)]
        losses = np.where(live, (peak - picked) + np.log(total), 0)
        loss, factor = reduced(losses, reduction, int(live.sum()))
        return loss, (logits, target, live, peak, total, factor)

    def backward(g, cache):
        logits, target, live, peak, total, factor = cache
        scale = np.where(live, np.asarray(g, logits.dtype) * factor, 0)[:, None]
        dx = np.empty_like(logits)
        for tile in tiles(logits.shape[1], 64):
            p = np.exp(logits[:, tile] - peak[:, None]) / total[:, None]
            dx[:, tile] = scale * (p - (np.arange(tile.start, tile.stop) == target[:, None]))
        return dx

    return op(forward, backward, like="cross_entropy", dtype="float32")


@correct
def projection_and_cross_entropy_fused_by_chunks():
    """An output projection and summed loss that finds its gradients in the forward, by chunks."""

    def reference(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight), target, reduction="sum")

    def forward(hidden, weight, target):
        loss, dh, dw = 0.0, np.zeros_like(hidden), np.zeros_like(weight)
        for chunk in tiles(len(hidden), 16):
            rows = chunk.start + np.flatnonzero(target[chunk] != -100)
            log_p = log_softmax(hidden[rows] @ weight.T, 1)
            at_target = np.arange(len(rows)), target[rows]
            loss -= log_p[at_target].sum()
            d_logits = np.exp(log_p)
            d_logits[at_target] -= 1
            dh[rows] = d_logits @ weight
            dw += d_logits.T @ hidden[rows]
        return loss, (dh, dw)

    def backward(g, cache):
        return tuple(g * saved for saved in cache)

    return op(forward, backward, like=reference, shapes="(n,f),(c,f),label[c](n)")


@correct
def squared_error_reduced_by_a_lane_tree():
    """Float32 squared error, summed by halving 64 lanes per block and then adding the blocks."""

    def forward(prediction, target, reduction="mean"):
        if prediction.shape != target.shape:
            raise ValueError("the kernel takes arrays of one shape")
        error = prediction - target
        if reduction == "none":
            return error * error, (error, 1)
        lanes = np.pad((error * error).reshape(-1), (0, -error.size % 64)).reshape(-1, 64)
        for half in (32, 16, 8, 4, 2, 1):
            lanes = lanes[:, :half] + lanes[:, half:]
        count = error.size if reduction == "mean" else 1
        return lanes.sum() / count, (error, count)

    def backward(g, cache):
        error, count = cache
        return error * (2 / count) * g

    return op(forward, backward, like="mse_loss", dtype="float32")


@correct
def cross_entropy_with_every_option_and_extra_axes():
    """Library cross-entropy with class weights, smoothing, ignored labels and trailing axes."""

    def forward(
        logits, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0.0
    ):
        axis = min(1, logits.ndim - 1)
        log_p = log_softmax(np.moveaxis(logits, axis, -1), -1)
        classes = log_p.shape[-1]
        weight = np.ones(classes, logits.dtype) if weight is None else np.asarray(weight)
        live = np.asarray(target != ignore_index)
        hot = np.arange(classes) == np.asarray(target)[..., None]
        mass = live[..., None] * weight * ((1 - label_smoothing) * hot + label_smoothing / classes)
        losses = -(mass * np.where(mass == 0, 0, log_p)).sum(-1)
        loss, factor = reduced(losses, reduction, weight[target[live]].sum())
        return loss, (log_p, mass, factor, axis)

    def backward(g, cache):
        log_p, mass, factor, axis = cache
        dx = np.exp(log_p) * mass.sum(-1, keepdims=True) - mass
        return np.moveaxis(dx * np.asarray(g * factor)[..., None], -1, axis)

    return op(forward, backward, like="cross_entropy")


@correct
def logit_loss_as_two_weighted_softpluses():
    """Library binary cross-entropy on logits, with both weights and no cancelling terms."""

    def forward(logits, target, weight=None, pos_weight=None, reduction="mean"):
        positive = target if pos_weight is None else target * pos_weight
        negative = 1 - target
        if weight is not None:
            positive, negative = positive * weight, negative * weight
        up, down = np.logaddexp(0, logits), np.logaddexp(0, -logits)
        loss, factor = reduced(positive * down + negative * up, reduction, logits.size)
        return loss, factor * (negative * np.exp(-down) - positive * np.exp(-up))

    def backward(g, slope):
        return g * slope

    return op(forward, backward, like="binary_cross_entropy_with_logits")


@correct
def huber_loss_from_a_clipped_residual():
    """Library Huber loss, free of branches, whose arguments may broadcast against each other."""

    def forward(prediction, target, reduction="mean", delta=1.0):
        error = prediction - target
        clipped = np.clip(error, -delta, delta)
        loss, factor = reduced(clipped * (error - clipped / 2), reduction, error.size)
        return loss, (clipped * factor, prediction.shape)

    def backward(g, cache):
        slope, shape = cache
        return unbroadcast(g * slope, shape)

    return op(forward, backward, like="huber_loss")


@correct
def absolute_error_leans_right_at_zero():
    """A learner's mean absolute error in loops, which takes slope +1 where the error is zero."""

    def forward(prediction, target):
        n, f = prediction.shape
        if target.shape != (n, f):
            raise ValueError("one target for each prediction")
        errors = [prediction[i, j] - target[i, j] for i in range(n) for j in range(f)]
        signs = np.array([1.0 if error >= 0 else -1.0 for error in errors]).reshape(n, f)
        return math.fsum(abs(error) for error in errors) / (n * f), signs

    def backward(g, signs):
        return g * signs / signs.size

    return op(forward, backward, like="l1_loss")


@correct
def negative_log_likelihood_picks_one_entry_per_row():
    """A learner's mean negative log-likelihood, by fancy indexing, with no options."""

    def forward(log_p, target):
        n, _ = log_p.shape
        return -np.mean(log_p[range(n), target]), (target, log_p.shape)

    def backward(g, cache):
        target, (n, classes) = cache
        dx = np.zeros((n, classes))
        dx[range(n), target] = -g / n
        return dx

    return op(forward, backward, like="nll_loss")


@correct
def cross_entropy_one_example_at_a_time():
    """A learner's softmax cross-entropy that loops over examples and returns a Python float."""

    def forward(logits, target):
        n, classes = logits.shape
        total, slopes = 0.0, np.zeros((n, classes))
        for i in range(n):
            scores = logits[i] - logits[i].max()
            normaliser = np.exp(scores).sum()
            total += math.log(normaliser) - float(scores[target[i]])
            slopes[i] = np.exp(scores) / normaliser
            slopes[i, target[i]] -= 1
        return total / n, slopes / n

    def backward(g, slopes):
        return g * slopes

    return op(forward, backward, like="cross_entropy")
