"""Recurrent cells and scans, each with one bug."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, op


def _sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


@faulty("wrong-argument")
def lstm_forget_gate_is_credited_with_the_new_cell():
    """The forget gate's gradient is multiplied by the new cell state, not by the previous one."""

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(3, 4)

        def forward(self, x, h, c):
            return self.cell(x, (h, c))

    def forward(x, h, c, w_ih, w_hh, b_ih, b_hh):
        i, f, u, o = np.split(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, 1)
        i, f, u, o = _sigmoid(i), _sigmoid(f), np.tanh(u), _sigmoid(o)
        new_c = f * c + i * u
        return (o * np.tanh(new_c), new_c), (x, h, (c, new_c), w_ih, w_hh, i, f, u, o)

    def backward(g, cache):
        x, h, cells, w_ih, w_hh, i, f, u, o = cache
        squashed = np.tanh(cells[1])
        dc = g[1] + g[0] * o * (1 - squashed**2)
        di, df = dc * u * i * (1 - i), dc * cells[1] * f * (1 - f)
        dz = np.hstack([di, df, dc * i * (1 - u**2), g[0] * squashed * o * (1 - o)])
        return dz @ w_ih, dz @ w_hh, dc * f, dz.T @ x, dz.T @ h, dz.sum(0), dz.sum(0)

    return op(forward, backward, like=Cell(), shapes="(n,3),(n,4),(n,4)->(n,4),(n,4)")


@faulty("missing-term", "wrong-argument")
def gru_gives_both_biases_the_same_gradient():
    """The hidden bias copies the input bias's gradient, which lacks the reset gate's factor."""

    def forward(x, h, w_ih, w_hh, b_ih, b_hh):
        xr, xz, xn = np.split(x @ w_ih.T + b_ih, 3, 1)
        hr, hz, hn = np.split(h @ w_hh.T + b_hh, 3, 1)
        r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
        new = np.tanh(xn + r * hn)
        return (1 - z) * new + z * h, (x, h, w_ih, w_hh, r, z, new, hn)

    def backward(g, cache):
        x, h, w_ih, w_hh, r, z, new, hn = cache
        dn = g * (1 - z) * (1 - new**2)
        dr, dz = dn * hn * r * (1 - r), g * (h - new) * z * (1 - z)
        di, dh = np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])
        return di @ w_ih, dh @ w_hh + g * z, di.T @ x, dh.T @ h, di.sum(0), di.sum(0)

    return op(forward, backward, like=nn.GRUCell(3, 4), shapes="(n,3),(n,4)->(n,4)")


@faulty("block", "missing-term")
def chunked_scan_hands_back_its_carry_without_the_gate():
    """Between chunks of 16 steps the backward carry is not multiplied by the decay gate."""

    def forward(gate, x):
        states = np.zeros((len(x) + 1, x.shape[1]), x.dtype)
        for t in range(len(x)):
            states[t + 1] = gate[t] * states[t] + x[t]
        return states[1:].copy(), (gate, states)

    def backward(g, cache):
        gate, states = cache
        dx, handed = np.empty_like(g), 0
        for start in reversed(range(0, len(g), 16)):
            carry = handed
            for t in reversed(range(start, min(start + 16, len(g)))):
                dx[t] = g[t] + carry
                carry = gate[t] * dx[t]
            handed = dx[start]
        return dx * states[:-1], dx

    def scan(gate, x):
        states = [torch.zeros_like(x[0])]
        for a, b in zip(gate, x, strict=True):
            states.append(a * states[-1] + b)
        return torch.stack(states[1:])

    shapes = "probability(t,f),(t,f)->(t,f)"
    return op(forward, backward, like=scan, shapes=shapes, sizes={"t": range(1, 65)})


@faulty("wrong-argument", "other")
def rnn_first_step_looks_back_at_the_last_state():
    """At step 0 the index t - 1 wraps round, so the final state stands in for the initial zeros."""

    def forward(x, w_ih, w_hh, b_ih, b_hh):
        h, states = np.zeros((x.shape[1], len(w_hh)), x.dtype), []
        for step in x:
            h = np.tanh(step @ w_ih.T + b_ih + h @ w_hh.T + b_hh)
            states.append(h)
        return np.stack(states), (x, w_ih, w_hh, states)

    def backward(g, cache):
        x, w_ih, w_hh, states = cache
        dz, dw_hh, carry = np.empty_like(g), np.zeros_like(w_hh), 0
        for t in reversed(range(len(x))):
            dz[t] = (g[t] + carry) * (1 - states[t] ** 2)
            dw_hh += dz[t].T @ states[t - 1]
            carry = dz[t] @ w_hh
        return dz @ w_ih, np.einsum("tnh,tni->hi", dz, x), dw_hh, dz.sum((0, 1)), dz.sum((0, 1))

    shapes = "(t,n,3)->(t,n,4)"
    return op(forward, backward, like=nn.RNN(3, 4), shapes=shapes, sizes={"t": range(1, 9)})
