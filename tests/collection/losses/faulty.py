"""Losses: faulty samples."""

import numpy as np

from ..parts import log_softmax, sigmoid, softmax, softmax_along_dim
from ..registry import faulty, op
from .parts import (
    Quadratic,
    SoftmaxLoss,
    chain,
    cost_op,
    huber_forward,
    one_hot,
    picked,
    plain_bce,
    reduce_rows,
    reduced,
)


def cross_entropy_forward(x, target):
    return -log_softmax(x)[np.arange(len(x)), target].mean(), (softmax(x), target)


@faulty("kink", "overflow")
def l1_sign_by_division():
    """The sign is error / |error|, which is NaN for a perfect prediction."""

    def forward(x, target):
        return np.abs(x - target).mean(), x - target

    return op(forward, lambda g, e: g * e / np.abs(e) / e.size, like="l1_loss")


@faulty("mutation", "leftover-state")
def cross_entropy_subtracts_from_its_cache():
    """One is subtracted from the cached probabilities on every backward call."""

    def backward(g, cache):
        p, target = cache
        p[np.arange(len(p)), target] -= 1
        return g * p / len(p)

    return op(cross_entropy_forward, backward, like="cross_entropy")


@faulty("wrong-axis", "shape", "labels", "repeated-indices", "other")
def cross_entropy_indexes_whole_columns():
    """p[:, target] subtracts every label of the batch from every row."""

    def backward(g, cache):
        p, target = cache[0].copy(), cache[1]
        p[:, target] -= 1
        return g * p / len(p)

    return op(cross_entropy_forward, backward, like="cross_entropy")


@faulty("ignored-option", "misused-option", "clipping")
def huber_slope_clipped_at_one():
    """Backward clips at 1 whatever delta is."""

    def forward(x, target, delta=1.0):
        e = np.abs(x - target)
        return np.where(e < delta, e * e / 2, delta * (e - delta / 2)).mean(), x - target

    return op(forward, lambda g, e: g * e.clip(-1, 1) / e.size, like="huber_loss")


@faulty("ignored-upstream")
def softmax_loss_returns_both_at_once():
    """Loss and gradient are computed together, and the upstream is never applied."""

    def forward(scores, y):
        return SoftmaxLoss.fn(scores, y), SoftmaxLoss.delta(scores, y)

    return op(forward, lambda g, dscores: dscores.copy(), like="cross_entropy")


@faulty("size-factor")
def quadratic_delta_divides_by_rows():
    """The loss averages over outputs while its gradient sums over them."""

    class Cost(Quadratic):
        @staticmethod
        def delta(a, y):
            return 2 * (a - y) / len(a)

    return cost_op(Cost, "mse_loss")


@faulty("shape")
def quadratic_column_against_vector():
    """Predictions become a column while targets stay flat."""

    class Cost:
        @staticmethod
        def fn(a, y):
            return Quadratic.fn(a.reshape(-1, 1), y.ravel())

        @staticmethod
        def delta(a, y):
            return (2 * (a.reshape(-1, 1) - y.ravel()).mean(axis=1) / a.size).reshape(a.shape)

    return cost_op(Cost, "mse_loss")


@faulty("overflow", "lost-precision")
def softmax_loss_logs_the_probability():
    """The softmax is shifted, but the logarithm of an underflowed probability is infinite."""

    class Cost(SoftmaxLoss):
        @staticmethod
        def fn(scores, y):
            return -np.log(softmax_along_dim(scores)[0][np.arange(len(y)), y]).mean()

    return cost_op(Cost, "cross_entropy")


@faulty("overflow", "eps", "clipping")
def binary_cost_guards_only_the_value():
    """The loss is guarded, while its gradient is 0 / 0 at a certain and right prediction."""

    class Cost:
        @staticmethod
        def fn(a, y):
            return -np.mean(y * np.log(a).clip(-100) + (1 - y) * np.log1p(-a).clip(-100))

        @staticmethod
        def delta(a, y):
            return (a - y) / (a * (1 - a)) / a.size

    return cost_op(Cost, "binary_cross_entropy")


@faulty("wrong-function", "missing-term", "other")
def categorical_cost_with_binary_delta():
    """The gradient is the binary loss's, which a diagonal softmax backward would cancel."""

    class Cost:
        @staticmethod
        def fn(logp, y):
            return -logp[np.arange(len(y)), y].mean()

        @staticmethod
        def delta(logp, y):
            p = np.exp(np.minimum(logp, -1e-12))
            grad = p / (1 - p)
            grad[np.arange(len(y)), y] = -1
            return grad / len(y)

    return cost_op(Cost, "nll_loss")


@faulty("integer", "labels", "overflow", "other", "block")
def softmax_loss_labels_in_a_byte():
    """Labels are stored as int8, so classes from 128 on wrap around."""

    class Cost(SoftmaxLoss):
        @staticmethod
        def delta(scores, y):
            return SoftmaxLoss.delta(scores, y.astype(np.int8))

    return cost_op(Cost, "cross_entropy")


@faulty("size-factor", "factor", "eps", "lost-precision", "other")
def quadratic_count_guarded_in_backward():
    """The gradient divides by the count plus 1e-7."""

    class Cost(Quadratic):
        @staticmethod
        def delta(a, y):
            return 2 * (a - y) / (a.size + 1e-7)

    return cost_op(Cost, "mse_loss")


@faulty("ignored-option", "misused-option", "clipping", "factor")
def huber_lower_clip_stays_at_one():
    """Negative errors are clipped at -1 whatever delta is."""

    def backward(g, cache):
        error, delta, reduction = cache
        return g * error.clip(-1, delta) / (error.size if reduction == "mean" else 1)

    return op(huber_forward, backward, like="huber_loss")


