"""Operators without a rule of their own. benchmarks/operators.py has all of torch's."""

import numpy as np
import pytest
import torch

from scratchnet import InputError
from scratchnet_conformance import check_op
from tests.conftest import each, failure
from tests.torch_as_candidate import OPERATORS, of_custom

QUICK = {"profile": "quick"}


@pytest.mark.parametrize("name", each(OPERATORS, 2, ["quantile", "ctc"]))
def test_torchs_own_float32_passes(name):
    like, shapes = OPERATORS[name]
    assert (
        check_op(*of_custom(like), like, shapes=shapes, dtype="float32", **QUICK).resolution < 1e-3
    )


@pytest.mark.parametrize("name", each(OPERATORS, 10))
def test_a_slight_factor_does_not(name):
    like, shapes = OPERATORS[name]
    forward, backward = of_custom(like)

    def scaled(*given):
        return tuple(g * (1 + 1e-9) for g in backward(*given))

    assert failure(check_op, forward, scaled, like, shapes=shapes, **QUICK).verdict == "fault"


@pytest.mark.parametrize("shapes", ["(n,n)", "well_conditioned(n,n)"])
def test_numpys_inverse_is_not_held_to_singular_matrices(shapes):
    def forward(a):
        return (inverse := np.linalg.inv(a)), inverse

    call = {"like": torch.linalg.inv, "shapes": shapes, **QUICK}
    assert check_op(forward, lambda g, y: -y.mT @ g @ y.mT, **call)
    assert failure(check_op, forward, lambda g, y: -y @ g @ y, **call).stage == "backward"


def test_a_matrix_needs_its_axes():
    with pytest.raises(InputError, match="positive_definite matrix must be square"):
        check_op(lambda a: (a, a), print, torch.sin, shapes="positive_definite(n,m)")


@pytest.mark.parametrize(
    "like",
    [
        lambda x: torch.nn.functional.avg_pool2d(x[None], 1, divisor_override=-3),
        lambda x: torch.special.i1e(x),
        lambda x: x.masked_fill(x > 0, 0.1),
        lambda x: x.double(),
    ],
)
def test_unusual_arguments_in_float32(like):
    assert check_op(*of_custom(like), like, shapes="(n,f)", dtype="float32", **QUICK)


def test_frozen_switches_of_torch(monkeypatch):
    monkeypatch.setitem(
        torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False
    )
    assert torch.backends.flags_frozen()
    assert check_op(*of_custom(torch.exp), torch.exp, shapes="(n)", **QUICK)


@pytest.mark.thorough
def test_tied_maxima_that_indices_group():
    def verdict(shares):
        def forward(x, source, index):
            np.maximum.at(top := x.copy(), index, source)
            return top, (x == top, source == top[index], index)

        def backward(g, cache):
            return shares(g, *cache)

        like, shapes = OPERATORS["scatter maximum"]
        return check_op(forward, backward, like, shapes=shapes, **QUICK)

    def evenly(g, own, won, index):
        share = g / (own + np.bincount(index, won, len(g)))
        return share * own, share[index] * won

    def to_the_sources(g, own, won, index):
        return evenly(g, own & (np.bincount(index, won, len(g)) == 0), won, index)

    assert verdict(evenly) and verdict(to_the_sources).other_subgradient
    assert (
        failure(verdict, lambda g, own, won, index: (g * own, g[index] * won)).stage == "backward"
    )
