"""Standard ops in uncommon but sound algebraic forms."""

import math

import numpy as np

from .registry import correct, op


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def reduced(losses, reduction):
    """The reduced loss, and what its gradient is divided by."""
    if reduction == "none":
        return losses, 1
    count = losses.size if reduction == "mean" else 1
    return (losses / count).sum(), count


@correct
def sigmoid_in_log_space():
    """The value and the slope are both exponentials of log-sigmoids."""

    def backward(g, x):
        return g * np.exp(-np.logaddexp(0, x) - np.logaddexp(0, -x))

    return op(lambda x: (logistic(x), x), backward, like="sigmoid")


@correct
def tanh_from_expm1():
    """A ratio of expm1 terms in float32, with a slope that keeps its tails."""

    def forward(x):
        e = np.expm1(-2 * np.abs(x))
        return np.copysign(e / (2 + e), x), x

    def backward(g, x):
        e = np.exp(-2 * np.abs(x))
        return g * (4 * e / (1 + e) ** 2)

    return op(forward, backward, like="tanh", dtype="float32")


@correct
def softplus_with_no_threshold():
    """Exact everywhere, where torch switches to the identity above 20."""

    def forward(x, beta=1.0):
        return np.maximum(x, 0) + np.log1p(np.exp(-beta * np.abs(x))) / beta, beta * x

    return op(forward, lambda g, z: g * logistic(z), like="softplus")


@correct
def gelu_from_erfc():
    """math.erfc, one number at a time, so the left tail does not cancel."""

    def forward(x):
        cdf = np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.flat]).reshape(x.shape)
        return x * cdf, (x, cdf)

    def backward(g, cache):
        x, cdf = cache
        return g * cdf + g * x * np.exp(-x * x / 2) / math.sqrt(math.tau)

    return op(forward, backward, like="gelu")


@correct
def leaky_relu_from_heaviside():
    """One slope array serves both passes; at zero it is halfway between the two sides."""

    def forward(x, negative_slope=0.01):
        slope = np.heaviside(x, 0.5) + negative_slope * np.heaviside(-x, 0.5)
        return slope * x, slope

    return op(forward, lambda g, slope: slope * g, like="leaky_relu")


@correct
def softmax_online():
    """A running maximum rescales a running sum; backward builds each row's Jacobian."""

    def forward(x, dim=-1):
        x = np.moveaxis(x, dim, 0)
        top, total = x[0], np.ones_like(x[0])
        for value in x[1:]:
            new = np.maximum(top, value)
            top, total = new, total * np.exp(top - new) + np.exp(value - new)
        y = np.moveaxis(np.exp(x - top) / total, 0, dim)
        return y, (y, dim)

    def backward(g, cache):
        y, dim = cache
        y, g = np.moveaxis(y, dim, -1), np.moveaxis(g, dim, -1)
        dx = np.empty(y.shape, y.dtype)
        for row in np.ndindex(y.shape[:-1]):
            dx[row] = (np.diag(y[row]) - np.outer(y[row], y[row])) @ g[row]
        return np.moveaxis(dx, -1, dim)

    return op(forward, backward, like="softmax")


@correct
def log_softmax_in_extended_precision():
    """Folds logaddexp along the axis in long double, then casts back."""

    def forward(x, dim=-1):
        z = x.astype(np.longdouble)
        z -= z.max(dim, keepdims=True)
        z -= np.logaddexp.reduce(z, axis=dim, keepdims=True)
        return z.astype(x.dtype), (z, dim)

    def backward(g, cache):
        z, dim = cache
        return (g - np.exp(z) * g.sum(dim, keepdims=True, dtype=z.dtype)).astype(g.dtype)

    return op(forward, backward, like="log_softmax")


@correct
def linear_on_lists():
    """Python lists and exactly rounded sums."""

    def product(a, b):
        a, b = a.tolist(), b.tolist()
        return np.array([[math.fsum(p * q for p, q in zip(r, s)) for s in b] for r in a])

    def backward(g, cache):
        x, weight = cache
        return product(g, weight.T), product(g.T, x.T), np.array([math.fsum(c) for c in g.T])

    return op(lambda x, w, b: (product(x, w) + b, (x, w)), backward, like="linear")


