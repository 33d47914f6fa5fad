"""Networks of drawn depth, widths, activations and loss: whole, and layer by layer."""

from typing import Any

import torch
from hypothesis import given
from hypothesis import strategies as st

from scratchnet import Recipe
from scratchnet.learner import Learner, build_network
from scratchnet_conformance import check_op, check_training, strategies
from scratchnet_reference import custom

from .wiring import TWINS, needs_torch, stage

pytestmark = [stage(name="networks"), needs_torch]


def _drawn(data: st.DataObject, dtype: str) -> tuple[Learner, Any]:
    (inputs, *hidden, outputs), activation, loss, parameters = data.draw(strategies.networks(dtype))
    recipe = Recipe(tuple(hidden), activation, loss, dtype=dtype)
    (network := build_network(recipe, inputs, outputs)).load(parameters)
    batches = data.draw(strategies.batches(inputs, outputs, loss == "cross-entropy", dtype))
    return Learner(network, recipe, len(batches)), batches


@strategies.per_profile(quick=12, ci=30, deep=300)
@given(data=st.data())
def test_whole_networks(dtype: str, data: st.DataObject) -> None:
    learner, batches = _drawn(data, dtype)
    network, recipe = learner.network, learner.recipe
    model = custom.stack(network.sizes, network.activation, network.output).double()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in network.parameters.items()})

    def train(params: Any, batches: Any) -> Any:
        network.load(params)
        for batch in batches:
            yield learner.step(*batch), network.parameters, network.gradients

    def optimizer(params: Any) -> Any:
        return torch.optim.SGD(params, lr=recipe.lr)

    loss = custom.LOSSES[recipe.loss]
    check_training(train, model, loss=loss, optimizer=optimizer, batches=batches, dtype=dtype)


@strategies.per_profile(quick=12, ci=30, deep=300)
@given(data=st.data())
def test_layer_by_layer(dtype: str, data: st.DataObject) -> None:
    """Each layer from the inputs that the network gave it, so that depth loosens nothing."""
    learner, ((x, target), *_) = _drawn(data, dtype)
    learner.differentiate(x, target)
    for layer, upstream in zip(learner.network.layers, learner.signals):
        example = dict(zip(("x", "weight", "bias"), (x, *layer.parameters)), upstream=upstream)
        check_op(*layer.op, **TWINS[layer.name], example=example, dtype=dtype)
        x = layer.op.forward(x, *layer.parameters)[0]
