"""Is there a bright disc in this 8 × 8 patch? The first network to be tested on new data."""

from functools import partial

from ..data.synthetic import ball_patches
from ..layers import Linear, ReLU, Sigmoid
from ..lesson import Lesson
from ..losses import BCE
from ..network import Network
from ..optimizers import SGD


def ball(noise: float = 0.08, boost: float = 0.5) -> Lesson:
    return Lesson(
        network=Network(Linear(64, 8), ReLU(), Linear(8, 1), Sigmoid()),
        loss=BCE,
        optimizer=partial(SGD, lr=0.5),
        data=partial(ball_patches, noise=noise, boost=boost),
        epochs=300,
        spread=0.3,
    )
