"""One step of an LSTM in NumPy, checked against torch.nn.LSTMCell.

    i, f, g, o = the four quarters of  x W_ihᵀ + b_ih + h W_hhᵀ + b_hh
    c' = σ(f) c + σ(i) tanh(g)
    h' = σ(o) tanh(c')

Run it with `python examples/lstm_cell.py`. Then change a line of `backward` and run it again.
"""

import numpy as np


def sigmoid(z):
    e = np.exp(-np.abs(z))  # The exponent is never positive, so this cannot overflow.
    return np.where(z >= 0, 1, e) / (1 + e)


def forward(x, h, c, weight_ih, weight_hh, bias_ih, bias_hh):
    """Take the inputs, then the parameters in the order of `named_parameters()`."""
    z = x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh
    z_i, z_f, z_g, z_o = np.split(z, 4, axis=1)
    i, f, g, o = sigmoid(z_i), sigmoid(z_f), np.tanh(z_g), sigmoid(z_o)
    c_next = f * c + i * g
    squashed = np.tanh(c_next)
    h_next = o * squashed
    return (h_next, c_next), (x, h, c, weight_ih, weight_hh, i, f, g, o, squashed)


def backward(upstream, cache):
    """Take a gradient for each output, and return one for each argument of `forward`."""
    dh_next, dc_next = upstream
    x, h, c, weight_ih, weight_hh, i, f, g, o, squashed = cache

    # The new cell state is used twice: as an output, and inside h'. The two gradients add.
    dcell = dc_next + dh_next * o * (1 - squashed**2)

    # Each gate gets the gradient of its product, times the other factor, times its own slope.
    dz_i = dcell * g * i * (1 - i)
    dz_f = dcell * c * f * (1 - f)
    dz_g = dcell * i * (1 - g**2)
    dz_o = dh_next * squashed * o * (1 - o)
    dz = np.concatenate([dz_i, dz_f, dz_g, dz_o], axis=1)

    dx, dh, dc = dz @ weight_ih, dz @ weight_hh, dcell * f
    dbias = dz.sum(axis=0)  # The two biases are only ever added, so their gradients are equal.
    return dx, dh, dc, dz.T @ x, dz.T @ h, dbias, dbias.copy()


if __name__ == "__main__":
    import torch

    from scratchnet_conformance import check_op

    torch.manual_seed(0)
    module = torch.nn.LSTMCell(input_size=3, hidden_size=5)
    print(check_op(forward, backward, like=module, shapes="(n,3),(n,5),(n,5)"))
