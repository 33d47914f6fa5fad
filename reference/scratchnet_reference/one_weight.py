"""The twin of scratchnet/milestones/one_weight.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import one_example
from .twin import Twin


def one_weight() -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(1, 1, bias=False)),
        loss=F.mse_loss,
        optimizer=partial(SGD, lr=0.01),
        data=partial(one_example, inputs=(2.0,), target=1.0),
        descended_share=0.5,
    )
