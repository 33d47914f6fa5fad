"""Correct recurrent cells and scans."""

import numpy as np
import torch

from tests.collection.registry import correct, op


def logistic(x):
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(21)
        return build()


def chunked_scan(decay, drive, width=16):
    """Solve h[t] = decay[t] * h[t - 1] + drive[t] by doubling in chunks, carrying between them."""
    out, carry = np.empty_like(drive), 0
    for start in range(0, drive.shape[1], width):
        chunk = np.s_[:, start : start + width]
        a, b, gap = decay[chunk].copy(), drive[chunk].copy(), 1
        while gap < a.shape[1]:
            b[:, gap:] = b[:, gap:] + a[:, gap:] * b[:, :-gap]
            a[:, gap:] = a[:, gap:] * a[:, :-gap]
            gap *= 2
        out[chunk] = b + a * carry
        carry = out[chunk][:, -1:]
    return out


@correct
def lstm_gates_fused_into_one_pointwise_kernel():
    """The pointwise half of an LSTM cell in float32, from packed gates to both new states."""

    def reference(gates, cell):
        i, f, g, o = gates.chunk(4, dim=1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    def forward(gates, cell):
        packed = gates.reshape(len(gates), 4, -1).swapaxes(0, 1)
        workspace = logistic(packed)
        workspace[2] = np.tanh(packed[2])
        i, f, g, o = workspace
        new_cell = f * cell + i * g
        squashed = np.tanh(new_cell)
        return (o * squashed, new_cell), (workspace, cell, squashed)

    def backward(upstream, cache):
        (dh, dc), (workspace, cell, squashed) = upstream, cache
        i, f, g, o = workspace
        dc = dc + dh * o * (1 - squashed * squashed)
        slopes = workspace * (1 - workspace)
        slopes[2] = 1 - g * g
        d_gates = np.stack([dc * g, dc * cell, dc * i, dh * squashed]) * slopes
        return np.concatenate(d_gates, axis=1), dc * f

    return op(forward, backward, like=reference, shapes="(n,4*h),(n,h)", dtype="float32")


@correct
def gated_recurrence_as_a_chunked_parallel_scan():
    """A linear recurrence by parallel scan, whose backward is the same scan in reverse."""

    def reference(decay, drive):
        state, states = torch.zeros_like(drive[:, 0]), []
        for a, b in zip(decay.unbind(1), drive.unbind(1)):
            state = a * state + b
            states.append(state)
        return torch.stack(states, dim=1)

    def forward(decay, drive):
        states = chunked_scan(decay, drive)
        return states, (decay, states)

    def backward(g, cache):
        decay, states = cache
        following = np.pad(decay[:, 1:], ((0, 0), (0, 1)))
        d_drive = chunked_scan(following[:, ::-1], g[:, ::-1])[:, ::-1]
        return d_drive * np.pad(states[:, :-1], ((0, 0), (1, 0))), d_drive

    shapes = "probability(n,t),(n,t)"
    return op(forward, backward, like=reference, shapes=shapes, sizes={"t": range(1, 70)})


@correct
def gru_cell_composed_of_pullbacks():
    """A GRU cell from library pieces that each return a value and its pullback."""

    def affine(x, weight, bias):
        return x @ weight.T + bias, lambda g: (g @ weight, g.T @ x, g.sum(0))

    def sigmoid(x):
        return logistic(x), lambda g: g * logistic(x) * logistic(-x)

    def tanh(x):
        return np.tanh(x), lambda g: g * 4 * logistic(2 * x) * logistic(-2 * x)

    def forward(x, h, weight_ih, weight_hh, bias_ih, bias_hh):
        from_x, pull_x = affine(x, weight_ih, bias_ih)
        from_h, pull_h = affine(h, weight_hh, bias_hh)
        (xr, xz, xn), (hr, hz, hn) = np.split(from_x, 3, axis=1), np.split(from_h, 3, axis=1)
        (reset, pull_reset), (keep, pull_keep) = sigmoid(xr + hr), sigmoid(xz + hz)
        fresh, pull_fresh = tanh(xn + reset * hn)

        def pullback(g):
            dn = pull_fresh(g * (1 - keep))
            dr, dz = pull_reset(dn * hn), pull_keep(g * (h - fresh))
            dx, dw_ih, db_ih = pull_x(np.hstack([dr, dz, dn]))
            dh, dw_hh, db_hh = pull_h(np.hstack([dr, dz, dn * reset]))
            return dx, dh + g * keep, dw_ih, dw_hh, db_ih, db_hh

        return (1 - keep) * fresh + keep * h, pullback

    def backward(g, pullback):
        return pullback(g)

    return op(forward, backward, like=seeded(lambda: torch.nn.GRUCell(3, 4)), shapes="(n,3),(n,4)")


@correct
def plain_rnn_backpropagated_through_time():
    """A learner's tanh RNN that keeps a list of states and walks back through it."""

    def forward(x, weight_ih, weight_hh, bias_ih, bias_hh):
        steps, n, _ = x.shape
        states = [np.zeros((n, 4))]
        for t in range(steps):
            states.append(np.tanh(x[t] @ weight_ih.T + bias_ih + states[t] @ weight_hh.T + bias_hh))
        return np.array(states[1:]), (x, weight_ih, weight_hh, states)

    def backward(g, cache):
        x, weight_ih, weight_hh, states = cache
        dx, dw_ih, dw_hh, db = np.zeros(x.shape), np.zeros((4, 3)), np.zeros((4, 4)), np.zeros(4)
        from_future = 0
        for t in reversed(range(len(x))):
            dz = (g[t] + from_future) * (1 - states[t + 1] ** 2)
            dx[t] = dz @ weight_ih
            dw_ih += dz.T @ x[t]
            dw_hh += dz.T @ states[t]
            db += dz.sum(axis=0)
            from_future = dz @ weight_hh
        return dx, dw_ih, dw_hh, db, db.copy()

    module, shapes = seeded(lambda: torch.nn.RNN(3, 4)), "(t,n,3)->(t,n,4)"
    return op(forward, backward, like=module, shapes=shapes, sizes={"t": range(1, 9)})
