"""Recurrent layers: what the samples share."""

import numpy as np
import torch
from torch import nn

from examples import lstm_cell

from ..parts import logistic, seeded
from ..registry import op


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


def lstm_like(backward, **keywords):
    module = seeded(lambda: nn.LSTMCell(3, 5))
    return op(lstm_cell.forward, backward, like=module, shapes="(n,3),(n,5),(n,5)", **keywords)


def gru_like(through_reset):
    """A GRU cell; `through_reset(g, r)` takes a gradient back through the product with r."""

    def forward(x, h, w_ih, w_hh, b_ih, b_hh):
        x_r, x_z, x_n = np.hsplit(x @ w_ih.T + b_ih, 3)
        h_r, h_z, h_n = np.hsplit(h @ w_hh.T + b_hh, 3)
        r, z = lstm_cell.sigmoid(x_r + h_r), lstm_cell.sigmoid(x_z + h_z)
        n = np.tanh(x_n + r * h_n)
        return (1 - z) * n + z * h, (x, h, w_ih, w_hh, r, z, n, h_n)

    def backward(g, cache):
        x, h, w_ih, w_hh, r, z, n, h_n = cache
        dn = g * (1 - z) * (1 - n * n)
        dz = g * (h - n) * z * (1 - z)
        dr = dn * h_n * r * (1 - r)
        di, dh = np.hstack([dr, dz, dn]), np.hstack([dr, dz, through_reset(dn, r)])
        return di @ w_ih, dh @ w_hh + g * z, di.T @ x, dh.T @ h, di.sum(axis=0), dh.sum(axis=0)

    return op(forward, backward, like=seeded(lambda: nn.GRUCell(3, 4)), shapes="(n,3),(n,4)")


def lstm_sequence(carry):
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
