"""Digits at 99%: small filters that slide over the image, and so find a stroke anywhere."""

from functools import partial

from ..data.digits import digit_images
from ..layers import Conv2d, Flatten, Linear, MaxPool2d, ReLU
from ..lesson import Lesson
from ..losses import CROSS_ENTROPY
from ..network import Network
from ..optimizers import SGD


def mnist_conv() -> Lesson:
    return Lesson(
        network=Network(
            Conv2d(1, 16, 5),
            ReLU(),
            MaxPool2d(2),
            Conv2d(16, 32, 5),
            ReLU(),
            MaxPool2d(2),
            Flatten(),
            Linear(512, 10),
            dtype="float32",
        ),
        loss=CROSS_ENTROPY,
        optimizer=partial(SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
        data=digit_images,
        cosine=True,
        epochs=5,
        batch_size=64,
    )
