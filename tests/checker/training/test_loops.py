"""Checks of training loops."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from scratchnet import prepare
from scratchnet_conformance import check_training
from scratchnet_conformance.suite.wiring import as_loop
from tests.conftest import failure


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
