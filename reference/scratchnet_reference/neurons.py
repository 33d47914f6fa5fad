"""The milestones of one neuron or less."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD

from .twin import Twin


def one_weight(lr: float = 0.01) -> Twin:
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    return Twin(model, F.mse_loss, partial(SGD, lr=lr), descended_share=0.5)


def valley(lr: float = 0.1) -> Twin:
    """At x = 1 and target 3 the loss is (w - 3)² + 1."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    return Twin(model, lambda y, target: F.mse_loss(y, target) + 1, partial(SGD, lr=lr))


def neuron(lr: float = 0.5) -> Twin:
    model = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
    return Twin(model, F.binary_cross_entropy, partial(SGD, lr=lr))


def gate(lr: float = 0.5) -> Twin:
    """AND, OR, NAND, NOR and the attempt at XOR differ only in their targets."""
    model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
    return Twin(model, F.mse_loss, partial(SGD, lr=lr))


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
