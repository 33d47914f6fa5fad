"""Each milestone as a PyTorch user would write it. Shares no code with the NumPy side."""

from collections.abc import Callable

from . import networks, neurons
from .twin import Twin

__all__ = ["TWINS", "Twin"]

TWINS: dict[str, Callable[..., Twin]] = {
    "one-weight": neurons.one_weight,
    "valley": neurons.valley,
    "neuron": neurons.neuron,
    **dict.fromkeys(("and", "or", "nand", "nor", "xor-neuron"), neurons.gate),
    "xor": networks.xor,
    "ball": networks.ball,
    "ball-hard": networks.ball,
    "mnist-small": networks.mnist_small,
    "mnist": networks.mnist,
}
