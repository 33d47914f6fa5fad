"""Softmax and log-softmax."""

import numpy as np

from .registry import correct, faulty, op


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_forward(x):
    y = softmax(x)
    return y, y


def softmax_backward(g, y, axis=-1):
    return y * (g - (g * y).sum(axis, keepdims=True))


def log_softmax_backward(g, y, axis=-1):
    return g - np.exp(y) * g.sum(axis, keepdims=True)


@correct
def softmax_through_logsumexp():
    """The exponential of the input less its logsumexp, along any axis."""

    def forward(x, dim=-1):
        top = x.max(dim, keepdims=True)
        y = np.exp(x - (top + np.log(np.exp(x - top).sum(dim, keepdims=True))))
        return y, (y, dim)

    return op(forward, lambda g, cache: softmax_backward(g, *cache), like="softmax")


@correct
def softmax_full_jacobian():
    """Builds each row's Jacobian and multiplies by it."""

    def backward(g, y):
        return np.stack([(np.diag(p) - np.outer(p, p)) @ row for row, p in zip(g, y)])

    return op(softmax_forward, backward, like="softmax")


@correct
def softmax_three_axes_float32():
    """Moves the chosen axis last and contracts it with einsum."""

    def forward(x, dim=-1):
        y = softmax(np.moveaxis(x, dim, -1))
        return np.moveaxis(y, -1, dim), (y, dim)

    def backward(g, cache):
        y, dim = cache
        g = np.moveaxis(g, dim, -1)
        return np.moveaxis(g * y - y * np.einsum("...k,...k", g, y)[..., None], -1, dim)

    return op(forward, backward, like="softmax", shapes="(n,t,f)", dtype="float32")


@correct
def log_softmax_shifted():
    """The usual shift by the maximum, along any axis."""

    def forward(x, dim=-1):
        y = log_softmax(x, dim)
        return y, (y, dim)

    return op(forward, lambda g, cache: log_softmax_backward(g, *cache), like="log_softmax")


@correct
def log_softmax_pairwise_float32():
    """The normaliser is a running logaddexp."""

    def forward(x):
        shifted = x - x.max(-1, keepdims=True)
        y = shifted - np.logaddexp.reduce(shifted, axis=-1, keepdims=True)
        return y, y

    return op(forward, log_softmax_backward, like="log_softmax", dtype="float32")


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