@correct
def linear_from_outer_products():
    """Starts at the bias and adds rank-one terms in float32, last feature first."""

    def accumulate(start, left, right):
        for a, b in zip(left[::-1], right[::-1]):
            start = start + np.outer(a, b)
        return start

    def backward(g, cache):
        x, weight = cache
        return accumulate(0, g.T, weight), accumulate(0, g, x), np.cumsum(g, axis=0)[-1]

    def forward(x, weight, bias):
        return accumulate(bias, x.T, weight.T), (x, weight)

    return op(forward, backward, like="linear", dtype="float32")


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
        loss, count = reduced(slope * (x - target - slope / 2), reduction)
        return loss, slope / count

    return op(forward, lambda g, slope: g * slope, like="huber_loss")


@correct
def logit_loss_as_two_softpluses():
    """Each class has its own term, so a confident right answer keeps its tiny loss."""

    def forward(x, y, reduction="mean"):
        loss, count = reduced(y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x), reduction)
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
def layer_norm_about_a_pivot():
    """Subtracts each row's first value before the mean; backward applies a projection."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x[..., :1]
        centred = centred - centred.mean(-1, keepdims=True)
        spread = np.hypot(np.sqrt((centred**2).mean(-1, keepdims=True)), math.sqrt(eps))
        return centred * (weight / spread) + bias, (centred / spread, spread, weight)

    def backward(g, cache):
        unit, spread, weight = cache
        n = weight.size
        h = g * weight
        dx = (n * h - h.sum(-1)[..., None] - unit * np.vecdot(h, unit)[..., None]) / (n * spread)
        return dx, (g * unit).reshape(-1, n).sum(0), g.reshape(-1, n).sum(0)

    return op(forward, backward, like="layer_norm")


@correct
def batch_norm_gate_by_gate():
    """Backward walks the graph one gate at a time, in float64 behind a float32 interface."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x.mean(0, dtype=np.float64)
        root = np.sqrt((centred**2).mean(0) + eps)
        return (weight * centred / root + bias).astype(x.dtype), (centred, root, weight)

    def backward(g, cache):
        centred, root, weight = cache
        wide = g.astype(np.float64)
        d_unit = wide * weight
        d_inverse = (d_unit * centred).sum(0)
        d_variance = -d_inverse / root**2 * 0.5 / root
        d_centred = d_unit / root + 2 * centred * d_variance / len(g)
        grads = d_centred - d_centred.mean(0), (wide * centred / root).sum(0), wide.sum(0)
        return tuple(d.astype(g.dtype) for d in grads)

    return op(forward, backward, like="batch_norm", dtype="float32")


@correct
def embedding_by_bincount():
    """Repeated rows are added by a weighted count over flat positions."""

    def backward(g, cache):
        indices, (rows, width) = cache
        flat = (indices[..., None] * width + np.arange(width)).ravel()
        return np.bincount(flat, g.ravel(), rows * width).reshape(rows, width)

    return op(lambda i, w: (w.take(i, axis=0), (i, w.shape)), backward, like="embedding")


@correct
def attention_recomputed_in_backward():
    """Scales the queries first, normalises last, and rebuilds the weights in backward."""

    def unnormalised(q, k, is_causal):
        scores = q @ k.mT
        if is_causal:
            scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return e, e.sum(-1, keepdims=True)

    def forward(q, k, v, is_causal=False, scale=None):
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        e, total = unnormalised(q * scale, k, is_causal)
        out = e @ v / total
        return out, (q * scale, k, v, out, is_causal, scale)

    def backward(g, cache):
        q, k, v, out, is_causal, scale = cache
        p = np.divide(*unnormalised(q, k, is_causal))
        ds = p * (g @ v.mT - (g * out).sum(-1, keepdims=True))
        return ds @ k * scale, ds.mT @ q, p.mT @ g

    return op(forward, backward, like="scaled_dot_product_attention")


@correct
def dropout_by_survivor_list():
    """Draws how many units survive and then which, and divides by the keep rate."""
    rng = np.random.default_rng(5)

    def spread(values, cache):
        kept, rate = cache
        out = np.zeros(values.shape, values.dtype)
        out.flat[kept] = values.flat[kept] / rate
        return out

    def forward(x, p=0.5, training=True):
        rate = 1 - p if training else 1.0
        cache = rng.permutation(x.size)[: rng.binomial(x.size, rate)], rate
        return spread(x, cache), cache

    return op(forward, spread, like="dropout")
