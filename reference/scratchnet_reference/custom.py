"""A twin for any choice of sizes, activations, loss and optimiser."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn, optim
from torch.nn import functional as F

from .gates import Perceptron, Step
from .twin import Twin

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "step": Step,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "softmax": partial(nn.Softmax, dim=-1),
    "log-softmax": partial(nn.LogSoftmax, dim=-1),
}
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "bce": F.binary_cross_entropy,
    "bce-logits": F.binary_cross_entropy_with_logits,
    "cross-entropy": F.cross_entropy,
}
OPTIMIZERS = {"sgd": optim.SGD, "adam": optim.Adam, "adamw": optim.AdamW}


def stack(sizes: Sequence[int], activation: str, output: str, bias: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for ins, outs in pairwise(sizes):
        layers += [nn.Linear(ins, outs, bias), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1], ACTIVATIONS[output]())


def filters(channels: Sequence[int], kernel: int, activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for ins, outs in pairwise(channels):
        layers += [nn.Conv2d(ins, outs, kernel), ACTIVATIONS[activation](), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten())


def custom(
    model: nn.Module,
    loss: str,
    optimizer: str,
    *,
    perceptron: bool = False,
    cosine: bool = False,
    descended_share: float = 1.0,
    loss_offset: float = 0.0,
    **hyper: Any,
) -> Twin:
    def lifted(output: Tensor, target: Tensor) -> Tensor:
        return LOSSES[loss](output, target) + loss_offset

    return (Perceptron if perceptron else Twin)(
        model,
        lifted if loss_offset else LOSSES[loss],
        partial(OPTIMIZERS[optimizer], **hyper),
        cosine=cosine,
        descended_share=descended_share,
    )
