"""The twin of scratchnet/milestones/mnist_conv.py."""

from functools import partial

from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import digit_images
from .twin import Twin


def mnist_conv() -> Twin:
    return Twin(
        model=nn.Sequential(
            nn.Conv2d(1, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(512, 10),
        ),
        loss=F.cross_entropy,
        optimizer=partial(SGD, lr=0.05, momentum=0.9, weight_decay=5e-4),
        data=digit_images,
        cosine=True,
    )
