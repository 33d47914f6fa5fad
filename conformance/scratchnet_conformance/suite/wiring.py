"""scratchnet's ops, optimisers and training step, in the forms that the public checks take."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pytest

from scratchnet.data.examples import Batch, Data
from scratchnet.learner import Learner, build_network
from scratchnet.losses import LOSSES
from scratchnet.milestones import MILESTONES
from scratchnet.network import Network
from scratchnet.ops import ACTIVATIONS, LINEAR, Array, Op, linear_input_gradient
from scratchnet.training import Run

stage = pytest.mark.scratchnet_stage
needs_torch = pytest.mark.scratchnet_needs_torch


def identity(x: Any) -> Any:
    return x.clone()


def step(x: Any) -> Any:
    return x.sign().relu()


# An op or loss that has no twin here fails by its missing key.
TWINS: dict[str, dict[str, Any]] = {
    "linear": {"like": "linear"},
    "linear-without-bias": {"like": "linear", "shapes": "(n,i),(o,i)"},
    "identity": {"like": identity, "shapes": "(n,f)"},
    "step": {"like": step, "shapes": "(n,f)"},
    "sigmoid": {"like": "sigmoid"},
    "tanh": {"like": "tanh"},
    "relu": {"like": "relu"},
    "softmax": {"like": "softmax"},
    "log-softmax": {"like": "log_softmax"},
    "mse": {"like": "mse_loss"},
    "bce": {"like": "binary_cross_entropy"},
    "bce-logits": {"like": "binary_cross_entropy_with_logits"},
    "cross-entropy": {"like": "cross_entropy"},
}
OURS: dict[str, Op] = {"linear": LINEAR, "linear-without-bias": LINEAR, **ACTIVATIONS, **LOSSES}


def milestone(name: str, *rest: str) -> Any:
    return pytest.param(name, *rest, marks=pytest.mark.scratchnet_milestone(name=name))


def data_of(name: str, images: Data) -> dict[str, Any]:
    return {"data": images} if MILESTONES[name].source == "images" else {}


def as_maker(kind: Any) -> Any:
    def make(params: list[Array], **hyper: Any) -> Any:
        optimizer = kind(params, **hyper)

        def step(grads: list[Array], lr: float) -> None:
            optimizer.lr = lr
            optimizer.step(grads)

        return step

    vars(make)["__signature__"] = inspect.signature(kind)
    return make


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
