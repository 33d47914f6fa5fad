"""Ops checked against a torch callable: arithmetic, indexing, reductions, norms and an RNN."""

import numpy as np
import torch
from torch.nn import functional as F

from .registry import correct, faulty, op

ROWS = [2, 0, 2, 3, 2, 0]


def scale_and_shift(backward):
    def forward(x, scale, shift):
        return x * scale + shift, (x, scale)

    return op(forward, backward, like=lambda x, a, b: x * a + b, shapes="(n,f),(1,f),(n,1)->(n,f)")


@correct
def broadcast_scale_and_shift():
    """Each gradient is summed over the axis along which its input was stretched."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, (g * x).sum(axis=0, keepdims=True), g.sum(axis=1, keepdims=True)

    return scale_and_shift(backward)


@faulty("shape")
def broadcast_gradient_not_reduced():
    """The scale's gradient keeps a row for every example."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, g * x, g.sum(axis=1, keepdims=True)

    return scale_and_shift(backward)


@faulty("size-factor")
def broadcast_gradient_averaged():
    """The shift's gradient is a mean over its stretched axis."""

    def backward(g, cache):
        x, scale = cache
        return g * scale, (g * x).sum(axis=0, keepdims=True), g.mean(axis=1, keepdims=True)

    return scale_and_shift(backward)


def division(backward):
    def forward(a, b):
        return a / b, (a / b, b)

    return op(forward, backward, like=torch.div, shapes="(n,f),positive(f)->(n,f)")


@correct
def broadcast_division():
    """The divisor's gradient is written with the quotient."""

    def backward(g, cache):
        quotient, b = cache
        return g / b, -np.einsum("nf,nf->f", g, quotient) / b

    return division(backward)


@faulty("factor")
def division_sign_lost():
    """The divisor's gradient lacks its minus sign."""

    def backward(g, cache):
        quotient, b = cache
        return g / b, (g * quotient).sum(axis=0) / b

    return division(backward)


def indexed_add(forward):
    def like(base, rows):
        return base.index_add(0, torch.tensor(ROWS, device=base.device), rows)

    return op(forward, lambda g, cache: (g.copy(), g[ROWS]), like=like, shapes="(4,d),(6,d)->(4,d)")


@correct
def indexed_add_unbuffered():
    """np.add.at adds a row once for each time that its index occurs."""

    def forward(base, rows):
        out = base.copy()
        np.add.at(out, ROWS, rows)
        return out, None

    return indexed_add(forward)


@faulty("repeated-indices")
def indexed_add_drops_repeats():
    """An indexed += keeps only the last row for each index."""

    def forward(base, rows):
        out = base.copy()
        out[ROWS] += rows
        return out, None

    return indexed_add(forward)


@faulty("repeated-indices")
def gather_backward_drops_repeats():
    """The gradient of a row that was read three times is assigned, not added."""

    def backward(g, table):
        dtable = np.zeros_like(table)
        dtable[ROWS] = g
        return dtable

    return op(lambda t: (t[ROWS], t), backward, like=lambda t: t[ROWS], shapes="(4,d)->(6,d)")


def row_maximum(backward):
    def forward(x):
        return x.max(axis=1), x

    return op(forward, backward, like=lambda x: x.amax(dim=1), shapes="(n,f)->(n)")


@correct
def maximum_shared_between_ties():
    """Tied maxima share the gradient equally, as in torch.amax."""

    def backward(g, x):
        winners = (x == x.max(axis=1, keepdims=True)).astype(x.dtype)
        return g[:, None] * winners / winners.sum(axis=1, keepdims=True)

    return row_maximum(backward)


@correct
def maximum_given_to_the_first_tie():
    """The first maximum takes the whole gradient: not torch's choice, but a valid subgradient."""

    def backward(g, x):
        dx = np.zeros_like(x)
        dx[np.arange(len(x)), x.argmax(axis=1)] = g
        return dx

    return row_maximum(backward)


@faulty("ties")
def maximum_given_to_every_tie():
    """Each tied maximum takes the whole gradient."""
    return row_maximum(lambda g, x: g[:, None] * (x == x.max(axis=1, keepdims=True)))


def rms_forward(x, weight):
    rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)
    return x / rms * weight, (x / rms, rms, weight)


def rms_backward(g, cache):
    normed, rms, weight = cache
    scaled = g * weight
    dx = (scaled - normed * np.mean(scaled * normed, axis=-1, keepdims=True)) / rms
    return dx, (g * normed).sum(axis=0)


def rms_like(forward, backward):
    def like(x, weight):
        return F.rms_norm(x, weight.shape, weight, eps=1e-6)

    return op(forward, backward, like=like, shapes="(n,f),(f)->(n,f)")


@correct
def rms_norm():
    """Each row is divided by its root mean square."""
    return rms_like(rms_forward, rms_backward)


@faulty("missing-term")
def rms_norm_treats_its_scale_as_constant():
    """No gradient passes through the root mean square."""

    def backward(g, cache):
        normed, rms, weight = cache
        return g * weight / rms, (g * normed).sum(axis=0)

    return rms_like(rms_forward, backward)


@faulty("eps")
def rms_norm_eps_outside_the_root():
    """eps is added after the root, which matters for a row near zero."""

    def forward(x, weight):
        rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True)) + 1e-6
        return x / rms * weight, (x / rms, rms, weight)

    return rms_like(forward, rms_backward)


def torch_rnn(xs, h, w, u):
    states = []
    for x in xs:
        h = torch.tanh(x @ w.T + h @ u.T)
        states.append(h)
    return torch.stack(states)


def rnn_forward(xs, h, w, u):
    states = [h]
    for x in xs:
        states.append(np.tanh(x @ w.T + states[-1] @ u.T))
    return np.stack(states[1:]), (xs, states, w, u)


def rnn_backward(g, cache, send_back=lambda dz, u: dz @ u):
    xs, states, w, u = cache
    dxs, dh, dw, du = (np.zeros_like(a) for a in (xs, states[0], w, u))
    for t in reversed(range(len(xs))):
        dz = (g[t] + dh) * (1 - states[t + 1] ** 2)
        dxs[t] = dz @ w
        dw += dz.T @ xs[t]
        du += dz.T @ states[t]
        dh = send_back(dz, u)
    return dxs, dh, dw, du


def rnn(backward):
    return op(rnn_forward, backward, like=torch_rnn, shapes="(t,n,i),(n,h),(h,i),(h,h)->(t,n,h)")


@correct
def rnn_through_time():
    """A tanh RNN that returns the state of every step."""
    return rnn(lambda g, cache: rnn_backward(g, cache))


@faulty("missing-term")
def rnn_input_gradient_not_through_time():
    """The weights' gradients are right, but each input hears only from its own step's output."""

    def backward(g, cache):
        _, states, w, _ = cache
        dxs = (g * (1 - np.stack(states[1:]) ** 2)) @ w
        return dxs, *rnn_backward(g, cache)[1:]

    return rnn(backward)


@faulty("transpose")
def rnn_recurrent_weight_transposed():
    """The gradient goes back through the square recurrent matrix the wrong way round."""
    return rnn(lambda g, cache: rnn_backward(g, cache, lambda dz, u: dz @ u.T))
