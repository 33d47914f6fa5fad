"""What samples of several families share."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_backward(g, y, axis=-1):
    return y * (g - (g * y).sum(axis, keepdims=True))


def pad(x, padding, value=0):
    return np.pad(
        x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=value
    )


def crop(x, padding):
    return x[:, :, padding : x.shape[2] - padding, padding : x.shape[3] - padding]


def windows(x, kernel, stride=1, dilation=1):
    """View (n, c, h, w) as (n, c, out_h, out_w, kernel_h, kernel_w)."""
    span = [dilation * (k - 1) + 1 for k in kernel]
    view = sliding_window_view(x, span, axis=(2, 3))
    return view[:, :, ::stride, ::stride, ::dilation, ::dilation]


def fold(patches, shape, stride=1, dilation=1):
    """Add each window back to where `windows` took it from."""
    out_h, out_w, *kernel = patches.shape[2:]
    image = np.zeros(shape, patches.dtype)
    for i, j in np.ndindex(*kernel):
        target = image[:, :, i * dilation :: stride, j * dilation :: stride]
        target[:, :, :out_h, :out_w] += patches[..., i, j]
    return image


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def taps(image, kernel, stride, dilation=1):
    """Each kernel position, with the slice of the image that it meets."""
    rows, cols = ((n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(image[2:], kernel))
    for i, j in np.ndindex(*kernel):
        down = slice(i * dilation, i * dilation + (rows - 1) * stride + 1, stride)
        across = slice(j * dilation, j * dilation + (cols - 1) * stride + 1, stride)
        yield (..., i, j), (..., down, across)


def log_probs(scores, axis=-1):
    shifted = scores - scores.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def softmax_along_dim(x, dim=-1):
    exps = np.exp(x - x.max(axis=dim, keepdims=True))
    probs = exps / exps.sum(axis=dim, keepdims=True)
    return probs, (probs, dim)


def out_size(shape, HH, WW, stride):
    return 1 + (shape[2] - HH) // stride, 1 + (shape[3] - WW) // stride


def field(i, j, HH, WW, stride):
    return np.s_[:, :, i * stride : i * stride + HH, j * stride : j * stride + WW]


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def average(state, key, value, keep):
    """Update and return a moving average that starts at zero."""
    state[key] = keep * state.get(key, 0) + (1 - keep) * value
    return state[key]


def moments(state, g, betas):
    return average(state, "m", g, betas[0]), average(state, "v", g * g, betas[1])


def adam_direction(state, g, t, betas=(0.9, 0.999), eps=1e-8):
    m, v = moments(state, g, betas)
    return m / (1 - betas[0] ** t) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
