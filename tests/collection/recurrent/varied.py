"""Correct recurrent cells, sequences and scans."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@correct
def simple_rnn_unrolled_through_time():
    """A tanh network over a sequence, with a backward loop from the last step to the first."""

    class States(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = torch.nn.RNN(3, 4)

        def forward(self, x):
            return self.rnn(x)[0]

    def forward(x, w_input, w_state, b_input, b_state):
        steps, n, _ = x.shape
        states = [np.zeros((n, len(w_state)))]
        for t in range(steps):
            states.append(np.tanh(x[t] @ w_input.T + b_input + states[t] @ w_state.T + b_state))
        return np.array(states[1:]), (x, w_input, w_state, states)

    def backward(g, cache):
        x, w_input, w_state, states = cache
        dx, dinput, dstate = np.zeros(x.shape), np.zeros(w_input.shape), np.zeros(w_state.shape)
        dbias, later = np.zeros(len(w_state)), 0.0
        for t in reversed(range(len(x))):
            dz = (g[t] + later) * (1 - states[t + 1] ** 2)
            dx[t] = dz @ w_input
            dinput += dz.T @ x[t]
            dstate += dz.T @ states[t]
            dbias += dz.sum(0)
            later = dz @ w_state
        return dx, dinput, dstate, dbias, dbias.copy()

    return op(forward, backward, like=States(), shapes="(t,n,3)->(t,n,4)")


@correct
def lstm_cell_with_one_fused_product():
    """A single precision LSTM cell that joins input and state, and recomputes its gates."""

    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTMCell(3, 4)

        def forward(self, x, h, c):
            return self.cell(x, (h, c))

    def gates(z, c):
        enter, forget, fresh, leave = np.split(z, 4, axis=1)
        enter, forget, leave = logistic(enter), logistic(forget), logistic(leave)
        fresh = np.tanh(fresh)
        return enter, forget, fresh, leave, forget * c + enter * fresh

    def forward(x, h, c, w_input, w_state, b_input, b_state):
        joined, weight = np.concatenate([x, h], 1), np.concatenate([w_input, w_state], 1)
        z = joined @ weight.T + (b_input + b_state)
        *_, leave, cell = gates(z, c)
        return (leave * np.tanh(cell), cell), (joined, weight, z, c, x.shape[1])

    def backward(upstream, cache):
        (gh, gc), (joined, weight, z, c, cut) = upstream, cache
        enter, forget, fresh, leave, cell = gates(z, c)
        squashed = np.tanh(cell)
        dcell = gc + gh * leave * (1 - squashed * squashed)
        parts = [
            dcell * fresh * enter * (1 - enter),
            dcell * c * forget * (1 - forget),
            dcell * enter * (1 - fresh * fresh),
            gh * squashed * leave * (1 - leave),
        ]
        dz = np.concatenate(parts, 1)
        dx, dh = np.split(dz @ weight, [cut], axis=1)
        dinput, dstate = np.split(dz.T @ joined, [cut], axis=1)
        return dx, dh, dcell * forget, dinput, dstate, dz.sum(0), dz.sum(0)

    shapes = "(n,3),(n,4),(n,4)->(n,4),(n,4)"
    return op(forward, backward, like=Cell(), shapes=shapes, dtype="float32")


@correct
def gru_cell_composed_from_closures():
    """A GRU cell made of small functions that each return a value and its backward."""

    def affine(x, weight, bias):
        def pull(*parts):
            g = np.concatenate(parts, -1)
            rows = np.atleast_2d(g)
            return g @ weight, rows.T @ np.atleast_2d(x), rows.sum(0)

        return np.split(x @ weight.T + bias, 3, axis=-1), pull

    def gate(z):
        y = logistic(z)
        return y, lambda g: g * y * logistic(-z)

    def forward(x, h, w_input, w_state, b_input, b_state):
        (xr, xk, xn), pull_input = affine(x, w_input, b_input)
        (hr, hk, hn), pull_state = affine(h, w_state, b_state)
        (reset, pull_reset), (keep, pull_keep) = gate(xr + hr), gate(xk + hk)
        fresh = np.tanh(xn + reset * hn)

        def pull(g):
            dn = g * (1 - keep) * (1 - fresh * fresh)
            dr, dk = pull_reset(dn * hn), pull_keep(g * (h - fresh))
            dx, dw_input, db_input = pull_input(dr, dk, dn)
            dh, dw_state, db_state = pull_state(dr, dk, dn * reset)
            return dx, dh + g * keep, dw_input, dw_state, db_input, db_state

        return (1 - keep) * fresh + keep * h, pull

    cell = torch.nn.GRUCell(3, 4)
    return op(forward, lambda g, pull: pull(g), like=cell, shapes="(n,3),(n,4)->(n,4)")


@correct
def another_gated_recurrence_by_a_doubling_scan():
    """A decaying running total found in a logarithmic number of sweeps, in both directions."""

    def scan(decay, x):
        decay, total = decay.copy(), x.copy()
        reach = 1
        while reach < len(x):
            total[reach:] = total[reach:] + decay[reach:] * total[:-reach]
            decay[reach:] = decay[reach:] * decay[:-reach]
            reach *= 2
        return total

    def delayed(a):
        return np.concatenate([np.zeros_like(a[:1]), a[:-1]])

    def forward(decay, x):
        if decay.shape != x.shape:
            raise ValueError("give one decay for each input")
        states = scan(decay, x)
        return states, (decay, delayed(states))

    def backward(g, cache):
        decay, previous = cache
        dx = scan(delayed(decay[::-1]), g[::-1])[::-1]
        return dx * previous, dx

    def reference(decay, x):
        state, states = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            state = decay[t] * state + x[t]
            states.append(state)
        return torch.stack(states)

    return op(forward, backward, like=reference, shapes="probability(t,f),(t,f)->(t,f)")
