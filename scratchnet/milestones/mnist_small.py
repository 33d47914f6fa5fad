"""Digits, by the classic small network: two layers of 16 sigmoids, fed in mini-batches."""

from functools import partial

from ..data.digits import digit_rows
from ..layers import Linear, Sigmoid
from ..lesson import Lesson
from ..losses import CROSS_ENTROPY
from ..network import Network
from ..optimizers import SGD


def mnist_small() -> Lesson:
    return Lesson(
        network=Network(
            Linear(784, 16), Sigmoid(), Linear(16, 16), Sigmoid(), Linear(16, 10), dtype="float32"
        ),
        loss=CROSS_ENTROPY,
        optimizer=partial(SGD, lr=0.3),
        data=digit_rows,
        cosine=True,
        epochs=30,
        batch_size=32,
    )
