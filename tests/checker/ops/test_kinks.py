"""Kinks and ties."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from scratchnet_conformance import check_op, elementwise
from tests.conftest import failure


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


@pytest.mark.parametrize(
    ("shares", "valid"), [((1, 0), True), ((0.3, 0.7), True), ((1, 1), False), ((0, 0), False)]
)
def test_the_shares_of_a_tie_add_up(shares, valid):
    def backward(g, cache):
        a, b = cache
        return g * np.where(a == b, shares[0], a > b), g * np.where(a == b, shares[1], a < b)

    arguments = lambda a, b: (np.maximum(a, b), (a, b)), backward, torch.maximum
    if valid:
        assert check_op(*arguments, shapes="(n,f),(n,f)").other_subgradient
    else:
        assert failure(check_op, *arguments, shapes="(n,f),(n,f)").cause.kind == "ties"


SHARES = {
    "even": lambda tied: tied / tied.sum(-1, keepdims=True),
    "last": lambda tied: tied & (tied[..., ::-1].cumsum(-1)[..., ::-1] == 1),
    "random": lambda tied: (
        (w := tied * np.sin(np.arange(tied.size) + 1).reshape(tied.shape) ** 2)
        / w.sum(-1, keepdims=True)
    ),
    "all": lambda tied: tied,
}
LARGEST = {
    "amax": lambda z: z.amax(-1),
    "max": lambda z: z.max(-1).values,
    "pool": lambda z: F.max_pool1d(z[:, None], 3)[:, 0, 0],
}


@pytest.mark.parametrize("largest", LARGEST)
@pytest.mark.parametrize("share", SHARES)
def test_ties_behind_another_op(share, largest):
    def forward(x, bias):
        z = np.tanh(x + bias[..., None])
        return z.max(-1), z

    def backward(g, z):
        d = g[..., None] * SHARES[share](z == z.max(-1, keepdims=True)) * (1 - z * z)
        return d, d.sum(-1)

    def like(x, bias):
        return LARGEST[largest]((x + bias[..., None]).tanh())

    if share == "all":
        assert failure(check_op, forward, backward, like, shapes="(n,3),(n)").cause.kind == "ties"
    else:
        assert check_op(forward, backward, like, shapes="(n,3),(n)", profile="quick")
