"""One weight. The prediction is w x, and the delta rule descends half the squared error."""

from functools import partial

from ..data.synthetic import one_example
from ..layers import Linear
from ..lesson import Lesson
from ..losses import MSE
from ..network import Network
from ..optimizers import SGD


def one_weight() -> Lesson:
    return Lesson(
        network=Network(Linear(1, 1, bias=False)),
        loss=MSE,
        optimizer=partial(SGD, lr=0.01),
        data=partial(one_example, inputs=(2.0,), target=1.0),
        descended_share=0.5,
        epochs=50,
        weights=(0.1,),
    )
