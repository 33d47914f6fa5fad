"""Scans and recurrent cells with one bug each in what flows back through time."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


class FlatCell(torch.nn.Module):
    """An LSTM cell that takes its two states as separate inputs."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.LSTMCell(3, 4)

    def forward(self, x, h, c):
        return self.cell(x, (h, c))


@faulty("block", "missing-term")
def chunked_scan_backward_passes_no_carry_between_chunks():
    """A running sum in chunks of 64, whose backward restarts from zero in every chunk."""

    def forward(x):
        y, carry = np.empty_like(x), 0.0
        for start in range(0, x.shape[1], 64):
            chunk = np.s_[:, start : start + 64]
            y[chunk] = carry + x[chunk].cumsum(1)
            carry = y[chunk][:, -1:]
        return y, None

    def backward(g, _cache):
        dx = np.empty_like(g)
        for start in reversed(range(0, g.shape[1], 64)):
            chunk = np.s_[:, start : start + 64]
            dx[chunk] = g[chunk][:, ::-1].cumsum(1)[:, ::-1]
        return dx

    return op(forward, backward, like=lambda x: torch.cumsum(x, 1), shapes="(n,t,f)->(n,t,f)")


@faulty("ignored-upstream", "missing-term")
def lstm_cell_forgets_the_gradient_of_the_next_cell_state():
    """The cell state's gradient comes only through h, and the one from the next step is lost."""

    def forward(x, h, c, w_ih, w_hh, b_ih, b_hh):
        i, f, u, o = np.split(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, axis=1)
        i, f, u, o = sigmoid(i), sigmoid(f), np.tanh(u), sigmoid(o)
        new_c = f * c + i * u
        t = np.tanh(new_c)
        return (o * t, new_c), (x, h, c, w_ih, w_hh, i, f, u, o, t)

    def backward(upstream, cache):
        x, h, c, w_ih, w_hh, i, f, u, o, t = cache
        dh, _dc_next = upstream
        dc = dh * o * (1 - t * t)
        gates = [dc * u * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - u * u)]
        dz = np.hstack([*gates, dh * t * o * (1 - o)])
        return dz @ w_ih, dz @ w_hh, dc * f, dz.T @ x, dz.T @ h, dz.sum(0), dz.sum(0)

    return op(forward, backward, like=seeded(FlatCell), shapes="(n,3),(n,4),(n,4)->(n,4),(n,4)")


@faulty("missing-term", "wrong-argument")
def gru_cell_gives_both_biases_the_same_gradient():
    """The hidden bias takes the input bias's gradient, though its last third is behind the gate."""

    def forward(x, h, w_ih, w_hh, b_ih, b_hh):
        xr, xz, xn = np.split(x @ w_ih.T + b_ih, 3, axis=1)
        hr, hz, hn = np.split(h @ w_hh.T + b_hh, 3, axis=1)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        new = np.tanh(xn + r * hn)
        return (1 - z) * new + z * h, (x, h, w_ih, w_hh, r, z, new, hn)

    def backward(g, cache):
        x, h, w_ih, w_hh, r, z, new, hn = cache
        dn = g * (1 - z) * (1 - new * new)
        dr, dz = dn * hn * r * (1 - r), g * (h - new) * z * (1 - z)
        di, dh = np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r])
        return di @ w_ih, dh @ w_hh + g * z, di.T @ x, dh.T @ h, di.sum(0), di.sum(0)

    module = seeded(lambda: torch.nn.GRUCell(3, 4))
    return op(forward, backward, like=module, shapes="(n,3),(n,4)->(n,4)")


@faulty("wrong-argument")
def backprop_through_time_wraps_round_to_the_last_state():
    """At step 0 the previous state is read as states[-1], the last one, instead of zeros."""

    def forward(x, w_ih, w_hh, b_ih, b_hh):
        h, states = np.zeros((x.shape[1], len(w_hh))), []
        for row in x:
            h = np.tanh(row @ w_ih.T + b_ih + h @ w_hh.T + b_hh)
            states.append(h)
        return np.stack(states), (x, w_ih, w_hh, states)

    def backward(g, cache):
        x, w_ih, w_hh, states = cache
        dz, d_hh, carry = np.zeros(g.shape), np.zeros_like(w_hh), 0.0
        for t in reversed(range(len(x))):
            dz[t] = (g[t] + carry) * (1 - states[t] ** 2)
            d_hh += dz[t].T @ states[t - 1]
            carry = dz[t] @ w_hh
        return dz @ w_ih, np.einsum("tnh,tni->hi", dz, x), d_hh, dz.sum((0, 1)), dz.sum((0, 1))

    module = seeded(lambda: torch.nn.RNN(3, 4))
    return op(forward, backward, like=module, shapes="(t,n,3)->(t,n,4)")
