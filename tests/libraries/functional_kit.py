"""Pairs of functions: forward gives (out, cache), and backward takes (dout, cache)."""

import numpy as np


def affine_forward(x, w, b):
    return x @ w + b, (x, w)


def affine_backward(dout, cache):
    x, w = cache
    rows = dout.reshape(-1, w.shape[1])
    return dout @ w.T, x.reshape(-1, w.shape[0]).T @ rows, rows.sum(axis=0)


def softplus_forward(x):
    return np.logaddexp(0, x), x


def softplus_backward(dout, cache):
    return dout * np.exp(-np.logaddexp(0, -cache))


def gelu_forward(x):
    """The tanh form."""
    # tanh has saturated long before 30, and the cube cannot overflow.
    z = np.clip(x, -30, 30)
    t = np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3))
    return 0.5 * x * (1 + t), (z, t)


def gelu_backward(dout, cache):
    z, t = cache
    inner = np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * z**2)
    return dout * 0.5 * (1 + t + z * (1 - t**2) * inner)


def max_pool_forward(x, pool_param):
    ph, pw, s = pool_param["height"], pool_param["width"], pool_param["stride"]
    windows = np.lib.stride_tricks.sliding_window_view(x, (ph, pw), axis=(2, 3))[:, :, ::s, ::s]
    windows = windows.reshape(*windows.shape[:4], ph * pw)
    return windows.max(axis=-1), (x.shape, windows.argmax(axis=-1), pw, s)


def max_pool_backward(dout, cache):
    shape, winner, pw, s = cache
    n, c, i, j = np.indices(dout.shape)
    dx = np.zeros(shape)
    # Overlapping windows can share a winner.
    np.add.at(dx, (n, c, i * s + winner // pw, j * s + winner % pw), dout)
    return dx


def batchnorm_forward(x, gamma, beta, state):
    assert x.ndim == 2
    train = state["mode"] == "train"
    mean = state.get("running_mean", np.zeros(x.shape[1]))
    var = state.get("running_var", np.ones(x.shape[1]))
    if train:
        decay = state.get("decay", 0.9)
        state["running_mean"] = decay * mean + (1 - decay) * x.mean(axis=0)
        state["running_var"] = decay * var + (1 - decay) * x.var(axis=0)
        mean, var = x.mean(axis=0), x.var(axis=0)
    std = np.sqrt(var + state.get("eps", 1e-5))
    x_hat = (x - mean) / std
    return gamma * x_hat + beta, (x_hat, gamma, std, train)


def batchnorm_backward(dout, cache):
    x_hat, gamma, std, train = cache
    dgamma, dbeta = (dout * x_hat).sum(axis=0), dout.sum(axis=0)
    if train:
        dout = dout - (dbeta + x_hat * dgamma) / len(dout)
    return dout * gamma / std, dgamma, dbeta


def dropout_forward(x, keep_prob, train, seed=None):
    mask = np.ones(x.shape)
    if train:
        mask = (np.random.default_rng(seed).random(x.shape) < keep_prob) / keep_prob
    return x * mask, mask


def dropout_backward(dout, cache):
    return dout * cache


def logistic_loss(scores, y):
    """Returns the summed loss and its gradient."""
    assert scores.shape == y.shape
    loss = np.maximum(scores, 0) - scores * y + np.log1p(np.exp(-np.abs(scores)))
    return loss.sum(), np.exp(-np.logaddexp(0, -scores)) - y


def huber_loss(prediction, target, delta=1.0):
    """Returns the mean loss and its gradient."""
    error = prediction - target
    capped = np.clip(error, -delta, delta)
    return np.mean(capped * (error - 0.5 * capped)), capped / error.size


def rmsprop(w, dw, config=None):
    config = {"learning_rate": 0.01, "decay_rate": 0.99, "epsilon": 1e-8, **(config or {})}
    decay = config["decay_rate"]
    config["cache"] = decay * config.get("cache", 0.0) + (1 - decay) * dw**2
    step = config["learning_rate"] * dw / (np.sqrt(config["cache"]) + config["epsilon"])
    return w - step, config


def adam_init(params):
    return {key: (np.zeros_like(p), np.zeros_like(p)) for key, p in params.items()}


def adam_step(params, grads, moments, t, alpha=0.001, b1=0.9, b2=0.999, eps=1e-8):
    assert t >= 1, "steps count from 1"
    new_params, new_moments = {}, {}
    for key, p in params.items():
        m = b1 * moments[key][0] + (1 - b1) * grads[key]
        v = b2 * moments[key][1] + (1 - b2) * grads[key] ** 2
        new_params[key] = p - alpha * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        new_moments[key] = m, v
    return new_params, new_moments
