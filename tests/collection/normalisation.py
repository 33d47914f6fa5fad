"""Layer norm and batch norm."""

import numpy as np

from .registry import convention, correct, faulty, op


def moments(x, axis):
    return x.mean(axis, keepdims=True), x.var(axis, keepdims=True)


def affine(centred, std, weight, bias, axis):
    """Finish a forward; `axis` is that of the statistics, or None if they are frozen."""
    x_hat = centred / std
    return x_hat * weight + bias, (x_hat, std, weight, axis)


def normalise(x, weight, bias, axis, eps=1e-5):
    mean, var = moments(x, axis)
    return affine(x - mean, np.sqrt(var + eps), weight, bias, axis)


def layer_norm(x, weight, bias, eps=1e-5):
    return normalise(x, weight, bias, -1, eps)


def norm_backward(g, cache):
    x_hat, std, weight, axis = cache
    d = g * weight
    if axis is not None:
        d = d - d.mean(axis, keepdims=True) - x_hat * (d * x_hat).mean(axis, keepdims=True)
    rows = tuple(range(g.ndim - 1))
    return d / std, (g * x_hat).sum(rows), g.sum(rows)


def blend(running, value, momentum):
    running *= 1 - momentum
    running += momentum * value


def track(x, running_mean, running_var, momentum):
    blend(running_mean, x.mean(0), momentum)
    blend(running_var, x.var(0, ddof=1), momentum)


def batch_norm(update):
    """Return a forward that leaves the running statistics to `update`."""

    def forward(
        x, weight, bias, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
    ):
        if not training:
            return affine(x - running_mean, np.sqrt(running_var + eps), weight, bias, None)
        if running_mean is not None:
            update(x, running_mean, running_var, momentum)
        return normalise(x, weight, bias, 0, eps)

    return forward


@correct
def layer_norm_sequences_float32():
    """The compact backward, on three axes."""
    return op(
        layer_norm, norm_backward, like="layer_norm", shapes="(n,t,f),(f),(f)", dtype="float32"
    )


@correct
def layer_norm_welford():
    """Mean and variance come from Welford's recurrence."""

    def forward(x, weight, bias, eps=1e-5):
        mean = squares = 0.0
        for count, column in enumerate(x.T, start=1):
            step = column - mean
            mean = mean + step / count
            squares = squares + step * (column - mean)
        std = np.sqrt(squares / x.shape[1] + eps)
        return affine(x - mean[:, None], std[:, None], weight, bias, -1)

    return op(forward, norm_backward, like="layer_norm")


@correct
def batch_norm_node_by_node():
    """Backward goes through the variance and the mean as separate nodes."""

    def forward(x, weight, bias, eps=1e-5):
        centred = x - x.mean(0)
        var = np.mean(centred**2, axis=0) + eps
        return weight * centred * var**-0.5 + bias, (centred, var, weight)

    def backward(g, cache):
        centred, var, weight = cache
        n = len(g)
        d_hat = g * weight
        d_var = -0.5 * np.sum(d_hat * centred, axis=0) * var**-1.5
        d_mean = -d_hat.sum(0) * var**-0.5 - 2 * d_var * centred.mean(0)
        dx = d_hat * var**-0.5 + 2 * d_var * centred / n + d_mean / n
        return dx, np.sum(g * centred, axis=0) * var**-0.5, g.sum(0)

    return op(forward, backward, like="batch_norm")


@correct
def batch_norm_with_running_statistics():
    """Training and evaluation, with the unbiased running variance."""
    return op(batch_norm(track), norm_backward, like="batch_norm")


@correct
def batch_norm_wide_accumulators_float32():
    """Computed in float64 and rounded once, so more accurate than torch."""

    def forward(x, weight, bias, eps=1e-5):
        y, cache = normalise(x.astype(np.float64), weight, bias, 0, eps)
        return y.astype(np.float32), cache

    def backward(g, cache):
        return tuple(d.astype(np.float32) for d in norm_backward(g.astype(np.float64), cache))

    return op(forward, backward, like="batch_norm", dtype="float32")


@correct
def batch_norm_images():
    """Channels are moved last and the other axes flattened into rows."""

    def rows(images):
        return images.transpose(0, 2, 3, 1).reshape(-1, images.shape[1])

    def images(flat, shape):
        n, c, h, w = shape
        return flat.reshape(n, h, w, c).transpose(0, 3, 1, 2)

    def forward(x, weight, bias, eps=1e-5):
        y, cache = normalise(rows(x), weight, bias, 0, eps)
        return images(y, x.shape), cache

    def backward(g, cache):
        dx, dw, db = norm_backward(rows(g), cache)
        return images(dx, g.shape), dw, db

    return op(forward, backward, like="batch_norm", shapes="(n,c,h,w),(c),(c)")


