"""Digits at 98%: a wider layer of ReLUs, with momentum and weight decay."""

from functools import partial

from ..data.digits import digit_rows
from ..layers import Linear, ReLU
from ..lesson import Lesson
from ..losses import CROSS_ENTROPY
from ..network import Network
from ..optimizers import SGD


def mnist() -> Lesson:
    return Lesson(
        network=Network(Linear(784, 128), ReLU(), Linear(128, 10), dtype="float32"),
        loss=CROSS_ENTROPY,
        optimizer=partial(SGD, lr=0.15, momentum=0.9, weight_decay=1e-4),
        data=digit_rows,
        cosine=True,
        epochs=15,
        batch_size=64,
    )
