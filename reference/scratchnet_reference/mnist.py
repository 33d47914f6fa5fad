"""The twin of scratchnet/milestones/mnist.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import digit_rows
from .twin import Twin


def mnist() -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
        loss=F.cross_entropy,
        optimizer=partial(SGD, lr=0.15, momentum=0.9, weight_decay=1e-4),
        data=digit_rows,
        cosine=True,
    )
