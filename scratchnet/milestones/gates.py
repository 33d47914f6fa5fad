"""The gates. One neuron draws one line, and only the truth table differs from gate to gate."""

from functools import partial
from typing import Any

from ..data.synthetic import truth_table
from ..layers import Linear, Sigmoid
from ..lesson import Lesson
from ..losses import MSE
from ..network import Network
from ..ops import Array
from ..optimizers import SGD


def gate(table: str) -> Lesson:
    return Lesson(
        network=Network(Linear(2, 1), Sigmoid()),
        loss=MSE,
        optimizer=partial(SGD, lr=0.5),
        data=partial(truth_table, table=table),
        epochs=1000,
        spread=0.3,
    )


class Perceptron(Lesson):
    """A step has no slope, so the error goes straight to the weights: w += lr (t - y) x."""

    def backward(self, x: Array, target: Array) -> Any:
        output, caches = self.network.forward(x)
        loss, cache = self.loss.forward(output, target)
        self.network.backward(cache.error / x.shape[-2], caches[:1])
        return loss + self.loss_offset
