"""One training step: forward, loss, backward, update. Every command and check runs this code."""

from typing import Any

import numpy as np

from .errors import require
from .losses import LOSSES
from .network import Network
from .ops import Array
from .optimizers import OPTIMIZERS, cosine_decay
from .recipe import Recipe

# The optimiser takes the parameters in pieces small enough to stay in the processor's cache.
PIECE = 65_536


def build_network(
    recipe: Recipe, inputs: int, outputs: int, copies: tuple[int, ...] = ()
) -> Network:
    sizes = (inputs, *recipe.hidden, outputs)
    return Network(
        sizes, recipe.activation, recipe.output, bias=recipe.bias, dtype=recipe.dtype, copies=copies
    )


def initialise(network: Network, recipe: Recipe, rng: np.random.Generator) -> None:
    """Random weights, so that the neurons of a layer do not all learn the same thing."""
    for name, weight in network.parameters.items():
        if name.endswith("weight"):
            outs, ins = weight.shape
            weight[...] = rng.normal(0, recipe.spread or np.sqrt(2 / ins), (ins, outs)).T
    if recipe.weights is not None:
        require(
            network.sizes == (len(recipe.weights), 1),
            f"{len(recipe.weights)} weights set by hand need a single neuron with as many inputs; "
            f"this network is {'-'.join(map(str, network.sizes))}",
        )
        network.parameters["0.weight"][...] = recipe.weights
    if recipe.first_bias is not None:
        require(recipe.bias and not recipe.hidden, "only a single layer with a bias can take one")
        network.parameters["0.bias"][...] = recipe.first_bias


class Learner:
    """A network with its loss and optimiser, for a run of `steps` updates."""

    def __init__(self, network: Network, recipe: Recipe, steps: int) -> None:
        self.network, self.recipe, self.steps = network, recipe, steps
        self.loss = LOSSES[recipe.loss]
        cuts = range(PIECE, network.flat.size, PIECE)
        self.optimizer = OPTIMIZERS[recipe.optimizer](np.split(network.flat, cuts), **recipe.hyper)
        self.gradient_pieces = np.split(network.flat_gradient, cuts)
        self.signals: list[Array] = []  # dL/d(each layer's output), from the latest pass

    def differentiate(self, x: Array, target: Array) -> Any:
        """Return the loss, and leave its gradients in the network."""
        output, caches = self.network.forward(x)
        loss, loss_cache = self.loss.forward(output, target)
        if self.recipe.rule == "perceptron":
            # The step has no slope, so the error goes straight to the weights: w += lr (t - y) x.
            self.signals = [loss_cache.error / x.shape[-2]]
            self.network.backward(self.signals[0], caches[:1])
        else:
            upstream = self.loss.backward(self.recipe.descended_share, loss_cache)
            self.signals = self.network.backward(upstream, caches)
        return loss + self.recipe.loss_offset

    def step(self, x: Array, target: Array) -> Any:
        """Return the loss from before the update."""
        loss = self.differentiate(x, target)
        if self.recipe.schedule == "cosine":
            self.optimizer.lr = cosine_decay(self.recipe.lr, self.optimizer.steps, self.steps)
        self.optimizer.step(self.gradient_pieces)
        return loss
