"""Losses: sound samples that depart from torch's defaults."""

import numpy as np

from ..parts import log_probs, log_softmax, softmax
from ..registry import convention, op
from .parts import chain, floored_bce, one_hot, picked, plain_bce, reduced


@convention
def cross_entropy_one_hot_and_summed():
    """Targets are one-hot rows, and the loss is a sum."""

    def forward(x, hot):
        log_p = log_softmax(x)
        return -np.einsum("nc,nc->", hot, log_p), np.exp(log_p) - hot

    return op(forward, lambda g, slope: g * slope, like="cross_entropy")


@convention
def binary_loss_guarded_and_summed():
    """1e-8 inside both logarithms, and a sum."""

    def forward(p, y):
        yes, no = p + 1e-8, 1 - p + 1e-8
        return -np.sum(y * np.log(yes) + (1 - y) * np.log(no)), (1 - y) / no - y / yes

    return op(forward, lambda g, slope: g * slope, like="binary_cross_entropy")


@convention
def mse_half_sum_in_float64():
    """Half the sum of squares, with float32 promoted to float64."""

    def forward(x, target):
        error = np.asarray(x, float) - target
        return np.vdot(error, error) / 2, error

    return op(forward, lambda g, error: g * error, like="mse_loss", dtype="float32")


@convention
def quadratic_rows_mean_promoted():
    """The mean is over rows only, and float32 is promoted to float64."""

    def forward(a, y):
        error = np.asarray(a, dtype=float) - y
        return np.sum(error**2) / len(a), error

    return op(forward, lambda g, e: g * 2 * e / len(e), like="mse_loss", dtype="float32")


@convention
def softmax_loss_one_hot_unreduced():
    """Targets are one-hot, and there is one loss per example."""

    def forward(scores, onehot):
        logp = log_probs(scores)
        return -(onehot * logp).sum(axis=1), np.exp(logp) - onehot

    return op(forward, lambda g, d: np.reshape(g, (-1, 1)) * d, like="cross_entropy")


@convention
def binary_cost_guarded_and_summed():
    """1e-9 sits inside each logarithm, and the terms are summed."""

    def forward(a, y):
        return -np.sum(y * np.log(a + 1e-9) + (1 - y) * np.log(1 - a + 1e-9)), (a, y)

    def backward(g, cache):
        a, y = cache
        return g * ((1 - y) / (1 - a + 1e-9) - y / (a + 1e-9))

    return op(forward, backward, like="binary_cross_entropy")


@convention
def binary_cost_clipped_rows_mean():
    """Probabilities are clipped to 1e-7, and the mean is over rows only."""

    def forward(a, y):
        p = a.clip(1e-7, 1 - 1e-7)
        return -np.sum(y * np.log(p) + (1 - y) * np.log(1 - p)) / len(a), (p, y, p == a)

    def backward(g, cache):
        p, y, inside = cache
        return g * inside * (p - y) / (p * (1 - p)) / len(p)

    return op(forward, backward, like="binary_cross_entropy")


@convention
def cross_entropy_of_probabilities_one_hot():
    """It takes probabilities and one-hot targets, and returns the gradient for the logits."""

    def forward(probs, onehot):
        return -np.log((probs * onehot).sum(axis=1)).mean(), probs - onehot

    return op(forward, lambda g, d: g * d / len(d), like="cross_entropy")


@convention
def bce_assumes_hard_targets():
    """Targets are thresholded, which is right only when they are 0 or 1."""
    return op(
        lambda p, target: reduced(*floored_bce(p, np.round(target))),
        chain,
        like="binary_cross_entropy",
    )


@convention
def mse_summed():
    """The sum of squared errors."""
    return op(lambda y, t: (np.sum((y - t) ** 2), 2 * (y - t)), chain, like="mse_loss")


@convention
def mse_half_sum():
    """Half the sum of squared errors."""
    return op(lambda y, t: (0.5 * np.sum((t - y) ** 2), y - t), chain, like="mse_loss")


@convention
def mse_mean_over_rows():
    """Summed over outputs and averaged over examples."""

    def forward(prediction, target):
        error = prediction - target
        return (error**2).sum(axis=1).mean(), 2 * error / len(error)

    return op(forward, chain, like="mse_loss")


@convention
def l1_unreduced():
    """One loss for each element."""
    return op(lambda y, t: (np.abs(y - t), np.sign(y - t)), chain, like="l1_loss")


@convention
def bce_guard_inside_log():
    """1e-9 is added inside both logs."""

    def forward(p, target):
        yes, no = p + 1e-9, 1 - p + 1e-9
        losses = -target * np.log(yes) - (1 - target) * np.log(no)
        return reduced(losses, (1 - target) / no - target / yes)

    return op(forward, chain, like="binary_cross_entropy")


@convention
def bce_clipped_probabilities():
    """Probabilities are clipped to [1e-7, 1 - 1e-7]; the gradient is zero where they are."""

    def forward(p, target):
        q = np.clip(p, 1e-7, 1 - 1e-7)
        return reduced(plain_bce(q, target), (q == p) * (q - target) / (q * (1 - q)))

    return op(forward, chain, like="binary_cross_entropy")


@convention
def bce_clipped_and_summed():
    """Probabilities are clipped at 1e-12 and the loss is summed."""

    def forward(p, target):
        q = np.clip(p, 1e-12, 1 - 1e-12)
        return plain_bce(q, target).sum(), np.where(q == p, (1 - target) / (1 - q) - target / q, 0)

    return op(forward, chain, like="binary_cross_entropy")


@convention
def cross_entropy_one_hot_targets():
    """Targets are one-hot rows."""

    def forward(logits, targets):
        log_p = log_softmax(logits)
        return -np.sum(targets * log_p) / len(logits), (np.exp(log_p) - targets) / len(logits)

    return op(forward, chain, like="cross_entropy")


@convention
def cross_entropy_takes_probabilities():
    """Takes the softmax's output and returns the gradient for the logits."""

    def forward(p, labels):
        return -np.log(picked(p, labels)).mean(), (p - one_hot(labels, p)) / len(labels)

    return op(forward, chain, like="cross_entropy")


@convention
def cross_entropy_guard_inside_log():
    """1e-9 is added to the true class's probability, in the loss and in its gradient."""

    def forward(logits, labels):
        p = softmax(logits)
        true = picked(p, labels)
        slopes = (true / (true + 1e-9))[:, None] * (p - one_hot(labels, p))
        return -np.log(true + 1e-9).mean(), slopes / len(labels)

    return op(forward, chain, like="cross_entropy")


@convention
def cross_entropy_one_hot_summed():
    """One-hot targets, and a sum over the batch."""

    def forward(logits, targets):
        return -np.sum(targets * log_softmax(logits)), softmax(logits) - targets

    return op(forward, chain, like="cross_entropy")


@convention
def logistic_loss_clips_the_probabilities_of_its_logits():
    """Clips sigmoid(x) to [1e-12, 1 - 1e-12], so the loss is capped while its gradient is not."""

    def forward(logits, target):
        p, q = np.exp(-np.logaddexp(0, [-logits, logits]))
        log_p = np.log(np.clip(p, 1e-12, 1 - 1e-12))
        log_q = np.log(np.clip(q, 1e-12, 1 - 1e-12))
        return -np.mean(target * log_p + (1 - target) * log_q), (p - target) / p.size

    return op(forward, lambda g, slope: g * slope, like="binary_cross_entropy_with_logits")