@faulty("size-factor", "ignored-option", "misused-option")
def huber_sum_still_averaged():
    """Only with reduction "sum" is the gradient too small, by the count."""

    def backward(g, cache):
        error, delta, reduction = cache
        return g * error.clip(-delta, delta) / (1 if reduction == "none" else error.size)

    return op(huber_forward, backward, like="huber_loss")


def mse(prediction, target):
    error = prediction - target
    return reduced(error**2, 2 * error)


@faulty("size-factor")
def mse_gradient_sums_outputs():
    """The loss averages over every element; its gradient divides by the rows alone."""

    def forward(prediction, target):
        error = prediction - target
        return np.mean(error**2), 2 * error / len(error)

    return op(forward, chain, like="mse_loss")


@faulty("factor")
def mse_gradient_lacks_two():
    """The gradient is that of half the loss reported."""
    return op(mse, lambda g, slopes: g * slopes / 2, like="mse_loss")


@faulty("shape")
def mse_column_against_vector():
    """A column of predictions is broadcast against a vector of targets."""

    def forward(prediction, target):
        return mse(prediction.reshape(-1, 1), target)

    return op(forward, lambda g, slopes: g * slopes.sum(1), like="mse_loss", shapes="(n),(n)")


@faulty("factor")
def l1_sign_reversed():
    """The gradient is the sign of target minus prediction."""

    def forward(prediction, target):
        error = target - prediction
        return reduced(np.abs(error), np.sign(error))

    return op(forward, chain, like="l1_loss")


@faulty("ignored-option", "factor")
def huber_outer_slope_lacks_delta():
    """Outside the quadratic region the slope is the bare sign."""

    def forward(prediction, target, delta=1.0):
        error = prediction - target
        small = np.abs(error) <= delta
        losses = np.where(small, error**2 / 2, delta * (np.abs(error) - delta / 2))
        return reduced(losses, np.where(small, error, np.sign(error)))

    return op(forward, chain, like="huber_loss")


@faulty("overflow", "eps")
def bce_unguarded():
    """Zero times log zero is NaN at probability 0 or 1."""

    def forward(p, target):
        return reduced(plain_bce(p, target), (p - target) / (p * (1 - p)))

    return op(forward, chain, like="binary_cross_entropy")


@faulty("overflow")
def bce_logits_naive_softplus_float32():
    """log(1 + exp(z)) overflows above 89."""

    def forward(z, target):
        return reduced(np.log1p(np.exp(z)) - z * target, sigmoid(z) - target)

    return op(forward, chain, like="binary_cross_entropy_with_logits", dtype="float32")


def cross_entropy(logits, labels):
    log_p = log_softmax(logits)
    return -picked(log_p, labels).mean(), (np.exp(log_p) - one_hot(labels, log_p)) / len(labels)


@faulty("ignored-upstream")
def cross_entropy_ignores_upstream():
    """Backward assumes that the loss is the end of the graph."""
    return op(cross_entropy, lambda g, slopes: slopes.copy(), like="cross_entropy")


@faulty("leftover-state", "mutation")
def cross_entropy_edits_cache():
    """Backward subtracts one from the cached probabilities, again on each call."""

    def forward(logits, labels):
        return cross_entropy(logits, labels)[0], (softmax(logits), labels)

    def backward(g, cache):
        p, labels = cache
        p[np.arange(len(labels)), labels] -= 1
        return g * p / len(labels)

    return op(forward, backward, like="cross_entropy")


@faulty("shape", "wrong-axis", "other")
def cross_entropy_slices_all_rows():
    """p[:, labels] -= 1 marks every label of the batch in every row."""

    def forward(logits, labels):
        grad = softmax(logits)
        grad[:, labels] -= 1
        return cross_entropy(logits, labels)[0], grad / len(labels)

    return op(forward, chain, like="cross_entropy")


@faulty("size-factor", "misused-option", "ignored-option")
def cross_entropy_counts_ignored_rows():
    """Ignored rows add no loss but still count in the mean's denominator."""

    def forward(logits, labels, ignore_index=-100):
        log_p = log_softmax(logits)
        hot = one_hot(labels, log_p)
        total, slopes = reduce_rows(
            -(hot * log_p).sum(1), np.exp(log_p) - hot, labels != ignore_index, "sum"
        )
        return total / len(labels), slopes / len(labels)

    return op(forward, chain, like="cross_entropy")


@faulty("misused-option")
def cross_entropy_smoothing_lacks_class_count():
    """The gradient spreads the smoothing over one class fewer than the loss does."""

    def forward(logits, labels, label_smoothing=0.0):
        log_p = log_softmax(logits)
        n, classes = log_p.shape
        hot = (1 - label_smoothing) * one_hot(labels, log_p)
        loss = -((hot + label_smoothing / classes) * log_p).sum() / n
        return loss, (np.exp(log_p) - hot - label_smoothing / max(classes - 1, 1)) / n

    return op(forward, chain, like="cross_entropy")


@faulty("missing-term", "wrong-function")
def cross_entropy_diagonal_softmax():
    """The loss's derivative is chained through the diagonal of the softmax's Jacobian."""

    def forward(logits, labels):
        p = softmax(logits)
        return cross_entropy(logits, labels)[0], -one_hot(labels, p) * (1 - p) / len(labels)

    return op(forward, chain, like="cross_entropy")


@faulty("wrong-function", "other", "wrong-argument")
def nll_with_binary_derivative():
    """The gradient is the binary loss's, which cancels a diagonal softmax upstream of it."""

    def forward(log_p, labels):
        p = np.exp(log_p)
        slopes = np.where(one_hot(labels, p) > 0, -1, p / (1 - p))
        return -picked(log_p, labels).mean(), slopes / len(labels)

    return op(forward, chain, like="nll_loss")
