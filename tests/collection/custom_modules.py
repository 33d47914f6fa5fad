"""Ops checked against a torch module: recurrent cells, a transformer block and small networks."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from examples import lstm_cell, transformer_block

from .loop_parts import seeded
from .registry import correct, faulty, op


def lstm_like(backward, **keywords):
    module = seeded(lambda: nn.LSTMCell(3, 5))
    return op(lstm_cell.forward, backward, like=module, shapes="(n,3),(n,5),(n,5)", **keywords)


@correct
def lstm():
    """The LSTM cell of the examples."""
    return lstm_like(lstm_cell.backward)


@correct
def lstm_float32():
    """The same in single precision."""
    return lstm_like(lstm_cell.backward, dtype="float32")


@faulty("ignored-upstream", "missing-term")
def lstm_ignores_the_cell_gradient():
    """Only the gradient of h is used; the one that arrives for c is lost."""
    return lstm_like(lambda g, cache: lstm_cell.backward((g[0], np.zeros_like(g[1])), cache))


@faulty("swapped")
def lstm_state_gradients_swapped():
    """The gradients of h and c, which have one shape, are returned in each other's place."""

    def backward(g, cache):
        dx, dh, dc, *rest = lstm_cell.backward(g, cache)
        return dx, dc, dh, *rest

    return lstm_like(backward)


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


@correct
def gru():
    """The reset gate multiplies the hidden state's product, bias included, as in torch."""
    return gru_like(lambda g, r: g * r)


@faulty("missing-term", "other")
def gru_backward_skips_the_reset_gate():
    """The candidate's gradient reaches the hidden side without being multiplied by r."""
    return gru_like(lambda g, r: g)


def transformer_like(backward):
    heads = transformer_block.HEADS
    module = seeded(lambda: nn.TransformerEncoderLayer(8, heads, 12, dropout=0.0, batch_first=True))
    return op(transformer_block.forward, backward, like=module, shapes="(n,t,8)")


@correct
def transformer():
    """The transformer block of the examples."""
    return transformer_like(transformer_block.backward)


@faulty("factor", "size-factor")
def transformer_backward_forgets_the_scale():
    """The scores are divided by the root of the head size on the way forward only."""

    def backward(g, cache):
        unscaled = (*cache["attention"][:-1], 1.0)
        return transformer_block.backward(g, cache | {"attention": unscaled})

    return transformer_like(backward)


@faulty("mask")
def transformer_backward_forgets_the_relu():
    """The gradient passes through inactive units of the feed-forward part."""
    return transformer_like(lambda g, c: transformer_block.backward(g, c | {"active": True}))


def mlp_like(slope):
    """Linear, tanh, linear; `slope(z, a)` is given the activation's input and output."""

    def forward(x, w1, b1, w2, b2):
        z = np.dot(x, w1.T) + b1
        a = np.tanh(z)
        return np.dot(a, w2.T) + b2, (x, z, a, w1, w2)

    def backward(g, cache):
        x, z, a, w1, w2 = cache
        dz = np.dot(g, w2) * slope(z, a)
        return np.dot(dz, w1), np.dot(dz.T, x), dz.sum(0), np.dot(g.T, a), g.sum(0)

    module = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
    return op(forward, backward, like=module, shapes="(n,4)")


@correct
def mlp():
    """The slope of tanh is factored as (1 - a)(1 + a)."""
    return mlp_like(lambda z, a: (1 - a) * (1 + a))


@faulty("wrong-argument")
def mlp_slope_given_the_input():
    """1 - a² is computed from the activation's input."""
    return mlp_like(lambda z, a: 1 - z * z)


def windows(x):
    """The 3 x 3 patch around each pixel, with zeros beyond the edge."""
    return sliding_window_view(np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), (3, 3), axis=(2, 3))


def conv_net_like(flip):
    """Convolution, ReLU, a mean over the image, linear; `flip` readies the kernel for backward."""

    def forward(x, kernel, bias, weight, out_bias):
        z = np.einsum("nchwij,ocij->nohw", windows(x), kernel) + bias[:, None, None]
        pooled = np.maximum(z, 0).mean(axis=(2, 3))
        return pooled @ weight.T + out_bias, (x, z, pooled, kernel, weight)

    def backward(g, cache):
        x, z, pooled, kernel, weight = cache
        dz = (g @ weight)[:, :, None, None] * (z > 0) / (z.shape[2] * z.shape[3])
        dx = np.einsum("nohwij,ocij->nchw", windows(dz), flip(kernel))
        dkernel = np.einsum("nchwij,nohw->ocij", windows(x), dz)
        return dx, dkernel, dz.sum(axis=(0, 2, 3)), g.T @ pooled, g.sum(axis=0)

    def build():
        features = nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        return nn.Sequential(*features, nn.Flatten(), nn.Linear(3, 4))

    return op(forward, backward, like=seeded(build), shapes="(n,2,h,w)")


@correct
def conv_net():
    """The input's gradient is a convolution with the kernel turned half a circle."""
    return conv_net_like(lambda kernel: kernel[:, :, ::-1, ::-1])


@faulty("transpose", "other")
def conv_net_kernel_transposed_not_flipped():
    """The kernel is transposed for the input's gradient, where it should be turned."""
    return conv_net_like(lambda kernel: kernel.swapaxes(2, 3))
