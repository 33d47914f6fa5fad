"""The twin of scratchnet/milestones/xor.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import truth_table
from .twin import Twin


def xor() -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.Linear(2, 1), nn.Sigmoid()),
        loss=F.mse_loss,
        optimizer=partial(SGD, lr=13.0),
        data=partial(truth_table, table="0110"),
    )
