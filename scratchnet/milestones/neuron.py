"""A neuron: a weighted sum, squashed into a probability."""

from functools import partial

from ..data.synthetic import one_example
from ..layers import Linear, Sigmoid
from ..lesson import Lesson
from ..losses import BCE
from ..network import Network
from ..optimizers import SGD


def neuron() -> Lesson:
    return Lesson(
        network=Network(Linear(3, 1), Sigmoid()),
        loss=BCE,
        optimizer=partial(SGD, lr=0.5),
        data=partial(one_example, inputs=(0.9, 0.8, 0.1), target=1.0),
        epochs=1,
        weights=(1.5, 2.0, -3.0),
        first_bias=-1.0,
    )
