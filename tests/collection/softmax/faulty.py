"""Softmax and its kin: faulty samples."""

import numpy as np

from ..parts import log_softmax, softmax, softmax_along_dim, softmax_backward
from ..registry import faulty, op
from .parts import log_softmax_backward, logsumexp_op, softmax_forward


@faulty("missing-term", "wrong-function")
def softmax_diagonal_only():
    """Backward keeps the Jacobian's diagonal, as if this were a sigmoid."""
    return op(softmax_forward, lambda g, y: g * y * (1 - y), like="softmax")


@faulty("missing-term", "wrong-function")
def softmax_passes_upstream():
    """Backward returns g, counting on a fused loss."""
    return op(softmax_forward, lambda g, y: g.copy(), like="softmax")


@faulty("ignored-upstream", "missing-term")
def softmax_jacobian_summed():
    """The Jacobian's rows are summed before meeting g, which gives zeros."""
    return op(softmax_forward, lambda g, y: g * (y - y * y.sum(-1, keepdims=True)), like="softmax")


@faulty("wrong-axis")
def softmax_over_all_axes():
    """The whole batch is normalised as one distribution."""
    return op(
        lambda x: (softmax(x, None),) * 2, lambda g, y: softmax_backward(g, y, None), like="softmax"
    )


@faulty("ignored-option", "wrong-axis")
def softmax_backward_ignores_dim():
    """Forward follows dim; backward always sums over the last axis."""

    def forward(x, dim=-1):
        y = softmax(x, dim)
        return y, y

    return op(forward, softmax_backward, like="softmax")


@faulty("overflow")
def softmax_unshifted():
    """Large logits overflow the exponential."""

    def forward(x):
        y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        return y, y

    return op(forward, softmax_backward, like="softmax")


@faulty("overflow", "wrong-axis")
def softmax_shifted_by_batch_maximum():
    """One shift serves the whole batch, so a row far below it is zero over zero."""

    def forward(x):
        e = np.exp(x - x.max())
        y = e / e.sum(-1, keepdims=True)
        return y, y

    return op(forward, softmax_backward, like="softmax")


@faulty("overflow")
def log_of_softmax():
    """The log of a probability that has underflowed is minus infinity."""
    return op(lambda x: (np.log(softmax(x)),) * 2, log_softmax_backward, like="log_softmax")


@faulty("wrong-argument")
def log_softmax_backward_lacks_exp():
    """Backward uses the log-probabilities where it needs the probabilities."""
    return op(
        lambda x: (log_softmax(x),) * 2,
        lambda g, y: g - y * g.sum(-1, keepdims=True),
        like="log_softmax",
    )


@faulty("overflow", "wrong-axis", "lost-precision")
def logsumexp_shifted_by_the_batch_maximum():
    """One shift serves all rows, so a row far below the others underflows."""

    def forward(x):
        e = np.exp(x - x.max())
        return x.max() + np.log(e.sum(1)), e / e.sum(1, keepdims=True)

    return logsumexp_op(forward, lambda g, p: g[:, None] * p)


@faulty("wrong-axis")
def log_softmax_backward_sums_the_batch():
    """The upstream gradient is summed down the columns."""

    def backward(g, y):
        return g - np.exp(y) * g.sum(0, keepdims=True)

    return op(lambda x: (log_softmax(x),) * 2, backward, like="log_softmax")


@faulty("missing-term", "wrong-function")
def softmax_as_elementwise_activation():
    """The derivative is p (1 - p), the Jacobian's diagonal."""
    return op(softmax_along_dim, lambda g, c: g * c[0] * (1 - c[0]), like="softmax")


@faulty("missing-term", "wrong-function")
def softmax_left_to_the_loss():
    """Backward passes the gradient on as it came."""
    return op(softmax_along_dim, lambda g, cache: g.copy(), like="softmax")


@faulty("ignored-option", "wrong-axis")
def softmax_backward_always_last_axis():
    """Forward follows `dim` and backward does not."""

    def backward(g, cache):
        weighted = g * cache[0]
        return weighted - cache[0] * weighted.sum(axis=-1, keepdims=True)

    return op(softmax_along_dim, backward, like="softmax")
