"""How a fault is explained."""

import numpy as np
import torch

from scratchnet import ops
from scratchnet_conformance import check_op, elementwise
from tests.checker.ops.test_features import attention_backward
from tests.checker.samples import mean_bias, sigmoid, slope_of_output
from tests.conftest import failure


def test_the_report_of_a_fault():
    report = failure(check_op, ops.linear, mean_bias, like="linear")
    text = str(report)
    assert "output ok   grad x ok   grad weight ok   grad bias WRONG" in text
    assert "x = [[0.], [0.]]" in text and "upstream = [[1.], [1.]]" in text
    assert "grad bias[0]: yours 1.0, torch 2.0, rounding allows" in text
    assert "Finite differences of your own forward agree with torch." in text
    assert "divided by the batch size, as when a mean stands for a sum" in text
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


def test_an_exception_shows_the_users_traceback_and_the_smallest_input():
    def fragile(x):
        assert len(x) < 3, "too many rows"
        return ops.relu(x)

    report = failure(check_op, fragile, ops.relu_backward, like="relu")
    assert "in fragile" in report.traceback and "scratchnet_conformance" not in report.traceback
    assert report.example["x"] == "[[0.], [0.], [0.]]"
    assert "raised AssertionError: too many rows" in report.headline


def test_the_most_harmful_failure_leads():
    pair = elementwise(lambda x: np.log1p(np.exp(x)) * (1 + 1e-13), sigmoid)
    report = failure(check_op, *pair, like="softplus")
    assert report.element.yours == np.inf and "Elsewhere output is off by" in report.fails_on


def test_code_that_is_right_to_some_digits_can_accept_that():
    def pair(error):
        return elementwise(lambda x: np.tanh(x) + error * np.sin(x), lambda x: 1 - np.tanh(x) ** 2)

    report = failure(check_op, *pair(1e-7), like="tanh")
    assert report.verdict == "fault" and "accept 'digits=7'" in str(report)
    assert check_op(*pair(1e-7), like="tanh", accept="digits=7")
    assert failure(check_op, *pair(1e-5), like="tanh", accept="digits=7").verdict == "fault"


def test_a_gradient_summed_to_one_number():
    def backward(g, cache):
        return *ops.linear_backward(g, cache)[:2], g.sum()

    assert "to one number" in failure(check_op, ops.linear, backward, like="linear").cause.text


def test_an_unreduced_loss_scaled_by_its_first_upstream_element():
    pair = lambda y, t: ((y - t) ** 2, y - t), lambda g, d: 2 * d * g.flat[0]
    report = failure(check_op, *pair, like="mse_loss", options={"reduction": "none"})
    assert "first element" in report.cause.text


def test_a_mean_divided_by_the_size_of_its_output():
    pair = lambda x: (x.mean(1), x), lambda g, x: np.ones_like(x) * g[:, None] / g.size
    report = failure(check_op, *pair, like=lambda x: x.mean(1), shapes="(n,f)")
    assert report.cause.kind == "size-factor"


def test_padding_counted_in_a_mean():
    def like(x, mask):
        return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)

    def forward(x, mask):
        return (x * mask[..., None]).mean(1), mask

    def backward(g, mask):
        return g[:, None] * mask[..., None] / mask.shape[1]

    report = failure(check_op, forward, backward, like, shapes="(n,t,f),mask(n,t)")
    assert "a mean counts the places that mask leaves out" in report.cause.text


def test_repeated_ids_in_a_pooled_embedding():
    def backward(g, cache):
        ids, table = cache
        gradient = np.zeros_like(table)
        gradient[ids] += g[:, None] / ids.shape[1]
        return gradient

    arguments = lambda ids, t: (t[ids].mean(1), (ids, t)), backward, lambda ids, t: t[ids].mean(1)
    assert (
        failure(check_op, *arguments, shapes="index[v](n,t),(v,f)").cause.kind == "repeated-indices"
    )


def test_without_a_cause_the_place_is_given():
    def backward(g, cache):
        gradient = ops.tanh_backward(g, cache)
        gradient[2:, -1] = np.sin(gradient[2:, -1])
        return gradient

    report = failure(check_op, ops.tanh, backward, like=torch.tanh, shapes="(n,f)")
    assert not report.cause and "n = 3" in report.where and "is wrong only" in report.where


def test_an_option_is_not_blamed_for_the_sizes_that_it_brings():
    def forward(q, k, v, is_causal=False):
        seen = (
            np.tri(q.shape[1], dtype=bool) if is_causal else np.ones((q.shape[1], k.shape[1]), bool)
        )
        seen[64:96, 32:64] = False
        p = ops.softmax(np.where(seen, q @ k.mT / np.sqrt(q.shape[2]), -np.inf))[0]
        return p @ v, (q, k, v, p)

    report = failure(check_op, forward, attention_backward, like="scaled_dot_product_attention")
    assert report.verdict == "fault" and "is_causal is" not in str(report.cause)


def test_a_breakdown_of_the_checker_is_no_raw_exception_and_no_pass(monkeypatch):
    monkeypatch.setattr("scratchnet_conformance.explain.causes.diagnose", lambda *_: {}[0])
    report = failure(check_op, ops.linear, mean_bias, like="linear")
    assert report.verdict == "fault" and "the checker itself failed" in report.notes[0]
    monkeypatch.setattr("scratchnet_conformance.engine.attempt.compare", lambda *_: {}[0])
    assert failure(check_op, *ops.LINEAR, like="linear").verdict == "undecided"


def test_zeros_are_not_taken_for_a_sum_over_every_axis():
    def forward(x):
        y = np.exp(x - x.max(1, keepdims=True))
        return y / y.sum(1, keepdims=True), x

    def backward(g, x):
        y = forward(x)[0]
        return y * (g - (g * y).sum(1, keepdims=True)) * (x.max() < 50)

    report = failure(check_op, forward, backward, like="softmax")
    assert not report.cause or "every axis" not in report.cause.text
