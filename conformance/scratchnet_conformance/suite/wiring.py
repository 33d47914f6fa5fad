"""scratchnet's networks and training step, in the forms that the public checks take."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pytest

from scratchnet.data.examples import Batch
from scratchnet.learner import Learner, build_network
from scratchnet.network import Network
from scratchnet.ops import Array, Op, linear_input_gradient
from scratchnet.training import Run

stage = pytest.mark.scratchnet_stage
needs_torch = pytest.mark.scratchnet_needs_torch


def as_op(network: Network) -> Op:
    def forward(x: Array, *parameters: Array) -> Any:
        network.load(dict(zip(network.parameters, parameters)))
        return network.forward(x)

    def backward(upstream: Array, caches: Any) -> Any:
        signals = network.backward(upstream, caches)
        return linear_input_gradient(signals[0], caches[0]), *network.gradients.values()

    return Op(forward, backward)


def as_loop(run: Run) -> Callable[..., Iterator[Any]]:
    def train(params: dict[str, Array], batches: list[Batch], lr: float = run.recipe.lr) -> Any:
        recipe = replace(run.recipe, lr=lr)
        network = build_network(recipe, run.data.inputs, run.data.outputs)
        network.load(params)
        learner = Learner(network, recipe, len(batches))
        for x, target in batches:
            yield learner.step(x, target), network.parameters, network.gradients

    return train
