"""A lesson as flat options, any of which a command or a caller may change."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..losses import LOSSES
from ..ops import ACTIVATIONS
from ..optimizers import OPTIMIZERS
from ..plumbing.errors import require, require_known, require_type

MAX_DEPTH = 100
CHOICES = {
    "activation": tuple(ACTIVATIONS),
    "loss": tuple(LOSSES),
    "rule": ("backprop", "perceptron"),
    "optimizer": tuple(OPTIMIZERS),
    "schedule": ("constant", "cosine"),
    "dtype": ("float32", "float64"),
}


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...] = ()
    activation: str = "sigmoid"
    loss: str = "mse"
    rule: str = "backprop"
    optimizer: str = "sgd"
    lr: float = 0.5
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float | None = None  # None: the optimiser's own default
    schedule: str = "constant"
    epochs: int = 1000
    batch_size: int | None = None  # None: all examples at once
    seed: int = 0
    dtype: str = "float64"
    regression: bool = False  # leave the output unsquashed
    bias: bool = True
    spread: float | None = None  # of the first weights; None: √(2 / inputs), He's rule
    weights: tuple[float, ...] | None = None  # a single neuron's first weights, set by hand
    first_bias: float | None = None
    descended_share: float = 1.0  # the delta rule descends half the squared error
    loss_offset: float = 0.0
    kernel: int | None = None  # makes each hidden layer so many filters of this side, then a pool

    def __post_init__(self) -> None:
        require_type(self.hidden, (tuple, list), "hidden takes a tuple of widths, such as (4,)")
        require_type(self.bias, bool, "bias is True or False; first_bias takes the number")
        for field in ("lr", "momentum", "weight_decay", "spread", "first_bias"):
            require_type(getattr(self, field) or 0, Real, f"{field} takes a number")
        for field, choices in CHOICES.items():
            require_known(getattr(self, field), choices, field)
        require(0 < self.lr < math.inf, f"the rate must be a positive number, not {self.lr}")
        require(0 <= self.momentum < 1, f"momentum must be in [0, 1), not {self.momentum}")
        decay = self.weight_decay or 0.0
        require(0 <= decay < math.inf, f"weight decay must be 0 or more, not {decay}")
        require(len(self.hidden) <= MAX_DEPTH, f"more than {MAX_DEPTH} hidden layers")
        counts = [("a hidden width", width, 1) for width in self.hidden]
        counts += [("epochs", self.epochs, 0), ("the seed", self.seed, 0)]
        counts += [] if self.batch_size is None else [("the batch size", self.batch_size, 1)]
        counts += [] if self.kernel is None else [("the kernel", self.kernel, 1)]
        for what, count, least in counts:
            require(
                isinstance(count, Integral) and count >= least,
                f"{what} must be a whole number of {least} or more, not {count}",
            )
        by_hand = (*(self.weights or ()), self.first_bias or 0.0)
        require(all(map(math.isfinite, by_hand)), f"weights and bias must be finite: {by_hand}")
        require(
            self.optimizer == "sgd" or not (self.momentum or self.nesterov),
            f"momentum and Nesterov belong to sgd, not to {self.optimizer}",
        )
        require(self.hidden or not self.kernel, "with a kernel, hidden says how many filters")
        require(
            not (self.kernel and "softmax" in self.activation),
            f"{self.activation} runs along rows of features, and does not go between filters",
        )
        require(self.momentum or not self.nesterov, "Nesterov needs a momentum above 0")
        require(
            self.rule == "backprop" or not (self.hidden or self.regression),
            "the perceptron rule trains one layer of step neurons: no hidden layer, no regression",
        )
        require(
            self.loss == "mse" or not (self.regression or self.rule == "perceptron"),
            f"regression and the perceptron rule go with the mse loss, not {self.loss}",
        )

    @property
    def output(self) -> str:
        """The activation after the last linear layer."""
        if self.rule == "perceptron":
            return "step"
        return "sigmoid" if self.loss in ("mse", "bce") and not self.regression else "identity"

    @property
    def takes_labels(self) -> bool:
        return self.loss == "cross-entropy"

    @property
    def hyper(self) -> dict[str, Any]:
        """The optimiser's arguments, under torch's names."""
        hyper: dict[str, Any] = {"lr": self.lr}
        if self.momentum:
            hyper.update(momentum=self.momentum, nesterov=self.nesterov)
        if self.weight_decay is not None:
            hyper.update(weight_decay=self.weight_decay)
        return hyper
