"""Global state, and torch's settings."""

import random
import warnings

import numpy as np
import pytest
import threadpoolctl
import torch

from scratchnet import ops, prepare
from scratchnet_conformance import Mismatch, check_op, check_optimizer, check_training
from scratchnet_conformance.suite.wiring import as_loop
from tests.checker.samples import sgd
from tests.conftest import python


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
        list(warnings.filters),
        np.geterr(),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
    )


def test_global_state_is_left_as_found():
    def noisy(x):
        np.random.rand(), random.random(), torch.rand(1), np.log(np.zeros(1))
        return ops.relu(x)

    torch.set_float32_matmul_precision("high")
    try:
        with torch.no_grad(), np.errstate(all="raise"), warnings.catch_warnings():
            warnings.simplefilter("error")
            before = global_state()
            check_op(noisy, ops.relu_backward, like="relu")
            check_training(as_loop(prepare("and")), like="and", profile="quick")
            with pytest.raises(Mismatch):
                check_op(noisy, ops.tanh_backward, like="relu")
            assert global_state() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def switches():
    backends = torch.backends
    owners = backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul
    return (
        *(owner.fp32_precision for owner in owners),
        backends.cuda.flash_sdp_enabled(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
    )


@pytest.fixture
def tf32():
    threads, torch.backends.fp32_precision = torch.get_num_threads(), "tf32"
    torch.set_num_threads(2)
    yield
    torch.backends.fp32_precision = "none"
    torch.set_num_threads(threads)


def test_torchs_settings_change_around_the_torch_side_alone(tf32):
    yours, torchs = set(), set()

    def forward(x):
        yours.add(switches())
        return ops.tanh(x)

    def like(x):
        torchs.add(switches())
        return x.tanh()

    def make(params, lr):
        return lambda grads: yours.add(switches()) or sgd(params, lr)(grads)

    def train(params, batches):
        for step in as_loop(prepare("and"))(params, batches):
            yours.add(switches())
            yield step

    with torch.no_grad():
        own = switches()
        check_op(forward, ops.tanh_backward, like=like, shapes="(n)", profile="quick")
        check_optimizer(make, like="SGD", profile="quick")
        check_training(train, like="and", profile="quick")
        assert yours == {own} and switches() == own
    assert torchs == {("none", "none", "ieee", "ieee", False, 1, True)}


def test_an_inherited_precision_is_not_pinned_on_matmul():
    program = """
import torch
from scratchnet import ops
from scratchnet_conformance import check_op
torch.backends.fp32_precision = "tf32"
check_op(*ops.LINEAR, like="linear", profile="quick")
torch.backends.fp32_precision = "ieee"
print(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""
    assert python("-c", program).out.split() == ["ieee", "ieee"]
