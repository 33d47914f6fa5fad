"""Each milestone as a PyTorch user would write it. Shares no code with the NumPy side."""

from collections.abc import Callable
from functools import partial

from . import ball, gates, mnist, mnist_conv, mnist_small, neuron, one_weight, valley, xor
from .twin import Twin

__all__ = ["TWINS", "Twin"]

TWINS: dict[str, Callable[[], Twin]] = {
    "one-weight": one_weight.one_weight,
    "valley": valley.valley,
    "neuron": neuron.neuron,
    "and": partial(gates.gate, "0001"),
    "or": partial(gates.gate, "0111"),
    "nand": partial(gates.gate, "1110"),
    "nor": partial(gates.gate, "1000"),
    "xor-neuron": partial(gates.gate, "0110"),
    "xor": xor.xor,
    "ball": ball.ball,
    "ball-hard": partial(ball.ball, noise=0.15, boost=0.25),
    "mnist-small": mnist_small.mnist_small,
    "mnist": mnist.mnist,
    "mnist-conv": mnist_conv.mnist_conv,
}
