"""Dropout. The twin keeps every element, and the mask is recovered from the candidate's output."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...core.example import Example
from ...core.expected import agrees
from ...core.variant import Variant, Variants, constant
from ...engine.attempt import Attempt
from ...explain.diagnosis import Explanation, Symptom
from ..inputs import data
from ..planter import Planter
from ..row import Row, wrapping


def _dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return x / (1 - p) if training else x.clone()


def _with_rate(example: Example) -> Example:
    training, p = example.options.get("training", True), example.options.get("p", 0.5)
    return replace(example, drop_rate=p if training else None)


def _keeping(row: Row, variants: Variants) -> Row:
    def complete(example: Example) -> Example:
        if example.options.get("p") == 0:  # keeping nothing is as useless as dropping all
            example = replace(example, options=example.options | {"p": 1.0})
        rate = _with_rate(example).drop_rate
        return replace(example, drop_rate=None if rate is None else 1 - rate)

    return replace(row, twin=lambda x, p=0.5, **o: row.twin(x, 1 - p, **o), complete=complete)


def _scaled_later(twin: Any, x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    return x * (1.0 if training else 1 - p)


def _masked_otherwise(plant: Planter, attempt: Attempt) -> bool:
    yours, unmasked = attempt.pair[0], plant.ask(attempt.example)
    return agrees(yours, replace(unmasked, value=unmasked.value * (yours != 0)))


def _bugs(plant: Planter) -> Iterator[Explanation]:
    text = "the backward hands the upstream gradient on unchanged"
    yield from [plant.formula("mask", text, lambda g, x, y, _: g.clone())] * plant.backward
    yield plant.bug("mask", "the mask is not applied to {tensor}", plant.ask)
    text = "the backward drops other elements than the forward did"
    yield from [Symptom("mask", text, partial(_masked_otherwise, plant))] * plant.backward


AT_TEST_TIME = Variant(
    "scaled_at_test_time",
    "dropout scales by 1 - p at test time, not in training",
    change=wrapping(_scaled_later),
)
KEEP = Variant("keep_probability", "p is the share that is kept", change=_keeping)
ROWS = {
    "dropout": Row(
        _dropout,
        (data("x", "nf"),),
        {"p": (0.5, 0.1, 0.8, 0.0), "training": (True, False)},
        (AT_TEST_TIME, KEEP, constant("p", (0.01, 0.95))),
        _bugs,
        complete=_with_rate,
        short=(1, 2, 3, 5, 60, 150),
        long=(400,),
    )
}
