"""The twin of scratchnet/milestones/mnist_small.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import digit_rows
from .twin import Twin


def mnist_small() -> Twin:
    return Twin(
        model=nn.Sequential(
            nn.Linear(784, 16), nn.Sigmoid(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 10)
        ),
        loss=F.cross_entropy,
        optimizer=partial(SGD, lr=0.3),
        data=digit_rows,
        cosine=True,
    )
