"""What every milestone is made of, and the one loop that trains it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .data.examples import Batch, Data
from .network import Network
from .ops import Array, Op
from .optimizers import cosine_decay
from .plumbing.errors import require

FILTER_BIAS = 0.01  # at 0, every ReLU over blank paper would start right on its kink


@dataclass
class Lesson:
    network: Network
    loss: Op
    optimizer: partial[Any]  # still to be given the parameters
    data: Callable[..., Data]
    epochs: int = 1000
    batch_size: int | None = None  # None: all examples at once
    cosine: bool = False  # the rate falls towards 0 along half a cosine
    descended_share: float = 1.0  # the delta rule descends half of the loss that it reports
    loss_offset: float = 0.0
    spread: float | None = None  # of the first weights; None: √(2 / inputs), He's rule
    weights: tuple[float, ...] | None = None  # a single neuron's first weights, set by hand
    first_bias: float | None = None

    def backward(self, x: Array, target: Array) -> Any:
        """Leave the gradients in the network and return the loss."""
        output, caches = self.network.forward(x)
        loss, cache = self.loss.forward(output, target)
        self.network.backward(self.loss.backward(self.descended_share, cache), caches)
        return loss + self.loss_offset

    def train(self, batches: Iterable[Batch], steps: int) -> Iterator[Any]:
        """Yield each batch's loss, from before its update."""
        parameters, gradients = self.network.pieces()
        optimizer = self.optimizer(parameters)
        first_rate = optimizer.lr
        for step, (x, target) in enumerate(batches):
            loss = self.backward(x, target)
            optimizer.step(gradients)
            if self.cosine:
                optimizer.lr = cosine_decay(first_rate, step + 1, steps)
            yield loss

    def initialise(self, rng: np.random.Generator) -> None:
        """Random weights, so that the neurons of a layer do not all learn the same thing."""
        network = self.network
        for name, weight in network.parameters.items():
            if name.endswith("weight"):
                spread = self.spread or np.sqrt(2 / weight[0].size)
                weight[...] = rng.normal(0, spread, weight.shape[::-1]).T
        for layer in network.layers:
            if layer.name == "conv2d":
                layer.parameters[1][...] = FILTER_BIAS
        if self.weights is not None:
            require(
                network.sizes == (len(self.weights), 1),
                f"{len(self.weights)} weights set by hand need a single neuron with as many inputs"
                f"; this network is {'-'.join(map(str, network.sizes))}",
            )
            network.parameters["0.weight"][...] = self.weights
        if self.first_bias is not None:
            single = [*network.parameters] == ["0.weight", "0.bias"]
            require(single, "only a single layer with a bias can take one")
            network.parameters["0.bias"][...] = self.first_bias
