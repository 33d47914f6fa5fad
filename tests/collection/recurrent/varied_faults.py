"""Recurrent cells and scans, each with one fault."""

import numpy as np
import torch
from torch import nn

from tests.collection.registry import faulty, op


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


@faulty("wrong-argument")
def another_forget_gate_gradient_uses_the_new_cell():
    """The forget gate's gradient is multiplied by the new cell state instead of the old one."""

    def forward(x, h, c, wi, wh):
        i, f, u, o = np.split(x @ wi.T + h @ wh.T, 4, axis=1)
        i, f, u, o = sigmoid(i), sigmoid(f), np.tanh(u), sigmoid(o)
        cell = f * c + i * u
        return (o * np.tanh(cell), cell), (x, h, wi, wh, i, f, u, o, cell)

    def backward(g, cache):
        x, h, wi, wh, i, f, u, o, cell = cache
        squashed = np.tanh(cell)
        dc = g[1] + g[0] * o * (1 - squashed**2)
        di, df = dc * u * i * (1 - i), dc * cell * f * (1 - f)
        dz = np.hstack([di, df, dc * i * (1 - u**2), g[0] * squashed * o * (1 - o)])
        return dz @ wi, dz @ wh, dc * f, dz.T @ x, dz.T @ h

    def lstm(x, h, c, wi, wh):
        i, f, u, o = (x @ wi.T + h @ wh.T).chunk(4, dim=1)
        cell = f.sigmoid() * c + i.sigmoid() * u.tanh()
        return o.sigmoid() * cell.tanh(), cell

    shapes = "(n,i),(n,h),(n,h),(4*h,i),(4*h,h)->(n,h),(n,h)"
    return op(forward, backward, like=lstm, shapes=shapes)


@faulty("missing-term", "wrong-argument")
def gru_hidden_bias_shares_the_input_bias_gradient():
    """Both biases get one gradient, though the reset gate scales part of the hidden one."""

    def forward(x, h, wi, wh, bi, bh):
        xr, xz, xn = np.split(x @ wi.T + bi, 3, axis=1)
        hr, hz, hn = np.split(h @ wh.T + bh, 3, axis=1)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        new = np.tanh(xn + r * hn)
        return (1 - z) * new + z * h, (x, h, wi, wh, r, z, new, hn)

    def backward(g, cache):
        x, h, wi, wh, r, z, new, hn = cache
        dn = g * (1 - z) * (1 - new**2)
        dr, dz = dn * hn * r * (1 - r), g * (h - new) * z * (1 - z)
        di, dh = np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])
        return di @ wi, dh @ wh + g * z, di.T @ x, dh.T @ h, di.sum(0), di.sum(0)

    return op(forward, backward, like=nn.GRUCell(3, 4), shapes="(n,3),(n,4)->(n,4)")


@faulty("indexing", "wrong-argument")
def first_step_reads_the_last_state_as_its_past():
    """At step 0 the index t - 1 wraps round, so the last state stands in for the zero state."""

    def forward(x, wi, wh, bi, bh):
        h, states = np.zeros((x.shape[1], len(wh))), []
        for row in x:
            h = np.tanh(row @ wi.T + bi + h @ wh.T + bh)
            states.append(h)
        return np.stack(states), (x, wi, wh, states)

    def backward(g, cache):
        x, wi, wh, states = cache
        dz, dwh, carry = np.zeros(g.shape), np.zeros(wh.shape), 0.0
        for t in reversed(range(len(x))):
            dz[t] = (g[t] + carry) * (1 - states[t] ** 2)
            dwh += dz[t].T @ states[t - 1]
            carry = dz[t] @ wh
        return dz @ wi, np.einsum("tnh,tni->hi", dz, x), dwh, dz.sum((0, 1)), dz.sum((0, 1))

    return op(forward, backward, like=nn.RNN(3, 4), shapes="(t,n,3)->(t,n,4)")


@faulty("block", "missing-term")
def reverse_scan_drops_its_carry_between_chunks():
    """The backward of a gated scan starts each chunk of 32 steps with no carried gradient."""

    def forward(gate, x):
        states = np.zeros((len(x) + 1, x.shape[1]))
        for t in range(len(x)):
            states[t + 1] = gate[t] * states[t] + x[t]
        return states[1:].copy(), (gate, states)

    def backward(g, cache):
        gate, states = cache
        dx = np.zeros(g.shape)
        for start in reversed(range(0, len(g), 32)):
            carry = 0.0
            for t in reversed(range(start, min(start + 32, len(g)))):
                dx[t] = g[t] + carry
                carry = dx[t] * gate[t]
        return dx * states[:-1], dx

    def scan(gate, x):
        h, states = torch.zeros_like(x[0]), []
        for a, row in zip(gate, x, strict=True):
            h = a * h + row
            states.append(h)
        return torch.stack(states)

    return op(forward, backward, like=scan, shapes="probability(t,f),(t,f)->(t,f)")
