"""Recurrent cells and scans, each with one fault."""

import numpy as np
import torch

from tests.collection.registry import faulty, op


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


@faulty("wrong-argument")
def forget_gate_gradient_uses_the_new_cell():
    """The forget gate's gradient is multiplied by the new cell state instead of the old one."""

    class Cell(torch.nn.LSTMCell):
        def forward(self, x, h, c):
            return super().forward(x, (h, c))

    def forward(x, h, c, wi, wh, bi, bh):
        i, f, u, o = np.split(x @ wi.T + bi + h @ wh.T + bh, 4, axis=1)
        i, f, u, o = _sigmoid(i), _sigmoid(f), np.tanh(u), _sigmoid(o)
        c = f * c + i * u
        return (o * np.tanh(c), c), (x, h, c, wi, wh, i, f, u, o)

    def backward(upstream, cache):
        dh, dc = upstream
        x, h, c, wi, wh, i, f, u, o = cache
        t = np.tanh(c)
        dc = dc + dh * o * (1 - t * t)
        di, df = dc * u * i * (1 - i), dc * c * f * (1 - f)
        dz = np.hstack([di, df, dc * i * (1 - u * u), dh * t * o * (1 - o)])
        return dz @ wi, dz @ wh, dc * f, dz.T @ x, dz.T @ h, dz.sum(0), dz.sum(0)

    return op(forward, backward, like=Cell(3, 4), shapes="(n,3),(n,4),(n,4)->(n,4),(n,4)")
