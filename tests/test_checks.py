"""The public checks as a user meets them: messages, snippets, conventions and global state."""

import random
import warnings

import numpy as np
import pytest
import threadpoolctl
import torch
from torch import nn
from torch.nn import functional as F

from scratchnet import InputError, ops, prepare
from scratchnet_conformance import Mismatch, check_op, check_optimizer, check_training, elementwise
from scratchnet_conformance.suite.wiring import as_loop

from .collection.registry import check, load
from .conftest import failure


def mean_bias(g, cache):
    return *ops.linear_backward(g, cache)[:2], g.mean(0)


def sigmoid(x):
    return ops.sigmoid(x)[0]


def slope_of_output(y):
    return y * (1 - y)


def sgd(params, lr):
    def step(grads):
        for p, g in zip(params, grads):
            p -= lr * g

    return step


def test_the_report_of_a_fault():
    report = failure(check_op, ops.linear, mean_bias, like="linear")
    text = str(report)
    assert "output ok   grad x ok   grad weight ok   grad bias WRONG" in text
    assert "x = [[0.], [0.]]" in text and "upstream = [[1.], [1.]]" in text
    assert "grad bias[0]: yours 1.0, torch 2.0, rounding allows" in text
    assert "Finite differences of your own forward agree with torch." in text
    assert "divided by the batch size: a mean where a sum belongs" in text
    assert report.cause.fits >= 20 and report.fails_on == "It fails on ordinary inputs."


def test_a_wrong_forward_is_told_from_a_wrong_backward():
    pair = elementwise(lambda x: sigmoid(2 * x), lambda y: 2 * slope_of_output(y), of="output")
    assert "look at the forward" in failure(check_op, *pair, like="sigmoid").witness


def test_a_failure_at_extremes_says_so():
    pair = elementwise(lambda x: np.exp(x) / (1 + np.exp(x)), slope_of_output, of="output")
    report = failure(check_op, *pair, like="sigmoid")
    assert "Ordinary inputs pass" in report.fails_on and report.cause.kind == "overflow"


def test_no_explanation_is_invented():
    def odd(g, cache):
        dx, dw, db = ops.linear_backward(g, cache)
        return dx, dw + 0.01 * np.sin(dw), db

    assert "No known explanation fits." in str(failure(check_op, ops.linear, odd, like="linear"))


@pytest.mark.parametrize(
    ("at_zero", "verdict"),
    [(0, "pass"), (0.5, "pass"), (1, "pass"), (1.01, "fault"), (-0.01, "fault")],
)
def test_only_valid_subgradients_pass_at_a_kink(at_zero, verdict):
    pair = elementwise(lambda x: np.maximum(x, 0), lambda x: np.where(x == 0, at_zero, x > 0))
    if verdict == "fault":
        assert failure(check_op, *pair, like="relu").cause.kind == "kink"
    else:
        assert check_op(*pair, like="relu").other_subgradient == (at_zero != 0)


def test_a_convention_is_as_strict_once_accepted():
    def forward(x, weight, bias):
        return ops.linear(x, weight.T, bias)

    def backward(error):
        return lambda g, c: (g @ c.weight, c.x.T @ g * (1 + error), g.sum(0))

    assert failure(check_op, forward, backward(0), like="linear").accept == ["weights_in_out"]
    for accept in (None, "weights_in_out"):
        report = failure(check_op, forward, backward(1e-10), like="linear", accept=accept)
        assert (report.verdict, report.element.tensor) == ("fault", "grad weight")
        assert report.accept == ["weights_in_out"]


def test_snippets_need_nothing_but_pasting():
    report = failure(check_op, *elementwise(sigmoid, slope_of_output), like="sigmoid")
    assert report.cause.kind == "wrong-argument"
    assert failure(exec, report.snippet, {}).element == report.element


@pytest.mark.parametrize(
    "entry", [e for e in load() if e.verdict == "fault"][::6], ids=lambda e: e.name
)
def test_snippets_reproduce(entry):
    call, report = entry.build(), check(entry)
    roles = {
        "check_op": ("forward", "backward"),
        "check_optimizer": ["make"],
        "check_training": ["train"],
    }
    names = dict(zip(roles[call.check], call.args)) | call.keywords
    assert failure(exec, report.snippet, names).verdict == "fault"


def test_users_text_stays_text_in_snippets_and_messages():
    def forward(x):
        raise ValueError("\x1b[2J'); print('")

    forward.__name__ = "f(); print("
    report = failure(check_op, forward, ops.relu_backward, like="relu")
    assert "\x1b" not in str(report) and "print" not in report.snippet


