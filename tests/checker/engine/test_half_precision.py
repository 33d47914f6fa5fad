"""float16 and bfloat16: what passes, what is caught and what it is called."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from scratchnet_conformance import check_autograd, check_op, check_optimizer, check_training
from tests.checker.autograd.ops import SHAPES, fused, scaled_tanh
from tests.conftest import failure

SLIGHT = {"float16": 1.002, "bfloat16": 1.01}
halves = pytest.mark.parametrize("dtype", SLIGHT)


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


OPS = {
    "linear": (lambda x, w, b: x @ w.mT + b, "(n,i),(o,i),(o)"),
    "rms_norm": (rms_norm, "(n,f),(f)"),
    "attention": (attention, "(l,e),(s,e),(s,v)"),
    "cross_entropy": (lambda x, y: F.nll_loss(x.log_softmax(1), y), "(n,c),label[c](n)"),
}


def in_float32(function, times=1.0):
    """It stores nothing. The gradient of the first input is scaled."""

    def candidate(first, *others):
        wide = first.float()
        if wide.requires_grad:
            wide.register_hook(lambda g: g * times)
        rest = (x.float() if x.is_floating_point() else x for x in others)
        return function(wide, *rest).to(first.dtype)

    return candidate


@halves
@pytest.mark.parametrize("name", ["linear", "rms_norm", "attention"])
def test_code_that_stores_every_intermediate_passes(name, dtype):
    like, shapes = OPS[name]
    report = check_autograd(like, like, shapes=shapes, dtype=dtype, profile="quick")
    assert any("by averaging" in covered for covered in report.covered)


@halves
@pytest.mark.parametrize("name", OPS)
def test_a_slight_factor_is_the_only_thing_wrong(name, dtype):
    like, shapes = OPS[name]
    given = {"shapes": shapes, "dtype": dtype}
    report = failure(check_autograd, in_float32(like, SLIGHT[dtype]), like, **given)
    assert [t.status for t in report.tensors].count("wrong") == 1, report
    assert report.tensors[1].status == "wrong" and report.cause.kind == "factor"
    assert f"is {SLIGHT[dtype]} times torch's" in report.cause.text


@halves
def test_a_kernel_for_one_dtype_is_told_its_factor(dtype):
    def candidate(x, weight):
        assert x.dtype == getattr(torch, dtype)
        return fused(SLIGHT[dtype])(x, weight)

    report = failure(check_autograd, candidate, scaled_tanh, shapes=SHAPES, dtype=dtype)
    factor = float(report.headline.split()[3])
    assert report.headline.startswith("grad x is") and abs(factor - SLIGHT[dtype]) < 5e-4
    with pytest.raises(AssertionError, match="on average"):
        exec(report.snippet, {"candidate": candidate})


@halves
def test_a_long_sum_in_half_precision_is_named(dtype):
    given = {"like": scaled_tanh, "shapes": SHAPES, "dtype": dtype}
    report = failure(check_autograd, fused("sums in half"), **given)
    assert report.cause.kind == "half-sum" and f"along n is kept in {dtype}" in report.cause.text
    assert check_autograd(fused("sums in half"), **given, accept="half_sums").passed


@halves
def test_one_lost_term_shows_in_a_long_sum(dtype):
    given = {"like": scaled_tanh, "shapes": SHAPES, "dtype": dtype}
    report = failure(check_autograd, fused("loses the last row"), **given)
    assert report.cause.kind in ("missing-term", "block"), report


@halves
def test_numpy_code_gets_the_dtype_itself(dtype):
    seen = set()

    def pair(times):
        def forward(x):
            seen.add(x.dtype.name)
            return (y := 1 / (1 + np.exp(-x))), y

        return forward, lambda g, y: ((g * y * (1 - y)).astype("float32") * times).astype(g.dtype)

    assert check_op(*pair(1), like="sigmoid", dtype=dtype).passed and seen - {"int64"} == {dtype}
    assert failure(check_op, *pair(SLIGHT[dtype]), like="sigmoid", dtype=dtype).verdict == "fault"


@halves
@pytest.mark.parametrize("like", ["SGD", "Adam"])
def test_optimisers(like, dtype):
    def maker(times):
        def make(params, lr):
            assert params[0].dtype.name == dtype
            own = [torch.tensor(p.astype("float32")) for p in params]
            optimizer = getattr(torch.optim, like)(own, lr=lr * times)

            def step(grads):
                for p, stored, g in zip(own, params, grads):
                    p.copy_(torch.tensor(stored.astype("float32")))
                    p.grad = torch.tensor(g.astype("float32"))
                optimizer.step()
                for p, stored in zip(own, params):
                    stored[...] = p.numpy()

            return step

        return make

    assert check_optimizer(maker(1), like=like, dtype=dtype, profile="quick").passed
    assert failure(check_optimizer, maker(1.3), like=like, dtype=dtype).verdict == "fault"


@halves
def test_a_training_loop(dtype):
    def loop(times):
        def train(params, batches):
            for x, y in batches:
                weight, x = params["weight"].astype("float32"), x.astype("float32")
                error = (x @ weight.T - y).astype(dtype).astype("float32")
                grad = (times * 2 * error.T @ x / error.size).astype(dtype)
                params["weight"] = (weight - 0.5 * grad.astype("float32")).astype(dtype)
                yield (error**2).mean(), params, {"weight": grad}

        return train

    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    given = {
        "like": torch.nn.Linear(16, 8, bias=False),
        "loss": F.mse_loss,
        "optimizer": lambda params: torch.optim.SGD(params, lr=0.5),
        "batches": [(rng.normal(size=(32, 16)), rng.normal(size=(32, 8))) for _ in range(12)],
        "dtype": dtype,
    }
    assert check_training(loop(1), **given).passed
    assert failure(check_training, loop(SLIGHT[dtype]), **given).verdict == "fault"
