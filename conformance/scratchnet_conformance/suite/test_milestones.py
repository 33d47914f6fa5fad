"""Every milestone's outputs, gradients and first steps, on examples that Hypothesis draws."""

from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scratchnet import prepare
from scratchnet.data.examples import Data
from scratchnet.milestones import MILESTONES
from scratchnet_conformance import check_op, check_training, strategies
from scratchnet_reference import TWINS

from .wiring import as_loop, as_op, data_of, milestone, needs_torch, stage

pytestmark = [needs_torch, pytest.mark.parametrize("name", [*map(milestone, MILESTONES)])]


@stage(name="gradients")
@strategies.per_profile(quick=15, ci=30, deep=1000)
@given(data=st.data())
def test_outputs_and_gradients(name: str, dtype: str, images: Data, data: st.DataObject) -> None:
    network, model = (
        prepare(name, dtype=dtype, **data_of(name, images)).network,
        TWINS[name]().model,
    )
    # The twin's own first weights are unseeded; start from the milestone's.
    for parameter, start in zip(model.parameters(), network.parameters.values()):
        parameter.data = parameter.new_tensor(start)
    forward, backward = as_op(network)
    call: dict[str, Any] = {"dtype": dtype}
    if network.layers[0].name == "conv2d":
        call |= {"shapes": "(n,1,28,28)", "sizes": {"n": (1, 2, 3)}}
    example = data.draw(strategies.op_examples(forward, model, **call))
    check_op(forward, backward, model, example=example, **call)


@stage(name="trajectory")
@strategies.per_profile(quick=2, ci=3, deep=20)
@given(data=st.data())
def test_first_steps(name: str, dtype: str, images: Data, data: st.DataObject) -> None:
    options = data_of(name, images)
    train = as_loop(prepare(name, dtype=dtype, **options))
    example = data.draw(strategies.training_examples(train, name, options=options, dtype=dtype))
    check_training(train, name, options=options, dtype=dtype, example=example)