def test_an_exception_shows_the_users_traceback_and_the_smallest_input():
    def fragile(x):
        assert len(x) < 3, "too many rows"
        return ops.relu(x)

    report = failure(check_op, fragile, ops.relu_backward, like="relu")
    assert "in fragile" in report.traceback and "scratchnet_conformance" not in report.traceback
    assert report.example["x"] == "[[0.], [0.], [0.]]"
    assert "raised AssertionError: too many rows" in report.headline


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_op(np.tanh, ops.tanh_backward, like="tanh"), "expected (output, cache)"),
        (
            lambda: check_op(ops.linear, lambda g, c: g, like="linear"),
            "expected (grad x, grad weight, grad bias)",
        ),
        (
            lambda: check_op(ops.relu, lambda g, c: g.sum(), like="relu"),
            "has shape (); expected (1, 1)",
        ),
        (
            lambda: check_optimizer(lambda params, lr: None, like="SGD"),
            "expected a function step(grads)",
        ),
        (
            lambda: check_training(lambda p, b: iter(()), like="xor"),
            "ended after 0 steps; expected 10",
        ),
        (lambda: check_training(lambda p, b: 3, like="xor"), "expected a generator"),
        (
            lambda: check_training(lambda p, b: iter([(0.0, {"W1": 0})]), like="and"),
            "['0.weight', '0.bias']",
        ),
    ],
)
def test_a_broken_contract_says_what_was_expected(call, message):
    assert message in failure(call).headline


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"like": "sigmod"}, "Did you mean 'sigmoid'?"),
        ({"accept": "weight_in_out"}, "Did you mean 'weights_in_out'?"),
        ({"accept": "eps"}, "needs a number"),
        ({"options": {"slope": 1}}, "unknown option"),
        ({"dtype": "float16"}, "unknown dtype"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"like": torch.exp}, "needs shapes="),
        ({"shapes": "n,f"}, "expected a signature"),
        ({"sizes": {"n": 10**9}}, "limit"),
        ({"like": torch.mm, "shapes": "(2,3),(4,5)"}, "the torch side failed"),
    ],
)
def test_bad_usage_is_no_mismatch(keywords, message):
    with pytest.raises(InputError) as caught:
        check_op(ops.relu, ops.relu_backward, **{"like": "relu"} | keywords)
    assert message in str(caught.value)


def test_an_op_with_no_rule_is_undecided_by_name():
    report = failure(check_op, ops.relu, ops.relu_backward, like=torch.matrix_exp, shapes="(2,2)")
    assert report.verdict == "undecided" and "matrix_exp" in report.headline


def test_a_useless_bound_is_undecided():
    pair = elementwise(lambda x: x, np.ones_like)
    report = failure(check_op, *pair, like=lambda x: (x + 1e30) - 1e30, shapes="(n)")
    assert report.verdict == "undecided" and "output" in report.headline


def test_a_gradient_left_out_is_not_passed():
    report = failure(
        check_op, ops.linear, lambda g, c: (None, *ops.linear_backward(g, c)[1:]), like="linear"
    )
    assert report.verdict == "undecided" and "grad x not checked" in str(report)


def test_a_run_in_which_nothing_moved_is_undecided():
    assert failure(check_optimizer, sgd, like="SGD", lr=0.0).verdict == "undecided"


def test_the_free_run_can_fail(monkeypatch):
    from scratchnet_conformance.training import freerun

    loop = as_loop(prepare("xor"))
    assert check_training(loop, like="xor", profile="quick").curves["your drift"][-1] > 0
    monkeypatch.setattr(freerun, "NOISE", 0)
    assert (
        "drifts from torch" in failure(check_training, loop, like="xor", profile="quick").headline
    )


def test_the_callers_module_and_batches_are_untouched():
    module, x = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), np.eye(2)
    before = module[0].weight.clone()
    check_training(
        as_loop(prepare("and")),
        like=module,
        loss=F.mse_loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.5),
        batches=[(x, x[:, :1])] * 3,
    )
    assert torch.equal(module[0].weight, before) and module[0].weight.grad is None
    assert (x == np.eye(2)).all()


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


def test_one_seed_gives_one_result():
    first, again, other = (check_op(*ops.LINEAR, like="linear", seed=s).tensors for s in (5, 5, 6))
    assert first == again != other
