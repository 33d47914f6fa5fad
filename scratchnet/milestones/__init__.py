"""The milestones in order, a file each. Their twins are in reference/, under the same names."""

from collections.abc import Callable
from functools import partial

from ..lesson import Lesson
from . import ball, gates, mnist, mnist_conv, mnist_small, neuron, one_weight, valley, xor

TABLES = {"and": "0001", "or": "0111", "nand": "1110", "nor": "1000", "xor-neuron": "0110"}
MILESTONES: dict[str, Callable[[], Lesson]] = {
    "one-weight": one_weight.one_weight,
    "valley": valley.valley,
    "neuron": neuron.neuron,
    **{name: partial(gates.gate, table) for name, table in TABLES.items()},
    "xor": xor.xor,
    "ball": ball.ball,
    "ball-hard": partial(ball.ball, noise=0.15, boost=0.25),
    "mnist-small": mnist_small.mnist_small,
    "mnist": mnist.mnist,
    "mnist-conv": mnist_conv.mnist_conv,
}
