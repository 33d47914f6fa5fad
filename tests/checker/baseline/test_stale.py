"""A replay is green only while torch would still give the stored answers."""

import pytest

from tests.checker.baseline.test_baselines import NO_TORCH

TRAINING = """
import torch
import torch.nn.functional as F
from torch import nn
from scratchnet_conformance import check_training

def recipe(squash=nn.LeakyReLU(0.1), loss=lambda y, t: F.mse_loss(y, t), kind=torch.optim.SGD,
           momentum=0.5, last=9, frozen=False):
    model = nn.Sequential(nn.Linear(2, 3), squash, nn.Hardtanh(-99, 90 + last), nn.Linear(3, 1))
    model[0].bias.requires_grad_(not frozen)
    return dict(like=model.double(), loss=loss, optimizer=lambda p: kind(p, 0.1, momentum=momentum))

def schedule(optimizer, steps, late=1):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 - t / steps * late ** (t > 45))

def train(params, batches):
    model, loss, optimizer = recipe().values()
    model.load_state_dict({k: torch.from_numpy(p) for k, p in params.items()})
    scheduler = schedule(optimizer := optimizer(model.parameters()), len(batches))
    for x, y in batches:
        model.zero_grad()
        (value := loss(model(torch.from_numpy(x)), torch.from_numpy(y))).backward()
        optimizer.step(), scheduler.step()
        yield value, model.state_dict()

def test_loop():
    batches = [(torch.randn(4, 2), torch.randn(4, 1)) for _ in range(50)]  # not seeded
    check_training(train, **recipe(), batches=batches, scheduler=lambda o: schedule(o, 50))
"""
OP = """
import numpy as np
from scratchnet_conformance import check_op

class Settings:
    SLOPE = 2.0

class Scaled:
    def __call__(self, x):
        return x * Settings.SLOPE

like = Scaled()

def test_op():
    check_op(lambda x: (2 * x, x), lambda g, x: 2 * g, like=like, shapes="(n)")

def test_example():
    example = {"x": np.array([[1.0, 2.0]])}
    check_op(lambda x: (np.tanh(x), x), lambda g, x: g / np.cosh(x) ** 2, "tanh", example=example)
"""
CHANGES = {
    "**recipe(squash=nn.Tanh())": "layer 2 of like was like.1: LeakyReLU*",
    "**recipe(squash=nn.LeakyReLU(0.2))": "like.1.negative_slope was 0.1*0.2",
    "**recipe(last=8)": "like.2.max_val was 99*",
    "**recipe(frozen=True)": "like.0.bias.requires_grad was True*",
    "**recipe(loss=lambda y, t: F.l1_loss(y, t))": "the torch side now gives another loss",
    "**recipe(kind=torch.optim.RMSprop)": "the optimiser was SGD*",
    "**recipe(momentum=0.6)": "its groups*momentum* was 0.5*",
    "schedule(o, 50, 0.5)": "the rates of step 47*",
}


def test_any_change_to_a_recipe(pytester, in_process):
    pytester.makepyfile(test_mine=TRAINING)
    for mode in ("record", "replay"):
        in_process(f"--scratchnet-{mode}=base").assert_outcomes(passed=1)
    for change, said in CHANGES.items():
        old = "**recipe()" if "recipe" in change else "schedule(o, 50)"
        pytester.makepyfile(test_mine=TRAINING.replace(old, change))
        (result := in_process("--scratchnet-replay=base")).assert_outcomes(failed=1)
        result.stdout.fnmatch_lines([f"*is stale: {said}*"])


@pytest.mark.parametrize("torch_at_hand", [True, False])
def test_a_function_and_an_example(pytester, in_process, torch_at_hand):
    pytester.makepyfile(test_mine=OP)
    in_process("--scratchnet-record=base").assert_outcomes(passed=2)
    pytester.makeconftest("" if torch_at_hand else NO_TORCH.replace("hypothesis=None, ", ""))
    run = in_process if torch_at_hand else pytester.runpytest_subprocess
    run("--scratchnet-replay=base").assert_outcomes(passed=2)
    pytester.makepyfile(test_mine=OP.replace("= 2.0", "= 2.5").replace("1.0, 2.0", "2.0, 1.0"))
    (result := run("--scratchnet-replay=base")).assert_outcomes(failed=2)
    said = "now gives another output" if torch_at_hand else "was edited"
    result.stdout.fnmatch_lines([f"*is stale: *{said}*", "*is stale: the sum over example*"])
