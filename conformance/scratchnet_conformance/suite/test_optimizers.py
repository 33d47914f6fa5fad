"""Every optimiser, on hyperparameters, rates and gradients that Hypothesis draws."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scratchnet.optimizers import OPTIMIZERS
from scratchnet_conformance import check_optimizer, strategies

from .wiring import as_maker, needs_torch, stage

pytestmark = [stage(name="optimizers"), needs_torch]


@pytest.mark.parametrize("name", OPTIMIZERS)
@strategies.per_profile(quick=5, ci=20, deep=200)
@given(data=st.data())
def test_optimizer(name: str, dtype: str, data: st.DataObject) -> None:
    make, like = as_maker(OPTIMIZERS[name]), OPTIMIZERS[name].__name__
    example = data.draw(strategies.optimizer_examples(make, like, dtype=dtype))
    check_optimizer(make, like, dtype=dtype, example=example)
