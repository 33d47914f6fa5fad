"""Fused and plain losses, each with one bug."""

import numpy as np
import torch

from scratchnet_conformance import loss
from tests.collection.registry import faulty, op


def _log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _one_hot(target, classes):
    return target[:, None] == np.arange(classes)


def _scaled(g, gradient):
    return g * gradient


@faulty("block", "size-factor", "accumulation")
def chunked_cross_entropy_averages_its_chunk_means():
    """Chunks of 128 rows count equally, so the rows of a short last chunk weigh too much."""

    def forward(logits, target):
        starts = range(0, len(logits), 128)
        total, gradient = 0, np.empty_like(logits)
        for start in starts:
            span = slice(start, start + 128)
            log_p, hot = _log_softmax(logits[span]), _one_hot(target[span], logits.shape[1])
            count = len(log_p) * len(starts)
            total -= log_p[hot].sum() / count
            gradient[span] = (np.exp(log_p) - hot) / count
        return total, gradient

    return op(forward, _scaled, like="cross_entropy")


@faulty("mask", "labels", "misused-option")
def fused_smoothing_term_reaches_ignored_rows():
    """The label-smoothing term is taken off the gradient after ignored rows have been zeroed."""

    def forward(logits, target, ignore_index=-100, label_smoothing=0.0):
        live, classes = target != ignore_index, logits.shape[1]
        log_p, hot = _log_softmax(logits), _one_hot(target, classes)
        rows = -(1 - label_smoothing) * np.where(hot, log_p, 0).sum(1)
        if label_smoothing:
            rows -= label_smoothing * log_p.mean(1)
        gradient = (np.exp(log_p) - (1 - label_smoothing) * hot) * live[:, None]
        gradient -= label_smoothing / classes
        with np.errstate(invalid="ignore"):
            value = rows[live].sum() / live.sum()
        return value, gradient / max(live.sum(), 1)

    return op(forward, _scaled, like="cross_entropy")


@faulty("mutation")
def fused_cross_entropy_stores_its_gradient_over_the_logits():
    """To save memory the forward writes the gradient into the caller's logits."""

    def forward(logits, target):
        log_p, hot = _log_softmax(logits), _one_hot(target, logits.shape[1])
        gradient = np.divide(np.exp(log_p) - hot, len(target), out=logits)
        return -log_p[hot].mean(), gradient

    return op(forward, _scaled, like="cross_entropy")


@faulty("misused-option", "missing-term")
def positive_weight_is_spread_over_both_terms_of_a_soft_label():
    """The positive weight becomes a weight per element, which is right for 0 and 1 labels only."""

    def forward(logits, target, pos_weight=None):
        boost = 1 if pos_weight is None else pos_weight
        weight = boost * target + (1 - target)
        yes, no = weight * target, weight * (1 - target)
        value = yes * np.logaddexp(0, -logits) + no * np.logaddexp(0, logits)
        return value.mean(), (no * _sigmoid(logits) - yes * _sigmoid(-logits)) / logits.size

    return op(forward, _scaled, like="binary_cross_entropy_with_logits")


@faulty("ignored-option", "misused-option", "factor", "clipping")
def huber_outer_slope_is_one_for_every_delta():
    """Beyond delta the gradient is the bare sign of the error, without the factor delta."""

    def forward(prediction, target, delta=1.0):
        error = prediction - target
        inner = np.abs(error) <= delta
        value = np.where(inner, error**2 / 2, delta * (np.abs(error) - delta / 2))
        return value.mean(), np.where(inner, error, np.sign(error)) / error.size

    return op(forward, _scaled, like="huber_loss")


@faulty("size-factor")
def squared_error_gradient_divides_by_rows_alone():
    """The loss is a mean over all elements, while its gradient divides by the number of rows."""

    def value(prediction, target):
        return np.mean((prediction - target) ** 2)

    def gradient(prediction, target):
        return 2 * (prediction - target) / len(prediction)

    return op(*loss(value, gradient), like="mse_loss")


@faulty("zeros", "overflow")
def divergence_takes_the_log_of_a_zero_target():
    """A target of exactly 0 gives 0 * log(0), so the loss is NaN where the term should vanish."""

    def forward(log_q, target):
        with np.errstate(divide="ignore", invalid="ignore"):
            terms = target * np.log(target) - target * log_q
        return terms.sum() / len(target), -target / len(target)

    def divergence(log_q, target):
        return torch.nn.functional.kl_div(log_q, target, reduction="batchmean")

    return op(forward, _scaled, like=divergence, shapes="(n,c),constant+probability(n,c)")


@faulty("size-factor", "missing-term")
def hinge_pulls_the_true_class_once_however_many_violate():
    """The true class gets a gradient of -1 if any margin is violated, not -1 for each."""

    def forward(scores, target):
        hot = _one_hot(target, scores.shape[1])
        margins = np.where(hot, 0, np.maximum(scores - scores[hot][:, None] + 1, 0))
        violated = margins > 0
        gradient = violated.astype(scores.dtype)
        gradient[hot] -= violated.any(1)
        return margins.mean(), gradient / scores.size

    def hinge(scores, target):
        margins = torch.relu(scores - scores.gather(1, target[:, None]) + 1)
        return margins.scatter(1, target[:, None], 0.0).mean()

    return op(forward, _scaled, like=hinge, shapes="(n,c),index[c](n)")
