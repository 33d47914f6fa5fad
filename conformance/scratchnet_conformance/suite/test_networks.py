"""Networks of drawn depth, widths, activations and loss: whole, and layer by layer."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest

from scratchnet.learner import Learner, build_network, initialise
from scratchnet.losses import LOSSES
from scratchnet.network import Network
from scratchnet.ops import ACTIVATIONS, Array
from scratchnet.recipe import Recipe
from scratchnet_conformance import Mismatch, check_op, settings
from scratchnet_conformance.search import Space, hypothesize
from scratchnet_conformance.verdict import DECISIVE_EXAMPLES

from .test_ops import TWINS
from .wiring import needs_torch, stage

WIDTHS = (1, 2, 3, 5, 9, 40)
SPACE: Space = {
    "depth": (0, 1, 2, 3, 4),
    **{f"width {index}": WIDTHS for index in range(6)},
    "activation": [name for name in ACTIVATIONS if name != "step"],
    "loss": list(LOSSES),
    "batch": (1, 2, 7),
    "regime": ("ordinary",),
}


def _drawn(draw: dict[str, Any], dtype: str) -> tuple[Learner, Array, Array]:
    inputs, *hidden, outputs = (draw[f"width {i}"] for i in range(draw["depth"] + 2))
    recipe = Recipe(tuple(hidden), draw["activation"], draw["loss"], dtype=dtype)
    network, rng = build_network(recipe, inputs, outputs), np.random.default_rng(draw["seed"])
    initialise(network, recipe, rng)
    network.flat += rng.normal(0, 0.1, network.flat.shape)
    x = rng.standard_normal((draw["batch"], inputs)).astype(dtype)
    target: Array = rng.random((len(x), outputs)).astype(dtype)
    if recipe.loss == "cross-entropy":
        target = rng.integers(outputs, size=len(x))
    return Learner(network, recipe, 1), x, target


def _decided(check: Callable[..., object], *args: Any, **keywords: Any) -> bool:
    """A fault fails at once. Depth or saturation may leave one drawn example undecided."""
    try:
        check(*args, **keywords)
    except Mismatch as mismatch:
        if mismatch.report.verdict != "undecided":
            raise
        return False
    return True


def _each_network(check: Callable[[Learner, Array, Array], Iterator[bool]], dtype: str) -> None:
    decided: list[bool] = []

    def attempt(draw: dict[str, Any]) -> bool:
        decided.extend(check(*_drawn(draw, dtype)))
        return True

    count = max(12, 4 * settings.PROFILES[settings.current.profile].training_runs)
    hypothesize(SPACE, count, settings.current.seed or 0, attempt)
    if sum(decided) < DECISIVE_EXAMPLES:
        pytest.fail(f"only {sum(decided)} of {len(decided)} drawn examples could be decided")


def _whole(learner: Learner, x: Array, target: Array) -> Iterator[bool]:
    import torch

    from scratchnet_conformance import check_training
    from scratchnet_reference import custom

    network: Network = learner.network
    model = custom.stack(network.sizes, network.activation, network.output).double()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in network.parameters.items()})

    def train(params: dict[str, Array], batches: Any) -> Any:
        network.load(params)
        for batch in batches:
            yield learner.step(*batch), network.parameters, network.gradients

    yield _decided(
        check_training,
        train,
        like=model,
        loss=custom.LOSSES[learner.recipe.loss],
        optimizer=lambda params: torch.optim.SGD(params, lr=learner.recipe.lr),
        batches=[(x, target)],
        dtype=learner.recipe.dtype,
    )


def _by_layer(learner: Learner, x: Array, target: Array) -> Iterator[bool]:
    """Each layer from the inputs that the network gave it, so that depth loosens nothing."""
    learner.differentiate(x, target)
    for layer, upstream in zip(learner.network.layers, learner.signals):
        example = dict(zip(("x", "weight", "bias"), (x, *layer.parameters)), upstream=upstream)
        yield _decided(check_op, *layer.op, **TWINS[layer.name], example=example, dtype=x.dtype)
        x = layer.op.forward(x, *layer.parameters)[0]


@stage(name="networks")
@needs_torch
def test_whole_networks(dtype: str) -> None:
    _each_network(_whole, dtype)


@stage(name="networks")
@needs_torch
def test_layer_by_layer(dtype: str) -> None:
    _each_network(_by_layer, dtype)
