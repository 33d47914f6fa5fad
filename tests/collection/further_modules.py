"""Layers that are checked against a torch module, parameters included."""

import numpy as np
import torch
from torch import nn

from .further_forms import logistic
from .registry import correct, faulty, op


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(11)
        return build()


def prelu(slope_gradient):
    def forward(x, slope):
        return np.maximum(x, 0) + slope * np.minimum(x, 0), (x, slope)

    def backward(g, cache):
        x, slope = cache
        return np.where(x >= 0, g, g * slope), slope_gradient(g, x)

    return op(forward, backward, like=nn.PReLU(4), shapes="(n,4)")


def lstm(carry):
    """`carry(dc, forget)` is the cell gradient that reaches the step before."""

    def forward(xs, w_ih, w_hh, b_ih, b_hh):
        weight = np.hstack([w_ih, w_hh])
        h = c = np.zeros((xs.shape[1], w_hh.shape[1]), xs.dtype)
        outputs, tape = [], []
        for x in xs:
            joined = np.hstack([x, h])
            i, f, u, o = np.hsplit(joined @ weight.T + (b_ih + b_hh), 4)
            i, f, u, o = logistic(i), logistic(f), np.tanh(u), logistic(o)
            before, c = c, f * c + i * u
            h = o * np.tanh(c)
            outputs.append(h)
            tape.append((joined, i, f, u, o, before, np.tanh(c)))
        return (np.stack(outputs), h[None], c[None]), (tape, weight, w_ih.shape[1])

    def backward(upstream, cache):
        tape, weight, width = cache
        gs, (dh,), (dc,) = upstream
        dxs, dw, db = [], 0, 0
        for g, (joined, i, f, u, o, before, squashed) in zip(gs[::-1], tape[::-1]):
            dh = dh + g
            dc = dc + dh * o * (1 - squashed) * (1 + squashed)
            di, df, du = dc * u * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - u * u)
            dz = np.hstack([di, df, du, dh * squashed * o * (1 - o)])
            dx, dh = np.hsplit(dz @ weight, [width])
            dw, db, dc = dw + dz.T @ joined, db + dz.sum(0), carry(dc, f)
            dxs.append(dx)
        return np.stack(dxs[::-1]), dw[:, :width], dw[:, width:], db, db.copy()

    return op(forward, backward, like=seeded(lambda: nn.LSTM(3, 4)), shapes="(t,n,3)")


def attention(backward_scale):
    """Two heads of width 3. The outputs are the values and the heads' mean weights."""
    heads = np.s_[..., :3], np.s_[..., 3:]

    def forward(query, key, value, w_in, b_in, w_out, b_out):
        inputs, ws = (query, key, value), np.split(w_in, 3)
        q, k, v = (x @ w.T + b for x, w, b in zip(inputs, ws, np.split(b_in, 3)))
        ps = []
        for head in heads:
            scores = q[head] @ k[head].mT * 3**-0.5
            e = np.exp(scores - scores.max(-1, keepdims=True))
            ps.append(e / e.sum(-1, keepdims=True))
        mixed = np.concatenate([p @ v[head] for p, head in zip(ps, heads)], -1)
        return (mixed @ w_out.T + b_out, sum(ps) / 2), (inputs, ws, q, k, v, ps, mixed, w_out)

    def backward(upstream, cache):
        g, g_weights = upstream
        inputs, ws, q, k, v, ps, mixed, w_out = cache
        d_mixed = g @ w_out
        dq, dk, dv = ds = [np.zeros_like(a) for a in (q, k, v)]
        for p, head in zip(ps, heads):
            dp = d_mixed[head] @ v[head].mT + g_weights / 2
            d_scores = p * (dp - (dp * p).sum(-1, keepdims=True)) * backward_scale
            dq[head], dk[head] = d_scores @ k[head], d_scores.mT @ q[head]
            dv[head] = p.mT @ d_mixed[head]
        return (
            *(d @ w for d, w in zip(ds, ws)),
            np.vstack([np.einsum("nto,nti->oi", d, x) for d, x in zip(ds, inputs)]),
            np.hstack([d.sum((0, 1)) for d in ds]),
            np.einsum("nto,nti->oi", g, mixed),
            g.sum((0, 1)),
        )

    like = seeded(lambda: nn.MultiheadAttention(6, 2, batch_first=True))
    return op(forward, backward, like=like, shapes="(n,t,6),(n,s,6),(n,s,6)")


@correct
def prelu_from_two_halves():
    """A sum of the positive and negative parts, with slope 1 at zero."""
    return prelu(lambda g, x: np.einsum("nc,nc->c", g, np.minimum(x, 0)))


@correct
def lstm_with_one_joined_matrix():
    """A whole sequence, with the input and state joined and the two biases added first."""
    return lstm(lambda dc, forget: dc * forget)


@correct
def attention_one_head_at_a_time():
    """Multi-head attention over column slices, with a gradient for the returned weights."""
    return attention(3**-0.5)


@correct
def rms_norm_by_hypot():
    """The root mean square is a fold of hypot, with eps as one more side."""

    def forward(x, weight):
        rms = np.hypot(np.hypot.reduce(x, axis=1, keepdims=True) / 5**0.5, 1e-3)
        return x / rms * weight, (x / rms, rms, weight)

    def backward(g, cache):
        unit, rms, weight = cache
        h = g * weight
        return (h - unit * (h * unit).mean(1, keepdims=True)) / rms, (g * unit).sum(0)

    return op(forward, backward, like=nn.RMSNorm(5, eps=1e-6), shapes="(n,5)")


@faulty("mask", "missing-term")
def prelu_slope_learns_from_every_input():
    """The slope's gradient also counts the positive inputs."""
    return prelu(lambda g, x: (g * x).sum(0))


@faulty("missing-term", "other")
def lstm_cell_gradient_skips_the_forget_gate():
    """The cell gradient passes to the step before without being gated."""
    return lstm(lambda dc, forget: dc)


@faulty("factor", "size-factor")
def attention_backward_scaled_by_model_width():
    """Backward divides by the root of the model's width, not the head's."""
    return attention(6**-0.5)
