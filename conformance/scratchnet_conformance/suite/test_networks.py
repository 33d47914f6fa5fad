"""Networks of drawn depth, widths, activations and loss: whole, and layer by layer."""

from typing import Any

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from scratchnet import Recipe, Run, from_arrays, prepare_own
from scratchnet_conformance import check_op, check_training, strategies
from scratchnet_reference import custom

from .wiring import TWINS, as_loop, needs_torch, stage

pytestmark = [stage(name="networks"), needs_torch]


def _drawn(data: st.DataObject, dtype: str) -> tuple[Run, Any]:
    (inputs, *hidden, outputs), activation, loss, parameters = data.draw(strategies.networks(dtype))
    recipe = Recipe(tuple(hidden), activation, loss, dtype=dtype)
    run = prepare_own(from_arrays(np.zeros((1, inputs)), np.zeros((1, outputs))), recipe)
    run.network.load(parameters)
    batches = data.draw(strategies.batches(inputs, outputs, loss == "cross-entropy", dtype))
    return run, batches


@strategies.per_profile(quick=12, ci=30, deep=300)
@given(data=st.data())
def test_whole_networks(dtype: str, data: st.DataObject) -> None:
    run, batches = _drawn(data, dtype)
    network, recipe = run.network, run.recipe
    model = custom.stack(network.sizes, recipe.activation, recipe.output).double()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in network.parameters.items()})

    def optimizer(params: Any) -> Any:
        return torch.optim.SGD(params, lr=recipe.lr)

    train, loss = as_loop(run), custom.LOSSES[recipe.loss]
    check_training(train, model, loss=loss, optimizer=optimizer, batches=batches, dtype=dtype)


@strategies.per_profile(quick=12, ci=30, deep=300)
@given(data=st.data())
def test_layer_by_layer(dtype: str, data: st.DataObject) -> None:
    """Each layer from the inputs that the network gave it, so that depth loosens nothing."""
    run, ((x, target), *_) = _drawn(data, dtype)
    run.lesson.backward(x, target)
    for layer, upstream in zip(run.network.layers, run.network.signals):
        example = dict(zip(("x", "weight", "bias"), (x, *layer.parameters)), upstream=upstream)
        check_op(*layer.op, **TWINS[layer.name], example=example, dtype=dtype)
        x = layer.op.forward(x, *layer.parameters)[0]
