"""Products with a matrix, and looking up its rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from ...core.example import Example
from ...core.expected import Key
from ...core.layout import DENSE_LAYOUTS
from ...core.variant import Variant
from ..inputs import data, given, parameter
from ..planter import Planter
from ..row import Options, Row, Sizes


def _linear_bugs(plant: Planter) -> Iterator[Variant]:
    def after_update(rate: float, example: Example) -> Any:
        step = rate * plant.ask(example, Key("backward", "weight")).value
        return {"inputs": example.inputs | {"weight": example.inputs["weight"] - step}}

    text = "the weights are updated before the gradient passes through them"
    for rate in (1.0, 0.5, 0.1, 0.05, 0.01, 0.001) if plant.key == ("backward", "x") else ():
        yield plant.altered("stale-weights", text, partial(after_update, rate))


def _embedding_bugs(plant: Planter) -> Iterator[Variant]:
    def only_the_last(example: Example) -> Any:
        indices, (g,) = example.inputs["indices"], example.upstream
        kept = np.zeros(indices.size, bool)
        kept[indices.size - 1 - np.unique(indices.ravel()[::-1], return_index=True)[1]] = True
        return {"batches": [[g * kept.reshape(*indices.shape, 1)]]}

    text = "a repeated index counts once, as with `grad[indices] += g`; np.add.at counts each"
    yield from [plant.altered("repeated-indices", text, only_the_last)] * plant.backward


def _settle_embedding(sizes: Sizes, options: Options) -> None:
    if options.get("padding_idx") is not None and "v" in sizes:
        sizes["v"] = max(sizes["v"], options["padding_idx"] + 1)


ROWS = {
    "linear": Row(
        F.linear,
        (data("x", "ni"), parameter("weight", "oi"), parameter("bias", "o")),
        conventions=DENSE_LAYOUTS,
        bugs=_linear_bugs,
        optional=1,
    ),
    "matmul": Row(torch.matmul, (data("a", "ni"), data("b", "io"))),
    "embedding": Row(
        F.embedding,
        (given("indices", "n", "index", "v"), parameter("weight", "vf")),
        {"padding_idx": (None, 0, 1)},
        bugs=_embedding_bugs,
        settle=_settle_embedding,
    ),
}
