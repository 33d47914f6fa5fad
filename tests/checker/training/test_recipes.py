"""Loops of real recipes. torch's own loop stands in for the user's, with one thing changed."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR

from scratchnet import load_mnist
from scratchnet_conformance import check_training
from tests.collection.parts import seeded
from tests.conftest import failure

RNG = np.random.default_rng(0)
BATCHES = [(RNG.normal(size=(8, 4)), RNG.integers(3, size=8)) for _ in range(10)]


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


def perceptron(activation=nn.Tanh):
    layers = lambda: (nn.Linear(4, 5), activation(), nn.Linear(5, 5), activation(), nn.Linear(5, 3))  # noqa: E731
    return seeded(lambda: nn.Sequential(*layers()))


def loop(module, loss=F.cross_entropy, optimizer=sgd, before=None, yields=dict, grads=True):
    def train(params, batches):
        model = copy.deepcopy(module).double()
        model.load_state_dict({name: torch.tensor(array) for name, array in params.items()})
        stepper = optimizer(model.parameters())
        for index, (x, y) in enumerate(batches):
            model.zero_grad()
            (value := loss(model(torch.tensor(x)), torch.tensor(y))).backward()
            if before:
                before(model, stepper, index)
            stepper.step()
            gradients = {name: p.grad for name, p in model.named_parameters()}
            yield (value, yields(model.state_dict()), gradients)[: 2 + grads]

    return train


def check(train, like, **keywords):
    usual = {"loss": F.cross_entropy, "optimizer": sgd, "batches": BATCHES}
    return check_training(train, like, **usual | keywords)


class SharingPool(nn.Module):
    """Max-pooling whose backward gives each tied maximum `share(tied)` of the gradient."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        windows = x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(-2)
        top = windows.detach().amax(-1, keepdim=True)
        return top[..., 0] + (
            (windows - windows.detach()) * self.share((windows == top).double())
        ).sum(-1)


@pytest.mark.parametrize("grads", [True, False], ids=["gradients", "updates"])
def test_tied_maxima_on_real_digits(grads):
    def cnn(pool):
        layers = lambda: (nn.Conv2d(1, 2, 3), nn.ReLU(), pool, nn.Flatten(), nn.Linear(338, 10))  # noqa: E731
        model = seeded(lambda: nn.Sequential(*layers()))
        nn.init.constant_(model[0].bias, 0.1)
        return model

    digits = load_mnist().train
    rows = [slice(start, start + 4) for start in range(0, 24, 4)]
    batches = [
        (digits.inputs(r, "float64").reshape(-1, 1, 28, 28), digits.y[r].astype(int)) for r in rows
    ]
    like = cnn(nn.MaxPool2d(2))
    even = cnn(SharingPool(lambda tied: tied / tied.sum(-1, keepdim=True)))
    assert check(loop(even, grads=grads), like, batches=batches)
    report = failure(
        check, loop(cnn(SharingPool(lambda tied: tied)), grads=grads), like, batches=batches
    )
    assert report.step == 1 and report.cause.kind == "ties"
    assert {t.status for t in report.tensors if t.name.endswith("0.bias")} >= {"wrong"}


@pytest.mark.parametrize(
    ("slope", "valid"), [(1.0, True), (0.5, True), (1.5, False), (-0.5, False)]
)
def test_a_kink_in_a_loop(slope, valid):
    class Relu(nn.Module):
        def forward(self, x):
            return x * torch.where(x == 0, slope, (x > 0).double())

    def net(activation):
        model = seeded(lambda: nn.Sequential(nn.Linear(4, 3), activation))
        nn.init.zeros_(model[0].bias)
        return model

    batches = [(x * (np.arange(8) > 0)[:, None], y) for x, y in BATCHES]
    arguments = loop(net(Relu())), net(nn.ReLU())
    assert (
        check(*arguments, batches=batches)
        if valid
        else failure(check, *arguments, batches=batches).element
    )


@pytest.mark.parametrize("misspelt", [False, True])
def test_buffers_that_are_not_yielded(misspelt):
    def yields(state):
        return {
            k.replace("running", "moving"): v
            for k, v in state.items()
            if misspelt or "running" not in k
        }

    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
    report = failure(check, loop(model, yields=yields), model)
    assert report.verdict == "undecided" and "0.running_mean" in report.headline


