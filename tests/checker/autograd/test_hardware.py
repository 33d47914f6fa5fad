"""TF32 and approximate functions, emulated: named, and then held strictly."""

import pytest
import torch
from torch.nn import functional as F

from scratchnet_conformance import check_autograd
from tests.conftest import failure


def cut(x):
    """As a tensor core reads float32."""
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def product(operand=cut, times=1.0):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return operand(a) @ operand(b)

        @staticmethod
        def backward(ctx, g):
            a, b, g = map(operand, (*ctx.saved_tensors, g))
            return g @ b.mT * times, a.mT @ g

    return Product.apply


def attention(times=1.0):
    def attend(query, key, value):
        scores = product(times=times)(query * query.shape[-1] ** -0.5, key.mT)
        return product()(scores.softmax(-1), value)

    return attend


@pytest.mark.parametrize(
    ("make", "like", "times"),
    [
        (lambda times: product(times=times), "matmul", 1.0001),
        pytest.param(attention, F.scaled_dot_product_attention, 1.05, marks=pytest.mark.thorough),
    ],
)
def test_tf32(make, like, times):
    report = failure(check_autograd, make(1.0), like=like, profile="quick")
    assert (report.verdict, report.accept) == ("convention", ["tf32"]), report
    assert check_autograd(make(1.0), like=like, accept="tf32", seed=1, profile="quick").passed
    assert failure(check_autograd, make(times), like=like, accept="tf32").verdict == "fault"


@pytest.mark.parametrize(
    "candidate", [product(torch.clone, 1.0005), product(lambda x: x + 2e-4 * x.tanh())]
)
def test_a_fault_of_that_size_is_not_taken_for_tf32(candidate):
    report = failure(check_autograd, candidate, like="matmul", profile="quick")
    assert (report.verdict, report.accept) == ("fault", [])


def tanh(forward, times=1.0):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := forward(x))
            return y

        @staticmethod
        def backward(ctx, g):
            return g * (1 - ctx.saved_tensors[0] ** 2) * times

    return Tanh.apply


def test_approximate_functions():
    def fast(x):
        return x.tanh().half().float()

    report = failure(check_autograd, tanh(fast), like="tanh")
    assert (report.verdict, report.accept) == ("convention", ["approximate_functions"])
    assert (
        failure(check_autograd, tanh(fast, 1.002), "tanh", accept=report.accept).verdict == "fault"
    )
    for faulty in (tanh(torch.tanh, 1.0002), tanh(lambda x: x.tanh() * 1.0002)):
        assert failure(check_autograd, faulty, like="tanh").verdict == "fault"
