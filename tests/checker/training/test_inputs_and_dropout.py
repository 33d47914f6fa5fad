"""Recipes of real models: several inputs, frozen parameters, accumulation and dropout."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from scratchnet import InputError
from scratchnet_conformance import check_training
from tests.conftest import failure

RNG = np.random.default_rng(0)
SGD = {"loss": F.mse_loss, "optimizer": lambda params: torch.optim.SGD(params, lr=0.1)}
PAIRS = [(RNG.normal(size=(32, 4)), RNG.normal(size=(32, 8))) for _ in range(4)]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 8, bias=False)

    def forward(self, x, keep):
        return self.layer(x).masked_fill(~keep, 0)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, k, y: (x, k, y), lambda batch: batch),
        (lambda x, k, y: ((x, k), y), lambda batch: (*batch[0], batch[1])),
        (lambda x, k, y: ({"keep": k, "x": x}, y), lambda b: (b[0]["x"], b[0]["keep"], b[1])),
    ],
    ids=["flat", "tuple", "dict"],
)
def test_several_inputs(pack, unpack):
    def train(params, batches, masks=True):
        for x, keep, y in map(unpack, batches):
            error = x @ params["layer.weight"].T * keep - y
            gradient = (2 * error * (keep | (not masks))).T @ x / y.size
            params["layer.weight"] -= 0.1 * gradient
            yield (error**2).mean(), params, {"layer.weight": gradient}

    given = {"like": Masked(), "batches": [pack(x, y > 0.3, y) for x, y in PAIRS], **SGD}
    assert check_training(train, **given).passed
    report = failure(check_training, lambda p, b: train(p, b, masks=False), **given)
    assert (report.verdict, report.stage) == ("fault", "backward")


@pytest.mark.parametrize("moves", [False, True])
def test_a_frozen_parameter_and_two_halves(moves):
    def train(params, batches):
        for x, y in batches:
            errors = [
                a @ params["weight"].T + params["bias"] - b
                for a, b in zip(np.split(x, 2), np.split(y, 2))
            ]
            gradient = sum(2 * e.T @ a / e.size / 2 for e, a in zip(errors, np.split(x, 2)))
            params["weight"] -= 0.1 * gradient
            params["bias"] -= 0.01 * moves
            yield np.mean(np.square(errors)), params if moves else {"weight": params["weight"]}

    (like := nn.Linear(4, 8)).bias.requires_grad_(False)
    if moves:
        report = failure(check_training, train, like, batches=PAIRS, **SGD)
        assert report.cause.text == "bias is frozen, and yet it moves"
    else:
        assert check_training(train, like, batches=PAIRS, **SGD).passed


def dropping(rate=0.25, fresh=True, masks_backward=True, shown=lambda y, kept: {"1": y}):
    def train(params, batches):
        rng = np.random.default_rng(0)
        for x, y in batches:
            kept = (rng if fresh else np.random.default_rng(0)).random(y.shape) >= rate
            output = x @ params["0.weight"].T * kept / 0.75
            gradient = (2 * (output - y) * (kept | (not masks_backward)) / 0.75).T @ x / y.size
            params["0.weight"] -= 0.1 * gradient
            yield ((output - y) ** 2).mean(), params, {"0.weight": gradient}, shown(output, kept)

    return train


def with_dropout(zero=False):
    like = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout(0.25))
    like[0].weight.data *= not zero
    return {"like": like, "batches": PAIRS, **SGD}


def test_masks_come_from_the_outputs():
    assert check_training(dropping(), **with_dropout()).passed
    report = failure(check_training, dropping(masks_backward=False), **with_dropout())
    assert (report.verdict, report.stage, report.layer) == ("fault", "backward", "1")


@pytest.mark.parametrize(
    ("changes", "verdict", "words"),
    [
        ({"rate": 0.75}, "fault", "were dropped; expected 25%"),
        ({"fresh": False}, "fault", "draws the same mask as in the last step"),
        ({"shown": lambda y, kept: {}}, "undecided", "yield the output of 1"),
    ],
)
def test_masks_that_will_not_do(changes, verdict, words):
    report = failure(check_training, dropping(**changes), **with_dropout())
    assert report.verdict == verdict and words in report.headline


def test_zeros_that_hide_a_mask():
    report = failure(check_training, dropping(), **with_dropout(zero=True))
    assert report.verdict == "undecided" and "yield the mask itself" in report.headline
    assert check_training(dropping(shown=lambda y, kept: {"1": kept}), **with_dropout(True)).passed


def test_an_output_of_no_layer():
    with pytest.raises(InputError, match="dropout"):
        check_training(dropping(shown=lambda y, kept: {"dropout": y}), **with_dropout())