def test_a_run_that_ends_early_is_undecided():
    batches = [(x * (np.nan if index == 1 else 1), y) for index, (x, y) in enumerate(BATCHES)]
    momentum = lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9)  # noqa: E731
    report = failure(check, loop(perceptron()), perceptron(), batches=batches, optimizer=momentum)
    assert report.verdict == "undecided" and "step 2 of 10" in report.headline


@pytest.mark.parametrize("name", ["0.weight", "2.weight"])
def test_tied_weights_yielded_once(name):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    model[2].weight = model[0].weight
    assert check(
        loop(model, yields=lambda state: {k: v for k, v in state.items() if k != name}), model
    )


def test_an_optimiser_built_from_the_callers_module():
    model = perceptron()
    before = model[0].weight.clone()
    adagrad = lambda params: torch.optim.Adagrad(params, lr=0.1)  # noqa: E731
    assert check(
        loop(model, optimizer=adagrad),
        model,
        optimizer=lambda _: adagrad([{"params": model.parameters()}]),
    )
    assert torch.equal(model[0].weight, before)


def test_a_missing_mean_under_adam_has_two_readings():
    def summed(model, *_):
        for p in model.parameters():
            p.grad *= 8

    train = loop(perceptron(), optimizer=torch.optim.Adam, before=summed, grads=False)
    report = failure(check, train, perceptron(), optimizer=torch.optim.Adam)
    assert report.verdict == "undecided"
    assert all(
        part in report.headline for part in ("eps is 1.25e-09", "8 times", "Yield the gradients")
    )


@pytest.mark.parametrize(
    ("name", "times", "kind"), [("0.bias", 1 / 8, "size-factor"), ("2.weight", 1.03, "factor")]
)
def test_a_bug_that_changes_nothing_is_no_cause(name, times, kind):
    train = loop(
        perceptron(nn.ReLU), before=lambda model, *_: model.get_parameter(name).grad.mul_(times)
    )
    assert failure(check, train, perceptron(nn.ReLU)).cause.kind == kind


def test_means_over_unequal_counts():
    def halves(output, y):
        return (F.cross_entropy(output[:4], y[:4]) + F.cross_entropy(output[4:], y[4:])) / 2

    batches = [(x, np.append(y[:-1], -100)) for x, y in BATCHES]
    report = failure(check, loop(perceptron(), loss=halves), perceptron(), batches=batches)
    assert report.cause.kind == "accumulation"


@pytest.mark.parametrize("shift", [0, 1])
def test_a_schedule(shift):
    def rate(model, stepper, index):
        stepper.param_groups[0]["lr"] = 0.05 * (1 + np.cos(np.pi * (index + shift) / 12))

    arguments = loop(perceptron(), before=rate), perceptron()
    scheduler = lambda optimizer: CosineAnnealingLR(optimizer, 12)  # noqa: E731
    if shift:
        assert "one step ahead" in failure(check, *arguments, scheduler=scheduler).cause.text
    else:
        assert check(*arguments, scheduler=scheduler)
        assert failure(check, *arguments).cause.kind == "schedule"


@pytest.mark.parametrize("grads", [True, False])
@pytest.mark.parametrize("how", ["torch's", "exact", "singly"])
def test_clipping(how, grads):
    def clip(model, *_):
        parameters = list(model.parameters())
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        for group in (
            [[p] for p in parameters] if how == "singly" else [parameters] * (how != "exact")
        ):
            nn.utils.clip_grad_norm_(group, 0.1)
        for p in parameters * (how == "exact"):
            p.grad *= min(1, 0.1 / norm)

    arguments = loop(perceptron(), before=clip, grads=grads), perceptron()
    if how == "singly":
        assert "on its own" in failure(check, *arguments, clip=0.1).cause.text
    else:
        assert check(*arguments, clip=0.1)
        assert how == "exact" or check(
            *arguments, clip=lambda ps: nn.utils.clip_grad_norm_(ps, 0.1)
        )


@pytest.mark.thorough
def test_a_loose_bound_blames_neither_the_backward_nor_float32():
    def deep():
        blocks = lambda: [nn.TransformerEncoderLayer(4, 1, 8, 0.0, "gelu") for _ in range(4)]  # noqa: E731
        return seeded(lambda: nn.Sequential(*blocks(), nn.Linear(4, 3)))

    faulty = deep()
    faulty[1].linear1.register_forward_hook(lambda module, x, y: y * 1.01)
    report = failure(check, loop(faulty), deep())
    assert "in the backward" not in report.fails_on and not report.cause
    assert not any(t.status == "ok" for t in report.tensors if t.stage != "update")
