"""Losses of a prediction and a target."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.example import Example
from ...core.expected import Expected
from ...core.layout import COLUMNS, ONE_HOT
from ...core.variant import Variant, constant
from ..inputs import Input, data, given
from ..planter import Planter, with_slope
from ..row import Row
from ..torch_op import Twin
from . import loss_conventions as c
from .softmax import unfused_softmax

REDUCTION = {"reduction": ("mean", "sum", "none")}
REDUCTIONS = (c.SUM, c.MEAN_OVER_ROWS, c.UNREDUCED, c.ROW_SUMS, c.ROW_MEANS, COLUMNS)
COLUMNS_HIT = "[:, target] selects whole columns, where [arange(n), target] belongs"
CROSSED = "a prediction (n, 1) is broadcast against a target (n,)"


def crossed(twin: Twin, x: Tensor, target: Tensor, **options: Any) -> Any:
    return twin(*torch.broadcast_tensors(x.reshape(-1, 1), target.flatten()), **options)


def _bugs(plant: Planter) -> Iterator[Variant]:
    yield plant.twin("shape", CROSSED, lambda *x, **options: crossed(plant.op.twin, *x, **options))


def whole_columns(twin: Twin, x: Tensor, target: Tensor, **options: Any) -> Any:
    hit = (target[:, None] == torch.arange(x.shape[1], device=x.device)).any(0).to(x.dtype)
    return with_slope(x, twin(x, target, **options), (x.softmax(-1) - hit) / len(x))


def _class_bugs(plant: Planter) -> Iterator[Variant]:
    def target_only(example: Example) -> Expected:
        expected, hot = plant.ask(example), np.eye(example.classes)[example.inputs["target"]]
        return replace(expected, value=expected.value * hot)

    twin, text = plant.op.twin, "the softmax is applied twice"
    yield plant.twin("wrong-function", text, lambda x, t, **o: twin(x.softmax(-1), t, **o))
    yield plant.twin("wrong-axis", COLUMNS_HIT, partial(whole_columns, twin))
    text = "only the diagonal of the softmax's Jacobian: the other classes get no gradient"
    yield plant.bug("missing-term", text, target_only)


def _regression(twin: Twin, *conventions: Variant, **options: Sequence[Any]) -> Row:
    inputs = data("prediction", "nf"), given("target", "nf")
    return Row(twin, inputs, REDUCTION | options, REDUCTIONS + conventions, _bugs)


def _binary(twin: Twin, first: Input, *conventions: Variant, **more: Any) -> Row:
    inputs = first, given("target", "nf", "target")
    extras = (given("weight", "nf", "weights"), *more.pop("extras", ()))
    conventions = (*conventions, *c.GUARDS, *REDUCTIONS, c.HARD_TARGETS)
    return Row(twin, inputs, REDUCTION, conventions, _bugs, extras=extras, **more)


def _classes(twin: Twin, first: str, *conventions: Variant, **options: Sequence[Any]) -> Row:
    return Row(
        twin,
        (data(first, "nc"), given("target", "n", "index", "c")),
        {**REDUCTION, "ignore_index": (-100, 0, 1), **options},
        (*conventions, *c.GUARDS, c.SUM, c.UNREDUCED, c.MEAN_OVER_CLASSES, ONE_HOT, COLUMNS),
        extras=(given("weight", "c", "weights"),),
        ranks=(),
        logits=True,
        settle=lambda sizes, _: sizes.update(c=max(sizes["c"], 2)),  # one class is a feature
        complete=lambda example: replace(example, classes=example.inputs[first].shape[-1]),
    )


ROWS = {
    "mse_loss": _regression(F.mse_loss, c.HALF),
    "l1_loss": _regression(F.l1_loss),
    "huber_loss": _regression(
        F.huber_loss, constant("delta", (1e-2, 100.0)), delta=(1.0, 0.3, 2.5)
    ),
    "binary_cross_entropy": _binary(
        F.binary_cross_entropy,
        data("p", "nf", "probability"),
        *(c.FOR_LOGITS, c.BOTH_GUARDS),
        unfused=lambda p, t, **_: -(t * p.log() + (1 - t) * (1 - p).log()).mean(),
    ),
    "binary_cross_entropy_with_logits": _binary(
        F.binary_cross_entropy_with_logits,
        data("logits", "nf"),
        extras=[given("pos_weight", "f", "weights")],
    ),
    "cross_entropy": replace(
        _classes(
            F.cross_entropy,
            "logits",
            c.PROBABILITIES,
            c.FOR_LOGITS,
            label_smoothing=(0.0, 0.1, 0.4),
        ),
        bugs=_class_bugs,
        unfused=lambda x, t, **options: F.nll_loss(unfused_softmax(x).log(), t, **options),
    ),
    "nll_loss": _classes(F.nll_loss, "log_p", c.PROBABILITIES),
}
