"""Correct recurrences, as kernels and as exercises."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def sigmoid(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


def seeded(build, *sizes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(21)
        return build(*sizes)


@correct
def fused_lstm_gates_in_column_tiles():
    """The float32 pointwise half of an LSTM cell in column tiles, with two outputs."""

    def reference(gates, cell):
        i, f, z, o = gates.chunk(4, dim=1)
        cell = f.sigmoid() * cell + i.sigmoid() * z.tanh()
        return o.sigmoid() * cell.tanh(), cell

    def load(gates, cell):
        n, width = cell.shape
        for start in range(0, width, 64):
            t = slice(start, start + 64)
            i, f, z, o = gates.reshape(n, 4, width)[:, :, t].swapaxes(0, 1)
            i, f, z, o = sigmoid(i), sigmoid(f), np.tanh(z), sigmoid(o)
            yield t, i, f, z, o, f * cell[:, t] + i * z

    def forward(gates, cell):
        hidden, updated = np.empty_like(cell), np.empty_like(cell)
        for t, *_, o, c in load(gates, cell):
            hidden[:, t], updated[:, t] = o * np.tanh(c), c
        return (hidden, updated), (gates, cell)

    def backward(upstream, cache):
        (dh, dc), (gates, cell) = upstream, cache
        d_gates, d_cell = np.empty((len(cell), 4, cell.shape[1]), cell.dtype), np.empty_like(cell)
        for t, i, f, z, o, c in load(gates, cell):
            d = dc[:, t] + dh[:, t] * o * (1 - np.tanh(c) ** 2)
            d_gates[:, 0, t] = d * z * i * (1 - i)
            d_gates[:, 1, t] = d * cell[:, t] * f * (1 - f)
            d_gates[:, 2, t] = d * i * (1 - z * z)
            d_gates[:, 3, t] = dh[:, t] * np.tanh(c) * o * (1 - o)
            d_cell[:, t] = d * f
        return d_gates.reshape(gates.shape), d_cell

    shapes = "(n,4*h),(n,h)->(n,h),(n,h)"
    return op(forward, backward, like=reference, shapes=shapes, dtype="float32")


@correct
def gated_recurrence_by_doubling_scan():
    """A gated linear recurrence as a parallel scan, with the same scan reversed going back."""

    def reference(decay, drive):
        state, states = torch.zeros_like(drive[:, 0]), []
        for a, b in zip(decay.unbind(1), drive.unbind(1)):
            state = a * state + b
            states.append(state)
        return torch.stack(states, 1)

    def scan(a, b):
        a, b, reach = a.copy(), b.copy(), 1
        while reach < a.shape[1]:
            b[:, reach:] = b[:, reach:] + a[:, reach:] * b[:, :-reach]
            a[:, reach:] = a[:, reach:] * a[:, :-reach]
            reach *= 2
        return b

    def forward(decay, drive):
        states = scan(decay, drive)
        return states, (decay, states)

    def backward(g, cache):
        decay, states = cache
        d_drive = scan(np.roll(decay, -1, 1)[:, ::-1], g[:, ::-1])[:, ::-1]
        d_decay = np.zeros_like(d_drive)
        d_decay[:, 1:] = d_drive[:, 1:] * states[:, :-1]
        return d_decay, d_drive

    return op(forward, backward, like=reference, shapes="probability(n,t),(n,t)->(n,t)")


@correct
def tanh_network_unrolled_through_time():
    """A time-major tanh RNN with its states in a dict and both of its outputs differentiated."""

    def forward(x, w_in, w_back, b_in, b_back):
        h = {-1: np.zeros((x.shape[1], len(w_back)))}
        for t in range(len(x)):
            h[t] = np.tanh(x[t] @ w_in.T + b_in + h[t - 1] @ w_back.T + b_back)
        out = np.array([h[t] for t in range(len(x))])
        return (out, out[-1:]), (x, h, w_in, w_back)

    def backward(upstream, cache):
        (g, g_last), (x, h, w_in, w_back) = upstream, cache
        dx, d_in, d_back = np.zeros(x.shape), np.zeros(w_in.shape), np.zeros(w_back.shape)
        db, carried = np.zeros(len(w_back)), g_last[0]
        for t in reversed(range(len(x))):
            dz = (g[t] + carried) * (1 - h[t] ** 2)
            dx[t] = dz @ w_in
            d_in += dz.T @ x[t]
            d_back += dz.T @ h[t - 1]
            db += dz.sum(axis=0)
            carried = dz @ w_back
        return dx, d_in, d_back, db, db

    return op(forward, backward, like=seeded(torch.nn.RNN, 3, 4), shapes="(t,n,3)->(t,n,4),(1,n,4)")


@correct
def gru_cell_with_sliced_gates():
    """A two-axis GRU cell that slices its three gates out of the stacked weights."""

    def forward(x, h, w_in, w_back, b_in, b_back):
        size = h.shape[1]
        a, b = x.dot(w_in.T) + b_in, h.dot(w_back.T) + b_back
        r = sigmoid(a[:, :size] + b[:, :size])
        z = sigmoid(a[:, size : 2 * size] + b[:, size : 2 * size])
        new = np.tanh(a[:, -size:] + r * b[:, -size:])
        return (1 - z) * new + z * h, (x, h, w_in, w_back, r, z, new, b[:, -size:])

    def backward(g, cache):
        x, h, w_in, w_back, r, z, new, recalled = cache
        d_new = g * (1 - z) * (1 - new**2)
        d_r, d_z = d_new * recalled * r * (1 - r), g * (h - new) * z * (1 - z)
        da, db = np.hstack([d_r, d_z, d_new]), np.concatenate([d_r, d_z, d_new * r], axis=-1)
        return da.dot(w_in), db.dot(w_back) + g * z, da.T.dot(x), db.T.dot(h), da.sum(0), db.sum(0)

    return op(forward, backward, like=seeded(torch.nn.GRUCell, 3, 4), shapes="(n,3),(n,4)->(n,4)")
