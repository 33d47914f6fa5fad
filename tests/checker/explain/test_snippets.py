"""The line that reproduces a failure."""

import numpy as np
import pytest
import torch

from scratchnet import ops
from scratchnet.losses import LOSSES
from scratchnet_conformance import check_op, check_optimizer, elementwise
from tests.checker.samples import sgd, sigmoid, slope_of_output
from tests.collection.registry import check, load
from tests.conftest import each, failure


def test_snippets_need_nothing_but_pasting():
    report = failure(check_op, *elementwise(sigmoid, slope_of_output), like="sigmoid")
    assert report.cause.kind == "wrong-argument"
    assert failure(exec, report.snippet, {}).element == report.element


@pytest.mark.parametrize(
    "entry", each([e for e in load() if e.verdict == "fault"][2::6], 12), ids=lambda e: e.name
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


def tanh(x):
    return ops.tanh(x)


def test_numpy_values_and_clashing_names_in_snippets():
    keywords = {"shapes": "(n,f)", "sizes": {"n": np.arange(1, 4), "f": np.int64(2)}}
    report = failure(check_op, tanh, ops.sigmoid_backward, like=torch.tanh, **keywords)
    assert failure(exec, report.snippet, {}).element == report.element
    report = failure(check_optimizer, sgd, like="Adam", lr=np.float64(0.1))
    assert failure(exec, report.snippet, {}).element == report.element


def test_an_array_among_the_options_stays_one():
    options = {"weight": np.array([1.0, 2.0])}
    pair = LOSSES["cross-entropy"]
    report = failure(check_op, *pair, like="cross_entropy", sizes={"c": 2}, options=options)
    assert failure(exec, report.snippet, {}).element == report.element
