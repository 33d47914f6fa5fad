"""What the adapters catch and refuse. docs/checking.md holds an example of each style."""

import numpy as np
import pytest

from examples import styles
from scratchnet import InputError, ops
from scratchnet_conformance import check_op, check_optimizer, layer, loss
from tests.conftest import failure


class StaleMask:
    mask = None

    def forward(self, x):
        self.mask = x > 0 if self.mask is None else self.mask
        return np.maximum(x, 0)

    def backward(self, g):
        return g * self.mask


class InDicts:
    def __init__(self, weight):
        self.params, self.grads = {"W": weight}, {}

    def forward(self, x):
        y, self.cache = ops.linear(x, self.params["W"])
        return y

    def backward(self, g):
        dx, self.grads["W"] = ops.linear_backward(g, self.cache)
        return dx


class SquaredError:
    def forward(self, y, t):
        self.error = y - t
        return np.mean(self.error**2)

    def backward(self):
        return 2 * self.error / self.error.size


def test_state_from_an_earlier_batch_shows():
    assert failure(check_op, *layer(StaleMask), like="relu").stage == "backward"
    assert check_op(*layer(StaleMask, reused=False), like="relu").passed


def test_parameters_in_dicts():
    pair = layer(InDicts, ["params.W"], ["grads.W"])
    assert check_op(*pair, like="linear", shapes="(n,i),(o,i)").passed


def test_a_loss_object():
    mse = SquaredError()
    assert check_op(*loss(mse.forward, mse.backward), like="mse_loss").passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda w, b: styles.Dense(*w.shape), ["w", "b"], ["dW", "db"]), "Expected one of: W, b"),
        ((styles.Dense, ["W", "b"], ["dW", "db"]), "calls make with the 2 parameter arrays"),
        ((styles.Dense, ["W", "b"], ["dW"]), "one name in grads="),
        ((styles.ReLU(),), "takes a class"),
    ],
)
def test_a_wrongly_set_up_adapter_is_no_fault(arguments, message):
    with pytest.raises(InputError, match=message):
        check_op(*layer(*arguments), like="linear")


def test_names_that_torch_lacks_are_pointed_out():
    def make(params, lr, wd=0.0):
        return lambda grads: styles.descend(dict(enumerate(params)), grads, lr)

    assert "not varied, as torch has no such name: wd" in str(check_optimizer(make, like="SGD"))
    with pytest.raises(InputError, match="'speed'"):
        check_optimizer(lambda params, speed: None, like="SGD")


def test_a_dropout_mask_that_never_changes_is_a_convention():
    def forward(x):
        mask = 2.0 * (np.random.default_rng(0).random(x.shape) < 0.5)
        return x * mask, mask

    assert failure(check_op, forward, np.multiply, like="dropout").accept == ["fixed_mask"]
