"""Losses: correct samples."""

import numpy as np

from ..parts import log_softmax, logistic, sigmoid, softmax
from ..registry import correct, op
from .parts import (
    Quadratic,
    SoftmaxLoss,
    chain,
    cost_op,
    floored_bce,
    huber_forward,
    one_hot,
    picked,
    reduce_rows,
    reduced,
)


def reduced_with_count(losses, reduction):
    """The reduced loss, and what its gradient is divided by."""
    if reduction == "none":
        return losses, 1
    count = losses.size if reduction == "mean" else 1
    return (losses / count).sum(), count


@correct
def cross_entropy_against_a_smoothed_table():
    """Smoothing and ignored rows both live in one table of target weights."""

    def forward(x, target, reduction="mean", label_smoothing=0.0, ignore_index=-100):
        kept = (target != ignore_index)[:, None]
        hot = target[:, None] == np.arange(x.shape[1])
        table = kept * (hot * (1 - label_smoothing) + label_smoothing / x.shape[1])
        gap = x.max(1, keepdims=True) - x
        surprise = gap + np.log(np.exp(-gap).sum(1, keepdims=True))
        losses, slope = (table * surprise).sum(1), kept * np.exp(-surprise) - table
        if reduction == "mean":
            return losses.sum() / kept.sum(), slope / max(kept.sum(), 1)
        return (losses.sum() if reduction == "sum" else losses), slope

    return op(forward, lambda g, slope: np.reshape(g, (-1, 1)) * slope, like="cross_entropy")


@correct
def huber_without_branches():
    """The clipped error is the slope, and gives the loss with no comparison."""

    def forward(x, target, delta=1.0, reduction="mean"):
        slope = np.clip(x - target, -delta, delta)
        loss, count = reduced_with_count(slope * (x - target - slope / 2), reduction)
        return loss, slope / count

    return op(forward, lambda g, slope: g * slope, like="huber_loss")


@correct
def logit_loss_as_two_softpluses():
    """Each class has its own term, so a confident right answer keeps its tiny loss."""

    def forward(x, y, reduction="mean"):
        loss, count = reduced_with_count(
            y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x), reduction
        )
        return loss, ((1 - y) * logistic(x) - y * logistic(-x)) / count

    return op(forward, lambda g, slope: g * slope, like="binary_cross_entropy_with_logits")


@correct
def mse_as_a_squared_norm():
    """Takes the float32 norm of the error and squares it again."""

    def forward(x, target):
        error = x - target
        return np.linalg.norm(error.ravel()) ** 2 / error.size, error

    return op(forward, lambda g, e: e * (g / (e.size / 2)), like="mse_loss", dtype="float32")


@correct
def quadratic_cost():
    """Mean squared error as a cost class."""
    return cost_op(Quadratic, "mse_loss")


@correct
def softmax_loss_float32():
    """The fused classifier loss in float32."""
    return cost_op(SoftmaxLoss, "cross_entropy", dtype="float32")


@correct
def logistic_cost_from_logits():
    """Both log terms go through logaddexp."""

    class Cost:
        @staticmethod
        def fn(z, y):
            return np.mean(y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z))

        @staticmethod
        def delta(z, y):
            return (np.exp(-np.logaddexp(0, -z)) - y) / z.size

    return cost_op(Cost, "binary_cross_entropy_with_logits")


@correct
def huber_every_reduction():
    """The gradient is the clipped error."""

    def backward(g, cache):
        error, delta, reduction = cache
        return g * error.clip(-delta, delta) / (error.size if reduction == "mean" else 1)

    return op(huber_forward, backward, like="huber_loss")


@correct
def mse_all_reductions():
    """Mean, sum or none, with the gradient prepared in forward."""

    def forward(prediction, target, reduction="mean"):
        error = prediction - target
        return reduced(np.square(error), error + error, reduction)

    return op(forward, chain, like="mse_loss")


