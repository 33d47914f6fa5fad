"""The twin of scratchnet/milestones/ball.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import ball_patches
from .twin import Twin


def ball(noise: float = 0.08, boost: float = 0.5) -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid()),
        loss=F.binary_cross_entropy,
        optimizer=partial(SGD, lr=0.5),
        data=partial(ball_patches, noise=noise, boost=boost),
    )
