"""Faulty recurrences: a chunked scan kernel, a library cell and a lesson's network."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build()


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@faulty("block", "missing-term")
def chunked_scan_carries_its_gradient_ungated():
    """The gradient handed from one chunk of 16 steps to the one before misses a gate."""

    def reference(gate, x):
        states = [torch.zeros_like(x[:, 0])]
        for t in range(x.shape[1]):
            states.append(gate[:, t] * states[-1] + x[:, t])
        return torch.stack(states[1:], 1)

    def forward(gate, x):
        h = x.copy()
        for t in range(1, x.shape[1]):
            h[:, t] += gate[:, t] * h[:, t - 1]
        return h, (gate, h)

    def backward(g, cache):
        gate, h = cache
        dx, d_gate, carry = np.zeros_like(h), np.zeros_like(h), 0.0
        for start in reversed(range(0, h.shape[1], 16)):
            for t in reversed(range(start, min(start + 16, h.shape[1]))):
                dx[:, t] = g[:, t] + carry
                carry = gate[:, t] * dx[:, t]
            carry = dx[:, start]
        d_gate[:, 1:] = dx[:, 1:] * h[:, :-1]
        return d_gate, dx

    return op(forward, backward, like=reference, shapes="probability(n,t,f),(n,t,f)")


@faulty("missing-term", "wrong-argument")
def gru_cell_shares_one_bias_gradient():
    """Both biases get the input bias's gradient, though the reset gate scales part of the other."""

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

    return op(forward, backward, like=_seeded(lambda: torch.nn.GRUCell(3, 4)), shapes="(n,3),(n,4)")


@faulty("wrong-argument", "leftover-state")
def first_time_step_looks_back_to_the_last_state():
    """At t = 0 the index t - 1 wraps, so the recurrent weight's gradient uses the final state."""

    def forward(x, w_ih, w_hh, b_ih, b_hh):
        h, states = np.zeros((x.shape[1], len(w_hh))), []
        for step in x:
            h = np.tanh(step @ w_ih.T + b_ih + h @ w_hh.T + b_hh)
            states.append(h)
        return np.stack(states), (x, w_ih, w_hh, states)

    def backward(g, cache):
        x, w_ih, w_hh, states = cache
        dz, dw_hh, carry = np.zeros(g.shape), np.zeros_like(w_hh), 0.0
        for t in reversed(range(len(x))):
            dz[t] = (g[t] + carry) * (1 - states[t] ** 2)
            dw_hh += dz[t].T @ states[t - 1]
            carry = dz[t] @ w_hh
        return dz @ w_ih, np.einsum("tnh,tni->hi", dz, x), dw_hh, dz.sum((0, 1)), dz.sum((0, 1))

    module = _seeded(lambda: torch.nn.RNN(3, 4))
    return op(forward, backward, like=module, shapes="(t,n,3)->(t,n,4)")
