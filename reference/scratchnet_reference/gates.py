"""The twin of scratchnet/milestones/gates.py."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD

from .data import truth_table
from .twin import Twin


def gate(table: str) -> Twin:
    return Twin(
        model=nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()),
        loss=F.mse_loss,
        optimizer=partial(SGD, lr=0.5),
        data=partial(truth_table, table=table),
    )


class Step(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        # The product keeps the result in the graph, with a slope of zero.
        return (z > 0).to(z.dtype) + 0 * z


class Perceptron(Twin):
    """The perceptron rule has no autograd form, so it is written out with torch tensors."""

    @torch.no_grad()
    def backward(self, x: Tensor, target: Tensor) -> Tensor:
        prediction = self.model(x)
        error = prediction - target
        for name, parameter in self.model.named_parameters():
            parameter.grad = error.T @ x / len(x) if name.endswith("weight") else error.mean(0)
        return self.loss(prediction, target)
