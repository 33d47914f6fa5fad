"""Correct recurrent layers, as fused kernels, composed closures and a plain lesson."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def _logistic(z):
    small = np.exp(-np.abs(z))
    return np.where(z < 0, small, 1) / (1 + small)


@correct
def lstm_cell_with_one_joined_product():
    """Input and state go through one product, and the backward recomputes the gates."""

    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTMCell(3, 5)

        def forward(self, x, h, c):
            return self.cell(x, (h, c))

    def pointwise(z, c):
        i, f, candidate, o = np.split(z, 4, axis=1)
        i, f, candidate, o = _logistic(i), _logistic(f), np.tanh(candidate), _logistic(o)
        return i, f, candidate, o, f * c + i * candidate

    def forward(x, h, c, w_ih, w_hh, b_ih, b_hh):
        joined, weight = np.hstack([x, h]), np.hstack([w_ih, w_hh])
        z = joined @ weight.T + (b_ih + b_hh)
        *_, o, memory = pointwise(z, c)
        return (o * np.tanh(memory), memory), (joined, weight, z, c)

    def backward(upstream, cache):
        (dh, dc), (joined, weight, z, c) = upstream, cache
        i, f, candidate, o, memory = pointwise(z, c)
        shown = np.tanh(memory)
        dc = dc + dh * o * (1 - shown * shown)
        dz = np.hstack(
            [
                dc * candidate * i * (1 - i),
                dc * c * f * (1 - f),
                dc * i * (1 - candidate * candidate),
                dh * shown * o * (1 - o),
            ]
        )
        d_in, dw, db = dz @ weight, dz.T @ joined, dz.sum(0)
        return d_in[:, :3], d_in[:, 3:], dc * f, dw[:, :3], dw[:, 3:], db, db.copy()

    shapes = "(n,3),(n,5),(n,5)->(n,5),(n,5)"
    return op(forward, backward, like=Cell(), shapes=shapes, dtype="float32")


@correct
def gated_recurrence_by_a_doubling_scan():
    """A linear recurrence by doubling steps within chunks of 32, with a carry between chunks."""

    def reference(gate, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for a, b in zip(gate.unbind(1), x.unbind(1), strict=True):
            state = a * state + b
            states.append(state)
        return torch.stack(states, dim=1)

    def scan(gate, x):
        out, carry = np.empty_like(x), 0.0
        for start in range(0, x.shape[1], 32):
            a, b = gate[:, start : start + 32].copy(), x[:, start : start + 32].copy()
            for hop in (1, 2, 4, 8, 16):
                b[:, hop:] = b[:, hop:] + a[:, hop:] * b[:, :-hop]
                a[:, hop:] = a[:, hop:] * a[:, :-hop]
            b += a * carry
            out[:, start : start + 32], carry = b, b[:, -1:]
        return out

    def delayed(a):
        return np.concatenate([np.zeros_like(a[:, :1]), a[:, :-1]], axis=1)

    def forward(gate, x):
        states = scan(gate, x)
        return states, (gate, delayed(states))

    def backward(g, cache):
        gate, before = cache
        dx = scan(delayed(gate[:, ::-1]), g[:, ::-1])[:, ::-1]
        return dx * before, dx

    return op(forward, backward, like=reference, shapes="probability(n,l,f),(n,l,f)->(n,l,f)")


@correct
def gru_cell_from_composed_pullbacks():
    """A GRU cell whose pieces each return a value and a closure for their gradient."""

    def affine(x, weight, bias):
        def pull(*parts):
            g = np.concatenate(parts, axis=-1)
            rows = g.reshape(-1, len(weight))
            return g @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)

        return np.split(x @ weight.T + bias, 3, axis=-1), pull

    def sigmoid(z):
        return _logistic(z), lambda g: g * _logistic(z) * _logistic(-z)

    def tanh(z):
        y = np.tanh(z)
        return y, lambda g: g * (1 - y * y)

    def blend(share, old, new):
        rest = 1 - share
        return share * old + rest * new, lambda g: (g * (old - new), g * share, g * rest)

    def forward(x, h, w_ih, w_hh, b_ih, b_hh):
        (xr, xz, xn), pull_input = affine(x, w_ih, b_ih)
        (hr, hz, hn), pull_state = affine(h, w_hh, b_hh)
        reset, pull_reset = sigmoid(xr + hr)
        update, pull_update = sigmoid(xz + hz)
        fresh, pull_fresh = tanh(xn + reset * hn)
        out, pull_blend = blend(update, h, fresh)

        def pull(g):
            d_update, direct, d_fresh = pull_blend(g)
            dn, dz = pull_fresh(d_fresh), pull_update(d_update)
            dr = pull_reset(dn * hn)
            dx, dw_ih, db_ih = pull_input(dr, dz, dn)
            dh, dw_hh, db_hh = pull_state(dr, dz, dn * reset)
            return dx, dh + direct, dw_ih, dw_hh, db_ih, db_hh

        return out, pull

    def backward(g, pull):
        return pull(g)

    return op(forward, backward, like=torch.nn.GRUCell(4, 3), shapes="(n,4),(n,3)->(n,3)")


@correct
def tanh_rnn_unrolled_through_time():
    """A simple recurrent layer from a zero state, with the error walked back step by step."""

    def forward(xs, w_input, w_state, b_input, b_state):
        steps, batch, _ = xs.shape
        states = [np.zeros((batch, len(w_state)))]
        for t in range(steps):
            states.append(np.tanh(xs[t] @ w_input.T + b_input + states[t] @ w_state.T + b_state))
        return np.array(states[1:]), (xs, w_input, w_state, states)

    def backward(g, cache):
        xs, w_input, w_state, states = cache
        dxs, d_input, d_state = np.zeros(xs.shape), np.zeros(w_input.shape), np.zeros(w_state.shape)
        d_bias, from_later = np.zeros(len(w_state)), 0.0
        for t in reversed(range(len(xs))):
            error = (g[t] + from_later) * (1 - states[t + 1] ** 2)
            d_input += error.T @ xs[t]
            d_state += error.T @ states[t]
            d_bias += error.sum(axis=0)
            dxs[t] = error @ w_input
            from_later = error @ w_state
        return dxs, d_input, d_state, d_bias, d_bias.copy()

    return op(forward, backward, like=torch.nn.RNN(3, 4), shapes="(t,n,3)->(t,n,4)")