@faulty("lost-precision", "overflow")
def layer_norm_one_pass_variance_float32():
    """The variance is the mean square less the squared mean."""

    def forward(x, weight, bias, eps=1e-5):
        mean = x.mean(-1, keepdims=True)
        var = (x * x).mean(-1, keepdims=True) - mean * mean
        return affine(x - mean, np.sqrt(var + eps), weight, bias, -1)

    return op(forward, norm_backward, like="layer_norm", dtype="float32")


@faulty("eps", "overflow")
def layer_norm_without_eps():
    """Nothing is added to the variance."""
    return op(lambda x, w, b: normalise(x, w, b, -1, 0.0), norm_backward, like="layer_norm")


@faulty("eps", "misused-option")
def batch_norm_eps_outside_root():
    """eps is added to the standard deviation."""

    def forward(x, weight, bias, eps=1e-5):
        return affine(x - x.mean(0), x.std(0) + eps, weight, bias, 0)

    return op(forward, norm_backward, like="batch_norm")


@faulty("missing-term")
def layer_norm_variance_held_constant():
    """Backward leaves out the path through the variance."""

    def backward(g, cache):
        _, std, weight, _ = cache
        d = g * weight
        return (d - d.mean(-1, keepdims=True)) / std, *norm_backward(g, cache)[1:]

    return op(layer_norm, backward, like="layer_norm")


@faulty("swapped")
def layer_norm_parameter_gradients_swapped():
    """The gradients of the scale and the shift come back in each other's place."""

    def backward(g, cache):
        dx, d_gamma, d_beta = norm_backward(g, cache)
        return dx, d_beta, d_gamma

    return op(layer_norm, backward, like="layer_norm")


@faulty("running-statistics")
def batch_norm_statistics_never_updated():
    """The update rebinds local names and leaves the arrays as they were."""

    def update(x, mean, var, momentum):
        mean = (1 - momentum) * mean + momentum * x.mean(0)
        var = (1 - momentum) * var + momentum * x.var(0, ddof=1)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@faulty("running-statistics")
def batch_norm_tracks_standard_deviation():
    """The running variance is fed the standard deviation."""

    def update(x, mean, var, momentum):
        blend(mean, x.mean(0), momentum)
        blend(var, x.std(0, ddof=1), momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@faulty("running-statistics", "ignored-option")
def batch_norm_training_backward_when_frozen():
    """Backward differentiates through batch statistics in evaluation too."""
    return op(
        batch_norm(track), lambda g, cache: norm_backward(g, (*cache[:3], 0)), like="batch_norm"
    )


@faulty("other", "missing-term")
def layer_norm_weight_outside_means():
    """The weight multiplies after the row means are taken, which is right only for batch norm."""

    def backward(g, cache):
        x_hat, std, weight, axis = cache
        dx, dw, db = norm_backward(g, (x_hat, std, 1, axis))
        return dx * weight, dw, db

    return op(layer_norm, backward, like="layer_norm")


@faulty("eps", "overflow", "ignored-option")
def batch_norm_backward_lacks_eps():
    """Backward recomputes the standard deviation without eps."""

    def forward(x, weight, bias, eps=1e-5):
        y, (x_hat, _, _, axis) = normalise(x, weight, bias, 0, eps)
        return y, (x, x_hat, weight, axis)

    def backward(g, cache):
        x, x_hat, weight, axis = cache
        return norm_backward(g, (x_hat, x.std(axis), weight, axis))

    return op(forward, backward, like="batch_norm")


@convention
def layer_norm_other_eps():
    """eps is 1e-6."""
    return op(lambda x, w, b: layer_norm(x, w, b, 1e-6), norm_backward, like="layer_norm")


@convention
def batch_norm_biased_running_variance():
    """The running variance follows the batch's biased variance."""

    def update(x, mean, var, momentum):
        blend(mean, x.mean(0), momentum)
        blend(var, x.var(0), momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@convention
def batch_norm_momentum_complement():
    """Momentum is the share of the old value that is kept."""

    def update(x, mean, var, momentum):
        track(x, mean, var, 1 - momentum)

    return op(batch_norm(update), norm_backward, like="batch_norm")


@convention
def batch_norm_biased_and_complement():
    """The running variance is biased, and momentum is the share kept."""

    def update(x, mean, var, momentum):
        mean[:] = momentum * mean + (1 - momentum) * x.mean(0)
        var[:] = momentum * var + (1 - momentum) * x.var(0)

    return op(batch_norm(update), norm_backward, like="batch_norm")
