"""Forward and backward function pairs with tuple caches: norms, dropout, words and sequences."""

import numpy as np

from .registry import convention, correct, faulty, op


def centred_variance(x, axis):
    return x.var(axis=axis, keepdims=True)


def standardise_backward(dxhat, xhat, std, axis):
    along = (dxhat * xhat).mean(axis=axis, keepdims=True)
    return (dxhat - dxhat.mean(axis=axis, keepdims=True) - xhat * along) / std


def layernorm_op(variance=centred_variance, **keywords):
    def forward(x, gamma, beta, eps=1e-5):
        std = np.sqrt(variance(x, -1) + eps)
        xhat = (x - x.mean(axis=-1, keepdims=True)) / std
        return gamma * xhat + beta, (xhat, gamma, std)

    def backward(dout, cache):
        xhat, gamma, std = cache
        rows = tuple(range(dout.ndim - 1))
        dx = standardise_backward(dout * gamma, xhat, std, -1)
        return dx, (dout * xhat).sum(axis=rows), dout.sum(axis=rows)

    return op(forward, backward, like="layer_norm", **keywords)


@correct
def layernorm_pair():
    """The simplified backward in one expression."""
    return layernorm_op()


@faulty("lost-precision", "overflow")
def layernorm_moments_float32():
    """The variance is the mean square less the squared mean."""

    def variance(x, axis):
        return (x * x).mean(axis, keepdims=True) - x.mean(axis, keepdims=True) ** 2

    return layernorm_op(variance, dtype="float32")


@faulty("eps", "misused-option")
def layernorm_eps_added_to_std():
    """Eps is added after the square root, in forward and backward alike."""

    def forward(x, gamma, beta, eps=1e-5):
        std = x.std(axis=-1, keepdims=True)
        xhat = (x - x.mean(axis=-1, keepdims=True)) / (std + eps)
        return gamma * xhat + beta, (xhat, gamma, std, eps)

    def backward(dout, cache):
        xhat, gamma, std, eps = cache
        d = dout * gamma
        spread = xhat * (d * xhat).mean(-1, keepdims=True) / np.where(std > 0, std, 1)
        dx = (d - d.mean(-1, keepdims=True)) / (std + eps) - spread
        return dx, (dout * xhat).sum(axis=0), dout.sum(axis=0)

    return op(forward, backward, like="layer_norm")


def batchnorm_forward(
    x, gamma, beta, running_mean=None, running_var=None, training=True, momentum=0.1, eps=1e-5
):
    mean, var = (x.mean(axis=0), x.var(axis=0)) if training else (running_mean, running_var)
    if training and running_mean is not None:
        running_mean += momentum * (mean - running_mean)
        running_var += momentum * (x.var(axis=0, ddof=1) - running_var)
    std = np.sqrt(var + eps)
    xhat = (x - mean) / std
    return gamma * xhat + beta, (xhat, gamma, std, training)


def batchnorm_backward(dout, cache):
    xhat, gamma, std, training = cache
    dx = standardise_backward(dout * gamma, xhat, std, 0) if training else dout * gamma / std
    return dx, (dout * xhat).sum(axis=0), dout.sum(axis=0)


@correct
def batchnorm_both_modes():
    """Running statistics and the frozen backward follow torch."""
    return op(batchnorm_forward, batchnorm_backward, like="batch_norm")


@faulty("running-statistics", "ignored-option", "missing-term")
def batchnorm_backward_has_no_test_mode():
    """Frozen statistics are differentiated as if they came from the batch."""

    def backward(dout, cache):
        return batchnorm_backward(dout, (*cache[:3], True))

    return op(batchnorm_forward, backward, like="batch_norm")


@convention
def batchnorm_course_style():
    """Momentum weighs the old value, and the running variance is biased."""

    def forward(x, gamma, beta, running_mean=None, running_var=None, momentum=0.9):
        if running_mean is not None:
            running_mean[:] = momentum * running_mean + (1 - momentum) * x.mean(axis=0)
            running_var[:] = momentum * running_var + (1 - momentum) * x.var(axis=0)
        return batchnorm_forward(x, gamma, beta)

    return op(forward, batchnorm_backward, like="batch_norm")


