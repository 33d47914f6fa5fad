"""XOR. No one line splits it, so two hidden neurons draw two."""

from functools import partial

from ..data.synthetic import truth_table
from ..layers import Linear, Sigmoid
from ..lesson import Lesson
from ..losses import MSE
from ..network import Network
from ..optimizers import SGD


def xor() -> Lesson:
    return Lesson(
        network=Network(Linear(2, 2), Sigmoid(), Linear(2, 1), Sigmoid()),
        loss=MSE,
        optimizer=partial(SGD, lr=13.0),
        data=partial(truth_table, table="0110"),
        epochs=10_000,
        spread=0.3,
    )
