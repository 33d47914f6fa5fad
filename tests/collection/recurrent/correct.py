"""Recurrent layers: correct samples."""

from examples import lstm_cell

from ..registry import correct
from .parts import gru_like, lstm_like, lstm_sequence, rnn, rnn_backward, rnn_op


@correct
def rnn_through_time():
    """A tanh RNN that returns the state of every step."""
    return rnn(lambda g, cache: rnn_backward(g, cache))


@correct
def lstm():
    """The LSTM cell of the examples."""
    return lstm_like(lstm_cell.backward)


@correct
def lstm_float32():
    """The same in single precision."""
    return lstm_like(lstm_cell.backward, dtype="float32")


@correct
def gru():
    """The reset gate multiplies the hidden state's product, bias included, as in torch."""
    return gru_like(lambda g, r: g * r)


@correct
def lstm_with_one_joined_matrix():
    """A whole sequence, with the input and state joined and the two biases added first."""
    return lstm_sequence(lambda dc, forget: dc * forget)


@correct
def rnn_three_steps():
    """Backpropagation through three time steps."""
    return rnn_op(carry_into_inputs=True)
