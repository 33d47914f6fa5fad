"""Regression losses and binary cross-entropy."""

import numpy as np

from .activations import sigmoid
from .registry import convention, correct, faulty, op

# torch keeps the floor of its BCE denominator as a float32 constant.
BCE_FLOOR = float(np.float32(1e-12))


def reduced(losses, slopes, reduction="mean"):
    """Return the reduced loss and, as the cache, its gradient for an upstream of one."""
    if reduction == "mean":
        return losses.mean(), slopes / losses.size
    return (losses.sum() if reduction == "sum" else losses), slopes


def chain(g, slopes):
    return g * slopes


def mse(prediction, target):
    error = prediction - target
    return reduced(error**2, 2 * error)


def floored_bce(p, target):
    with np.errstate(divide="ignore"):
        log_p, log_q = np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)
    return -target * log_p - (1 - target) * log_q, (p - target) / np.maximum(p * (1 - p), BCE_FLOOR)


def plain_bce(p, target):
    return -(target * np.log(p) + (1 - target) * np.log(1 - p))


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


@convention
def bce_assumes_hard_targets():
    """Targets are thresholded, which is right only when they are 0 or 1."""
    return op(
        lambda p, target: reduced(*floored_bce(p, np.round(target))),
        chain,
        like="binary_cross_entropy",
    )


@faulty("overflow")
def bce_logits_naive_softplus_float32():
    """log(1 + exp(z)) overflows above 89."""

    def forward(z, target):
        return reduced(np.log1p(np.exp(z)) - z * target, sigmoid(z) - target)

    return op(forward, chain, like="binary_cross_entropy_with_logits", dtype="float32")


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
