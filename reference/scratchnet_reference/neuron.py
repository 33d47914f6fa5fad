"""The twin of scratchnet/milestones/neuron.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import one_example
from .twin import Twin


def neuron() -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()),
        loss=F.binary_cross_entropy,
        optimizer=partial(SGD, lr=0.5),
        data=partial(one_example, inputs=(0.9, 0.8, 0.1), target=1.0),
    )
