"""Cross-entropy and negative log-likelihood over classes."""

import numpy as np

from .activations_softmax import log_softmax, softmax
from .losses import chain
from .registry import convention, correct, faulty, op


def one_hot(labels, scores):
    return (labels[:, None] == np.arange(scores.shape[1])).astype(scores.dtype)


def picked(scores, labels):
    return scores[np.arange(len(labels)), labels]


def cross_entropy(logits, labels):
    log_p = log_softmax(logits)
    return -picked(log_p, labels).mean(), (np.exp(log_p) - one_hot(labels, log_p)) / len(labels)


def reduce_rows(losses, slopes, kept, reduction):
    losses, slopes = np.where(kept, losses, 0), slopes * kept[:, None]
    if reduction == "none":
        return losses, slopes
    count = int(kept.sum()) if reduction == "mean" else 1
    # With every row ignored the mean is NaN and the gradient zero, as in torch.
    with np.errstate(invalid="ignore"):
        return losses.sum() / count, slopes / max(count, 1)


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


@faulty("wrong-function", "other")
def nll_with_binary_derivative():
    """The gradient is the binary loss's, which cancels a diagonal softmax upstream of it."""

    def forward(log_p, labels):
        p = np.exp(log_p)
        slopes = np.where(one_hot(labels, p) > 0, -1, p / (1 - p))
        return -picked(log_p, labels).mean(), slopes / len(labels)

    return op(forward, chain, like="nll_loss")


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
