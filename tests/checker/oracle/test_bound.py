"""The bound holds torch's own float32 for every kind of operator, and still sees small errors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from scratchnet_conformance import check_op, check_optimizer
from scratchnet_conformance.core.precision import FLOAT32, PRECISIONS
from scratchnet_conformance.oracle.bound import Bound, composites
from tests.conftest import each
from tests.torch_as_candidate import CUSTOM, ROWS, of_custom, of_row


@pytest.mark.parametrize("name", ROWS)
def test_known_ops(name):
    assert check_op(*of_row(name), like=name, dtype="float32").resolution < 1e-3


@pytest.mark.parametrize("name", each(CUSTOM, 2))
def test_other_ops(name):
    like, shapes = CUSTOM[name]
    report = check_op(*of_custom(like), like=like, shapes=shapes, dtype="float32", profile="quick")
    assert report.resolution < 1e-3


@pytest.mark.parametrize(
    "name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax"]
)
def test_optimizers(name):
    def make(params, lr, weight_decay):
        tensors = [torch.from_numpy(p) for p in params]
        optimizer = getattr(torch.optim, name)(tensors, lr=lr, weight_decay=weight_decay)

        def step(grads):
            for tensor, g in zip(tensors, grads):
                tensor.grad = torch.from_numpy(g)
            optimizer.step()

        return step

    assert check_optimizer(make, like=name, dtype="float32").resolution < 1e-3


@given(st.integers(1, 500), st.integers(0, 99))
def test_a_sum_is_charged_by_its_length(count, seed):
    x = torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    with Bound(FLOAT32) as bound:
        total = x.sum()
    assert bound.error(total).item() == pytest.approx(
        (count + 8) * bound.eps * x.abs().sum().item()
    )


def test_errors_follow_views_and_in_place_changes():
    x = torch.ones(2, 3, dtype=torch.float64)
    with Bound(FLOAT32) as bound:
        x.T[1].add_(1000.0)
    errors = bound.error(x) / bound.eps
    assert (errors[:, 1] > 4000).all() and (errors[:, ::2] == 4).all()


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_formulas_of_the_gpus_fused_cells(kind):
    cell, lstm = kind(3, 4).double(), kind is torch.nn.LSTMCell
    x, h, c, g = (torch.randn(2, size, dtype=torch.float64) for size in (3, 4, 4, 4))
    expected = cell(x, (h, c))[0] if lstm else cell(x, h)
    parts = x @ cell.weight_ih.T, h @ cell.weight_hh.T, c if lstm else h, cell.bias_ih, cell.bias_hh
    if lstm:
        output, new, gates = composites.lstm_cell(*parts)
        grad_bias = composites.lstm_cell_backward(g, None, c, new, gates, True)[-1]
    else:
        output, workspace = composites.gru_cell(*parts)
        grad_bias = composites.gru_cell_backward(g, workspace, True)[-1]
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(grad_bias, torch.autograd.grad(expected, cell.bias_hh, g)[0])


def test_the_deviation_of_a_constant_row_is_a_kink():
    """torch's float32 finds a spread in this row, where its float64 finds none."""
    like, shapes = CUSTOM["moments"]
    example = {"x1": [[-1.9578057527542114] * 5, [1.0, 2.0, 4.0, 0.0, 3.0]], "upstream": [1.0, 1.0]}
    assert check_op(
        *of_custom(like), like=like, shapes=shapes, example=example, dtype="float32"
    ).passed


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_a_mask_of_minus_infinity_leaves_the_other_places_bounded(dtype):
    x = torch.linspace(-1, 1, 9, dtype=torch.float64).view(3, 3)
    with Bound(PRECISIONS[dtype]) as bound:
        masked = x.masked_fill(torch.ones(3, 3, dtype=torch.bool).triu(1), -torch.inf)
        weights = (torch.cat([masked * 2, x], -1) / 3).softmax(-1)
    assert bound.error(weights).max() < 50 * bound.eps
