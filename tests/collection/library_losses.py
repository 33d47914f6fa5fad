"""Softmax layers, and cost classes with static `fn` and `delta` methods."""

import numpy as np

from .registry import convention, correct, faulty, op


def log_probs(scores, axis=-1):
    shifted = scores - scores.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax_forward(x, dim=-1):
    exps = np.exp(x - x.max(axis=dim, keepdims=True))
    probs = exps / exps.sum(axis=dim, keepdims=True)
    return probs, (probs, dim)


@correct
def softmax_jacobian_per_sample():
    """Backward builds one Jacobian for each row."""

    def backward(g, cache):
        return np.array([(np.diagflat(p) - np.outer(p, p)) @ d for p, d in zip(cache[0], g)])

    return op(lambda x: softmax_forward(x), backward, like="softmax")


@correct
def log_softmax_any_axis_float32():
    """The axis travels in the cache."""

    def forward(x, dim=-1):
        out = log_probs(x, dim)
        return out, (out, dim)

    def backward(g, cache):
        return g - np.exp(cache[0]) * g.sum(axis=cache[1], keepdims=True)

    return op(forward, backward, like="log_softmax", dtype="float32")


@faulty("missing-term", "wrong-function")
def softmax_as_elementwise_activation():
    """The derivative is p (1 - p), the Jacobian's diagonal."""
    return op(softmax_forward, lambda g, c: g * c[0] * (1 - c[0]), like="softmax")


@faulty("missing-term", "wrong-function")
def softmax_left_to_the_loss():
    """Backward passes the gradient on as it came."""
    return op(softmax_forward, lambda g, cache: g.copy(), like="softmax")


@faulty("ignored-option", "wrong-axis")
def softmax_backward_always_last_axis():
    """Forward follows `dim` and backward does not."""

    def backward(g, cache):
        weighted = g * cache[0]
        return weighted - cache[0] * weighted.sum(axis=-1, keepdims=True)

    return op(softmax_forward, backward, like="softmax")


def cost_op(cost, like, **keywords):
    def forward(a, y):
        return cost.fn(a, y), (a, y)

    return op(forward, lambda g, cache: g * cost.delta(*cache), like=like, **keywords)


class Quadratic:
    @staticmethod
    def fn(a, y):
        return np.mean(np.square(a - y))

    @staticmethod
    def delta(a, y):
        return 2 * (a - y) / a.size


class SoftmaxLoss:
    @staticmethod
    def fn(scores, y):
        return -log_probs(scores)[np.arange(len(y)), y].mean()

    @staticmethod
    def delta(scores, y):
        dscores = np.exp(log_probs(scores))
        dscores[np.arange(len(y)), y] -= 1
        return dscores / len(y)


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
            return -np.log(softmax_forward(scores)[0][np.arange(len(y)), y]).mean()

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


@faulty("integer", "labels", "overflow", "other")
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


def huber_forward(a, y, delta=1.0, reduction="mean"):
    error = a - y
    inner = np.minimum(np.abs(error), delta)
    each = inner * (np.abs(error) - inner / 2)
    loss = {"mean": each.mean(), "sum": each.sum(), "none": each}[reduction]
    return loss, (error, delta, reduction)


@correct
def huber_every_reduction():
    """The gradient is the clipped error."""

    def backward(g, cache):
        error, delta, reduction = cache
        return g * error.clip(-delta, delta) / (error.size if reduction == "mean" else 1)

    return op(huber_forward, backward, like="huber_loss")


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
