"""The valley (w - 3)² + 1: the squared error of w x at x = 1, lifted by 1."""

from functools import partial

from ..data.synthetic import one_example
from ..layers import Linear
from ..lesson import Lesson
from ..losses import MSE
from ..network import Network
from ..optimizers import SGD


def valley() -> Lesson:
    return Lesson(
        network=Network(Linear(1, 1, bias=False)),
        loss=MSE,
        optimizer=partial(SGD, lr=0.1),
        data=partial(one_example, inputs=(1.0,), target=3.0),
        loss_offset=1.0,
        epochs=15,
        weights=(-2.0,),
    )
