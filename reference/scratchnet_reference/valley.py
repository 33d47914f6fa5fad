"""The twin of scratchnet/milestones/valley.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import one_example
from .twin import Twin


def valley() -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(1, 1, bias=False)),
        loss=lambda y, target: F.mse_loss(y, target) + 1,
        optimizer=partial(SGD, lr=0.1),
        data=partial(one_example, inputs=(1.0,), target=3.0),
    )