def dropout_op(train_scale, test_scale=lambda p: 1):
    rng = np.random.default_rng(231)

    def forward(x, p=0.5, training=True):
        if training:
            mask = (rng.random(x.shape) >= p).astype(x.dtype) * train_scale(p)
        else:
            mask = np.full_like(x, test_scale(p))
        return x * mask, mask

    return op(forward, lambda dout, mask: dout * mask, like="dropout")


@correct
def dropout_inverted():
    """The scale is folded into the mask."""
    return dropout_op(lambda p: 1 / (1 - p) if p < 1 else 0)


@faulty("misused-option", "factor", "mask")
def dropout_scaled_by_drop_rate():
    """Survivors are divided by p, as if it were the probability of keeping."""
    return dropout_op(lambda p: 1 / p if p else 1)


@convention
def dropout_vanilla():
    """Activations are scaled at test time."""
    return dropout_op(lambda p: 1, lambda p: 1 - p)


def word_embedding_forward(words, W):
    return W[words], (words, W)


@correct
def word_embedding_loop():
    """Backward adds one position at a time."""

    def backward(dout, cache):
        words, W = cache
        dW = np.zeros_like(W)
        for position, word in np.ndenumerate(words):
            dW[word] += dout[position]
        return dW

    return op(word_embedding_forward, backward, like="embedding")


@faulty("repeated-indices")
def word_embedding_fancy_add():
    """A word that occurs twice is counted once."""

    def backward(dout, cache):
        dW = np.zeros_like(cache[1])
        dW[cache[0]] += dout
        return dW

    return op(word_embedding_forward, backward, like="embedding")


@faulty("shape", "missing-term")
def multiply_gate_without_unbroadcast():
    """The row of gains gets a gradient of the batch's shape."""
    import torch

    def backward(dz, cache):
        return dz * cache[1], dz * cache[0]

    return op(lambda x, y: (x * y, (x, y)), backward, like=torch.mul, shapes="(n,d),(1,d)->(n,d)")


def rnn_op(carry_into_inputs):
    import torch

    def unrolled(x, Wx, Wh):
        states = [x.new_zeros(len(x), len(Wh))]
        for t in range(x.shape[1]):
            states.append(torch.tanh(x[:, t] @ Wx + states[-1] @ Wh))
        return torch.stack(states[1:], dim=1)

    def forward(x, Wx, Wh):
        h = np.zeros((len(x), x.shape[1] + 1, len(Wh)), dtype=x.dtype)
        for t in range(x.shape[1]):
            h[:, t + 1] = np.tanh(x[:, t] @ Wx + h[:, t] @ Wh)
        return h[:, 1:].copy(), (x, Wx, Wh, h)

    def backward(dh, cache):
        x, Wx, Wh, h = cache
        dx, dWx, dWh, dnext = np.zeros_like(x), np.zeros_like(Wx), np.zeros_like(Wh), 0
        for t in reversed(range(x.shape[1])):
            slope = 1 - h[:, t + 1] ** 2
            draw = (dh[:, t] + dnext) * slope
            dx[:, t] = (draw if carry_into_inputs else dh[:, t] * slope) @ Wx.T
            dWx += x[:, t].T @ draw
            dWh += h[:, t].T @ draw
            dnext = draw @ Wh.T
        return dx, dWx, dWh

    return op(forward, backward, like=unrolled, shapes="(n,3,d),(d,h),(h,h)->(n,3,h)")


@correct
def rnn_three_steps():
    """Backpropagation through three time steps."""
    return rnn_op(carry_into_inputs=True)


@faulty("missing-term")
def rnn_inputs_see_only_their_step():
    """The weights' gradients run through time, and the inputs' do not."""
    return rnn_op(carry_into_inputs=False)
