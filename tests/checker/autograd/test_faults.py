"""Faults that need no tolerance, and the ways to accept what is by design."""

import pytest
import torch

from scratchnet_conformance import check_autograd
from tests.checker.autograd.ops import SHAPES, fused, scaled_tanh
from tests.conftest import each, failure

QUICK = {"like": scaled_tanh, "shapes": SHAPES, "profile": "quick"}


def test_a_sound_kernel_passes_and_says_what_was_tried():
    report = check_autograd(fused(), **QUICK)
    assert (report.dtype, report.limits) == ("float32", [])
    assert [tensor.name for tensor in report.tensors] == ["output", "grad x", "grad weight"]
    assert {"inputs with strides", "two pending calls", "a second backward"} <= {*report.covered}


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("reads past the end", "out-of-bounds", "reads outside"),
        ("writes past its output", "out-of-bounds", "writes past the end of a new tensor"),
        ("writes past an input", "out-of-bounds", "writes outside weight"),
        ("leaves the tail", "unwritten", "never written"),
        ("overwrites its input", "mutation", "forward overwrites x"),
        ("overwrites the upstream", "mutation", "backward overwrites the upstream gradient"),
        ("ignores strides", "memory-order", "strides are ignored"),
        ("ignores an expanded upstream", "memory-order", "from sum("),
        ("asserts a contiguous upstream", "memory-order", "AssertionError"),
        ("returns float64", "dtype", "output is torch.float64"),
        ("needs both", "needs-input-grad", "only weight requiring a gradient"),
        ("shares its state", "leftover-state", "two calls share"),
        ("spoils what it saved", "leftover-state", "first backward spoils"),
    ],
)
@pytest.mark.parametrize("dtype", each(["float32", "bfloat16"], 2))
def test_each_is_named_and_reproduced(fault, kind, words, dtype):
    candidate = fused(fault)
    report = failure(check_autograd, candidate, **QUICK, dtype=dtype)
    assert report.verdict == "fault" and report.cause and report.cause.kind == kind, report
    assert words in str(report)
    with pytest.raises(AssertionError, match="FAULT"):
        exec(report.snippet, {"candidate": candidate})


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("overwrites its input", "overwrites_inputs"),
        ("overwrites the upstream", "overwrites_upstream"),
        ("ignores strides", "contiguous_inputs"),
        ("spoils what it saved", "single_backward"),
        ("returns float64", "own_dtype"),
    ],
)
def test_a_design_is_accepted_by_its_name_alone(fault, name):
    assert check_autograd(fused(fault), **QUICK, accept=name).passed
    assert failure(check_autograd, fused(fault), **QUICK, accept="half_sums").verdict == "fault"


def test_what_the_code_refuses_is_a_limit():
    report = check_autograd(fused("asserts contiguity"), **QUICK)
    assert report.limits == ["inputs with strides"] and "inputs with strides" not in report.covered
    report = check_autograd(fused("refuses long rows"), **QUICK)
    assert report.limits == ["some lengths of f"] and "f to 779" in report.covered[0]


def test_an_op_that_says_it_works_in_place():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(ctx, g):
            return 2 * g

    given = {"like": lambda x: 2 * x, "shapes": "(n)", "profile": "quick"}
    assert "accept 'overwrites_inputs'" in failure(check_autograd, Double, **given).headline
    assert check_autograd(Double, **given, accept="overwrites_inputs").subject == "Double"


def test_an_output_without_a_gradient():
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return None if first is None else 2 * first + (0 if second is None else 3 * second)

    report = failure(check_autograd, Pair.apply, like=lambda x: (2 * x, 3 * x), shapes="(n)")
    assert "the last output alone" in report.fails_on and report.cause.kind == "ignored-upstream"


def test_a_lost_device_names_the_example(monkeypatch):
    calls = []

    def kernel(x):
        calls.append(len(x))
        if len(x) == 33:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x.tanh()

    monkeypatch.setattr("scratchnet_conformance.autograd.candidate.is_lost", lambda _: True)
    report = failure(check_autograd, kernel, like=torch.tanh, shapes="(n)")
    assert report.verdict == "fault" and "illegal memory access" in report.headline
    assert "shape (33,)" in report.example["x"] and calls.count(33) == 1 and calls[-1] == 33
    with pytest.raises(AssertionError, match="illegal memory access"):
        exec(report.snippet, {"candidate": kernel})
