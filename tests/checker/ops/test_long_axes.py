"""Faults that show only past a block size are met on every seed."""

import numpy as np
import pytest
import torch
from torch import nn

from examples import styles
from scratchnet import ops
from scratchnet_conformance import check_op, scalar_graph
from tests.conftest import failure


def rms_norm(reads):
    def forward(x, eps=1e-6):
        scale = 1 / np.sqrt((x[..., :reads] ** 2).sum(-1, keepdims=True) / x.shape[-1] + eps)
        return x * scale, (x * scale, scale)

    def backward(g, cache):
        y, scale = cache
        return scale * (g - y * (g * y).mean(-1, keepdims=True))

    return forward, backward


def tiled_softmax(x):
    """Never rescales what the earlier tiles added up."""
    top, total = -np.inf, 0.0
    for start in range(0, x.shape[-1], 128):
        tile = x[..., start : start + 128]
        top = np.maximum(top, tile.max(-1, keepdims=True))
        total = total + np.exp(tile - top).sum(-1, keepdims=True)
    y = np.exp(x - top) / total
    return y, ops.OutputCache(y)


@pytest.mark.parametrize("block", [32, 1024, 4096])
def test_a_row_that_is_read_only_in_part(block):
    report = failure(check_op, *rms_norm(block), like="rms_norm")
    assert (
        report.cause.kind == "block"
        and f"passes at f = {block:,} and fails at f = {block + 1:,}" in report.cause.text
    )


def test_the_value_past_the_block():
    example = {"x": [[0.0] * 1024 + [1.0]], "eps": 1e-5}
    worst = failure(check_op, *rms_norm(1024), like="rms_norm", example=example).element
    assert (round(worst.yours, 1), round(worst.torch, 2)) == (316.2, 31.85)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("like", ["softmax", nn.Softmax(-1), lambda x: x.softmax(-1)], ids=type)
def test_tiles_that_are_never_rescaled(like, seed):
    pair = tiled_softmax, ops.softmax_backward
    assert failure(check_op, *pair, like=like, shapes="(n,f)", seed=seed).verdict == "fault"


def test_a_last_partial_block():
    def forward(x):
        return x[:, : x.shape[1] // 8 * 8].sum(1), x

    def backward(g, x):
        return np.broadcast_to(g[:, None], x.shape)

    report = failure(check_op, forward, backward, like=lambda x: x.sum(1), shapes="(n,f)")
    assert "only where f is a multiple of 8" in report.cause.text


@pytest.mark.parametrize(
    "wrong", [lambda n, f: n == 512, lambda n, f: f == 63, lambda n, f: min(n, f) > 128]
)
def test_sizes_on_and_under_a_block_and_two_long_axes(wrong):
    def backward(g, cache):
        return ops.tanh_backward(g, cache) * (1 + wrong(len(g), g.shape[-1]))

    assert failure(check_op, ops.tanh, backward, like="tanh").verdict == "fault"


def test_a_pass_says_what_it_covered():
    text = str(check_op(*rms_norm(None), like="rms_norm"))
    assert "(n,f) with n to 4,097, f to 4,097" in text and "options varied: eps" in text
    assert "options left alone: dim" in str(
        check_op(ops.softmax, ops.softmax_backward, like="softmax")
    )


def test_slow_code_gets_shorter_axes_and_is_told_so():
    report = check_op(*scalar_graph(styles.Value, np.tanh), like=torch.tanh, shapes="(n,f)")
    assert "4,097" not in report.covered[0] and "n to " in report.covered[0]


def test_a_size_in_a_cause_is_that_of_the_array():
    """A convolution's drawn width leaves out the kernel's reach."""

    def forward(x, weight):
        windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2], axis=2)
        output = np.einsum("ncwq,ocq->now", windows, weight)
        output[..., 64:] = 0
        return output, None

    shapes = "(n,c,w),(o,i,3)"
    report = failure(check_op, forward, lambda g, _: (None, None), like="conv1d", shapes=shapes)
    assert "passes at w = 66 and fails at w = 67" in report.cause.text
