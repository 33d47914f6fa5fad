"""The public strategies, and the checks inside a @given test."""

import numpy as np
import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from scratchnet import InputError, ops
from scratchnet_conformance import Mismatch, check_op, strategies
from scratchnet_conformance.ops.rows import OPS
from scratchnet_reference import custom
from tests.checker.samples import mean_bias

THOROUGH = settings(max_examples=2000, database=None, derandomize=True)


@given(strategies.shapes("(n,i),(o,i),(o,2)", sizes={"n": [5, 6]}))
def test_shapes_follow_the_signature(shapes):
    (n, i), (o, also_i), last = shapes
    assert n in (5, 6) and i == also_i and last == (o, 2)


@given(strategies.arrays((3, 4), "probability", "float32"))
def test_arrays_keep_to_their_domain(p):
    assert (p.shape, p.dtype) == ((3, 4), np.float32) and ((p >= 0) & (p <= 1)).all()


@pytest.mark.parametrize(
    "trait",
    [
        lambda x: len(np.unique(x)) == x.size,
        lambda x: len(np.unique(x)) == 2 and x.all() and (x != x.round()).all(),
        lambda x: np.abs(x).max() > 700,
        lambda x: 0 < np.abs(x).max() < 1e-3,
    ],
)
def test_arrays_are_dense_tied_huge_and_tiny(trait):
    assert trait(find(strategies.arrays((3, 4)), trait, settings=THOROUGH))


def test_strategies_compose_and_shrink():
    arrays = strategies.shapes("(n,f)").flatmap(lambda shapes: strategies.arrays(*shapes))
    assert find(arrays, lambda x: len(x) > 1, settings=THOROUGH).tolist() == [[0], [0]]


@given(strategies.options("conv2d", ["stride", "padding"]))
def test_options(options):
    assert list(options) == ["stride", "padding"]
    assert all(value in OPS["conv2d"].options[name] for name, value in options.items())


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
@given(data=st.data())
def test_torch_takes_the_hyperparameters(name, data):
    hyper = data.draw(strategies.hyperparameters(name))
    group = getattr(torch.optim, name)([torch.zeros(1)], **hyper).param_groups[0]
    assert "lr" in hyper and hyper.items() <= group.items()


@given(strategies.networks(), st.data())
def test_networks_load_into_their_twin_and_take_their_batches(network, data):
    model = custom.stack(network.sizes, network.activation, "identity").double()
    model.load_state_dict({k: torch.from_numpy(v) for k, v in network.parameters.items()})
    for x, y in data.draw(strategies.batches(network.sizes[0], network.sizes[-1])):
        assert model(torch.from_numpy(x)).shape == y.shape


def test_hypothesis_shrinks_a_fault_in_the_callers_test():
    @given(strategies.op_examples(ops.linear, "linear"))
    def test(example):
        check_op(ops.linear, mean_bias, like="linear", example=example)

    with pytest.raises(Mismatch) as caught:
        test()
    assert caught.value.report.example["x"] == "[[0.], [0.]]"


def test_examples_that_decide_nothing_are_no_pass():
    def like(x):
        return (x + 1e30) - 1e30

    @given(strategies.op_examples(ops.identity, like, shapes="(n)"))
    def test(example):
        check_op(ops.identity, ops.identity_backward, like=like, shapes="(n)", example=example)

    with pytest.raises(Exception, match=r"filter|satisf"):
        test()


def test_unknown_names_are_refused():
    with pytest.raises(InputError, match="Did you mean 'stride'"):
        strategies.options("conv2d", ["strides"])
