"""Recurrent layers: faulty samples."""

import numpy as np

from examples import lstm_cell

from ..registry import faulty
from .parts import gru_like, lstm_like, lstm_sequence, rnn, rnn_backward, rnn_op


@faulty("missing-term")
def rnn_input_gradient_not_through_time():
    """The weights' gradients are right, but each input hears only from its own step's output."""

    def backward(g, cache):
        _, states, w, _ = cache
        dxs = (g * (1 - np.stack(states[1:]) ** 2)) @ w
        return dxs, *rnn_backward(g, cache)[1:]

    return rnn(backward)


@faulty("transpose")
def rnn_recurrent_weight_transposed():
    """The gradient goes back through the square recurrent matrix the wrong way round."""
    return rnn(lambda g, cache: rnn_backward(g, cache, lambda dz, u: dz @ u.T))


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


@faulty("missing-term", "other")
def gru_backward_skips_the_reset_gate():
    """The candidate's gradient reaches the hidden side without being multiplied by r."""
    return gru_like(lambda g, r: g)


@faulty("missing-term", "other")
def lstm_cell_gradient_skips_the_forget_gate():
    """The cell gradient passes to the step before without being gated."""
    return lstm_sequence(lambda dc, forget: dc)


@faulty("missing-term")
def rnn_inputs_see_only_their_step():
    """The weights' gradients run through time, and the inputs' do not."""
    return rnn_op(carry_into_inputs=False)