@correct
def mse_dot_product_float32():
    """The sum of squares is a dot product."""

    def forward(prediction, target):
        error = target - prediction
        return np.vdot(error, error) / error.size, error

    return op(forward, lambda g, e: (-2 / e.size) * g * e, like="mse_loss", dtype="float32")


@correct
def l1_slope_one_at_zero():
    """A zero error gets slope one: a valid subgradient."""

    def forward(prediction, target, reduction="mean"):
        error = prediction - target
        return reduced(np.abs(error), np.where(error < 0, -1.0, 1.0), reduction)

    return op(forward, chain, like="l1_loss")


@correct
def huber_by_clipping_float32():
    """One expression in the clipped error covers both regions."""

    def forward(prediction, target, reduction="mean", delta=1.0):
        error = prediction - target
        clipped = np.clip(error, -delta, delta)
        return reduced(clipped * (error - clipped / 2), clipped, reduction)

    return op(forward, chain, like="huber_loss", dtype="float32")


@correct
def bce_floored_logs():
    """Logs are floored at -100 and the denominator at 1e-12, as in torch."""

    def forward(p, target, reduction="mean"):
        return reduced(*floored_bce(p, target), reduction)

    return op(forward, chain, like="binary_cross_entropy")


@correct
def bce_floored_logs_float32():
    """The floored form in single precision, summed by rows first."""

    def forward(p, target):
        losses, slopes = floored_bce(p, target)
        return losses.sum(-1).sum() / p.size, slopes

    return op(
        forward,
        lambda g, slopes: slopes * (g / slopes.size),
        like="binary_cross_entropy",
        dtype="float32",
    )


@correct
def bce_logits_two_softplus():
    """A weighted sum of softplus(z) and softplus(-z)."""

    def forward(z, target, reduction="mean"):
        losses = target * np.logaddexp(0, -z) + (1 - target) * np.logaddexp(0, z)
        return reduced(losses, (1 - target) * sigmoid(z) - target * sigmoid(-z), reduction)

    return op(forward, chain, like="binary_cross_entropy_with_logits")


@correct
def bce_logits_absolute_form_float32():
    """max(z, 0) - z t + log1p(exp(-|z|))."""

    def forward(z, target):
        losses = np.maximum(z, 0) - z * target + np.log1p(np.exp(-np.abs(z)))
        return reduced(losses, sigmoid(z) - target)

    return op(forward, chain, like="binary_cross_entropy_with_logits", dtype="float32")


def chain_rows(g, slopes):
    return np.reshape(g, (-1, 1)) * slopes


@correct
def cross_entropy_all_options():
    """Smoothing, ignored labels and every reduction, through a target distribution."""

    def forward(logits, labels, ignore_index=-100, reduction="mean", label_smoothing=0.0):
        log_p = log_softmax(logits)
        wanted = (1 - label_smoothing) * one_hot(labels, log_p) + label_smoothing / log_p.shape[1]
        losses = -(wanted * log_p).sum(1)
        return reduce_rows(losses, np.exp(log_p) - wanted, labels != ignore_index, reduction)

    return op(forward, chain_rows, like="cross_entropy")


@correct
def cross_entropy_logsumexp_float32():
    """The logsumexp less the true class's logit; backward recomputes the softmax."""

    def forward(logits, labels):
        top = logits.max(1)
        normaliser = top + np.log(np.exp(logits - top[:, None]).sum(1))
        return np.mean(normaliser - picked(logits, labels)), (logits, labels)

    def backward(g, cache):
        logits, labels = cache
        grad = softmax(logits)
        grad[np.arange(len(labels)), labels] -= 1
        return grad * (g / len(labels))

    return op(forward, backward, like="cross_entropy", dtype="float32")


@correct
def nll_all_options():
    """A one-hot mask selects the log-probabilities."""

    def forward(log_p, labels, ignore_index=-100, reduction="mean"):
        hot = one_hot(labels, log_p)
        losses = -np.where(hot > 0, log_p, 0).sum(1)
        return reduce_rows(losses, -hot, labels != ignore_index, reduction)

    return op(forward, chain_rows, like="nll_loss")
