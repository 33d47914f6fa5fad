"""Faulty losses: fused and chunked cross-entropies, library options and a lesson."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _log_softmax(x):
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _row_losses(logits, target):
    """Each row's cross-entropy, and its gradient."""
    log_p, rows = _log_softmax(logits), np.arange(len(target))
    grad = np.exp(log_p)
    grad[rows, target] -= 1
    return -log_p[rows, target], grad


def _reduce(values, reduction):
    """The reduced loss, and what the reduction divides by."""
    count = values.size if reduction == "mean" else 1
    return (values if reduction == "none" else values.sum() / count), count


def _scaled(g, grad):
    return g * grad


@faulty("mutation")
def fused_cross_entropy_stores_its_gradient_in_the_logits():
    """To save memory the forward overwrites the caller's logits with their gradient."""

    def forward(logits, target):
        losses, grad = _row_losses(logits, target)
        buffer = np.ascontiguousarray(logits)
        buffer[...] = grad / len(target)
        return losses.mean(), buffer

    return op(forward, _scaled, like="cross_entropy")


@faulty("block", "size-factor", "accumulation")
def chunked_linear_cross_entropy_averages_chunk_means():
    """Chunks of 64 tokens count equally, so the tokens of a short last chunk weigh too much."""

    def reference(hidden, weight, target):
        return torch.nn.functional.cross_entropy(hidden @ weight.T, target)

    def forward(hidden, weight, target):
        starts = range(0, len(hidden), 64)
        total, d_hidden, d_weight = 0.0, np.zeros_like(hidden), np.zeros_like(weight)
        for start in starts:
            rows = slice(start, start + 64)
            losses, grad = _row_losses(hidden[rows] @ weight.T, target[rows])
            share = 1 / (len(losses) * len(starts))
            total += share * losses.sum()
            d_hidden[rows] = share * grad @ weight
            d_weight += share * grad.T @ hidden[rows]
        return total, (d_hidden, d_weight)

    def backward(g, cache):
        return g * cache[0], g * cache[1]

    return op(forward, backward, like=reference, shapes="(n,d),(c,d),index[c](n)")


@faulty("missing-term")
def soft_capped_cross_entropy_skips_the_cap_derivative():
    """Logits are capped by 30 tanh(x / 30), but the gradient is not chained through the tanh."""

    def reference(logits, target):
        return torch.nn.functional.cross_entropy(30 * torch.tanh(logits / 30), target)

    def forward(logits, target):
        squashed = np.tanh(logits / 30)
        losses, grad = _row_losses(30 * squashed, target)
        return losses.mean(), grad / len(target)

    return op(forward, _scaled, like=reference, shapes="(n,c),index[c](n)", dtype="float32")


@faulty("block", "size-factor", "misused-option")
def label_smoothing_is_spread_over_each_tile():
    """The backward spreads the smoothing over a tile of 512 classes, not over the vocabulary."""

    def forward(logits, target, label_smoothing=0.0):
        log_p = _log_softmax(logits)
        picked = log_p[np.arange(len(target)), target]
        losses = -(1 - label_smoothing) * picked - label_smoothing * log_p.mean(1)
        return losses.mean(), (log_p, target, label_smoothing)

    def backward(g, cache):
        log_p, target, smoothing = cache
        grad = np.exp(log_p)
        for start in range(0, grad.shape[1], 512):
            tile = grad[:, start : start + 512]
            tile -= smoothing / tile.shape[1]
        grad[np.arange(len(target)), target] -= 1 - smoothing
        return g * grad / len(target)

    return op(forward, backward, like="cross_entropy")


@faulty("mask", "labels", "ignored-option")
def ignored_tokens_keep_their_softmax_gradient():
    """Ignored rows skip the one-hot and the loss, but their gradient is left as the softmax."""

    def forward(logits, target, ignore_index=-100, reduction="mean"):
        live = target != ignore_index
        log_p = _log_softmax(logits)
        losses = np.zeros(len(target), logits.dtype)
        losses[live] = -log_p[live, target[live]]
        grad = np.exp(log_p)
        grad[live, target[live]] -= 1
        count = live.sum() if reduction == "mean" else 1
        out = losses if reduction == "none" else losses.sum() / count
        return out, grad / max(count, 1)

    def backward(g, grad):
        return np.reshape(g, (-1, 1)) * grad

    return op(forward, backward, like="cross_entropy")


@faulty("size-factor", "misused-option")
def weighted_nll_backward_divides_by_the_batch():
    """The forward's mean divides by the targets' total weight, the backward's by their number."""

    def forward(log_p, target, weight=None):
        picked = np.ones(len(target)) if weight is None else weight[target]
        loss = -(picked * log_p[np.arange(len(target)), target]).sum() / picked.sum()
        return loss, (log_p.shape, target, picked)

    def backward(g, cache):
        shape, target, picked = cache
        grad = np.zeros(shape)
        grad[np.arange(len(target)), target] = -g * picked / len(target)
        return grad

    return op(forward, backward, like="nll_loss")


@faulty("misused-option", "missing-term")
def pos_weight_scales_only_the_target_in_the_gradient():
    """The gradient is sigmoid(x) - pos_weight * t, without the weight's share of the sigmoid."""

    def forward(x, t, pos_weight=None, reduction="mean"):
        w = 1.0 if pos_weight is None else pos_weight
        log_p, log_q = -np.logaddexp(0, -x), -np.logaddexp(0, x)
        out, count = _reduce(-w * t * log_p - (1 - t) * log_q, reduction)
        return out, (np.exp(log_p) - w * t) / count

    return op(forward, _scaled, like="binary_cross_entropy_with_logits")


@faulty("misused-option", "ignored-option", "missing-term", "factor")
def huber_tails_have_unit_slope():
    """Past delta the gradient is the error's sign, not delta times it."""

    def forward(y, t, delta=1.0, reduction="mean"):
        error = y - t
        near = np.abs(error) <= delta
        values = np.where(near, error**2 / 2, delta * (np.abs(error) - delta / 2))
        out, count = _reduce(values, reduction)
        return out, np.where(near, error, np.sign(error)) / count

    return op(forward, _scaled, like="huber_loss")


@faulty("size-factor")
def mse_gradient_divides_by_rows_only():
    """The loss is a mean over every element, but its gradient is divided by the batch size."""

    def forward(y, t):
        return np.mean((y - t) ** 2), y - t

    def backward(g, error):
        return g * 2 * error / len(error)

    return op(forward, backward, like="mse_loss")
