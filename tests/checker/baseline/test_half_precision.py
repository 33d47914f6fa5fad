"""Half precision and torch candidates, recorded and replayed."""

from functools import partial

import pytest

NUMPY = """
import os
import numpy as np
import pytest
from scratchnet_conformance import check_op, check_optimizer

SLIP = float(os.environ.get("SLIP", 0))
pytestmark = pytest.mark.parametrize(("dtype", "size"), [("float16", 0.002), ("bfloat16", 0.01)])

def test_tanh(dtype, size):
    def backward(g, x):
        slope = (1 - np.tanh(x.astype("float32")) ** 2) * (1 + SLIP * size)
        return (g.astype("float32") * slope).astype(g.dtype)

    check_op(lambda x: (np.tanh(x), x), backward, like="tanh", dtype=dtype)

def test_sgd(dtype, size):
    def make(params, lr):
        rate = lr * (1 + SLIP)
        return lambda grads: [np.subtract(p, rate * g, out=p) for p, g in zip(params, grads)]

    check_optimizer(make, like="SGD", lr=0.5, dtype=dtype)
"""
TORCH = """
import os
import pytest
from scratchnet_conformance import check_autograd
from tests.checker.autograd.ops import SHAPES, fused, scaled_tanh

@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_kernel(dtype):
    check_autograd(fused(os.environ.get("FAULT", "")), scaled_tanh, shapes=SHAPES, dtype=dtype)
"""


@pytest.fixture
def run(in_process):
    return lambda how: in_process(f"--scratchnet-{how}=base")


def test_numpy_code_replays_without_torch(pytester, monkeypatch, run):
    pytester.makepyfile(test_mine=NUMPY)
    run("record").assert_outcomes(passed=4)
    pytester.makeconftest("import sys; sys.modules['torch'] = None")
    replay = partial(pytester.runpytest_subprocess, "--scratchnet-replay=base")
    replay().assert_outcomes(passed=4)
    monkeypatch.setenv("SLIP", "1")
    (result := replay()).assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["*tanh (bfloat16): grad x is 1.01* times torch's, on average*"])


@pytest.mark.thorough
def test_torch_code_replays_with_its_ways_of_calling(pytester, monkeypatch, run):
    pytester.makepyfile(test_mine=TORCH)
    run("record").assert_outcomes(passed=2)
    run("replay").assert_outcomes(passed=2)
    monkeypatch.setenv("FAULT", "shares its state")
    (result := run("replay")).assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*Your code moved*", "*two calls share their saved state*"])
