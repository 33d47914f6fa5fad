"""Functions of one element at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...core.example import Example
from ...core.expected import OUTPUT
from ...core.variant import ALPHA, Variant, constant
from ..inputs import data
from ..planter import Planter
from ..row import Row
from ..torch_op import Twin

# Each derivative as a function of the output, which is how it is usually written.
FROM_OUTPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}


def _activation(twin: Twin, *conventions: Variant, **options: Sequence[Any]) -> Row:
    def bugs(plant: Planter) -> Iterator[Variant]:
        def at_output(example: Example) -> Any:
            y = plant.ask(example, OUTPUT).value
            return {"inputs": {"x": y.astype(plant.op.precision.name)}}

        if not plant.backward:
            return
        if twin is F.relu:
            text = "the backward hands the upstream gradient on unchanged"
            yield plant.formula("mask", text, lambda g, x, y, _: g.clone())
        if slope := FROM_OUTPUT.get(twin.__name__):
            text = "a derivative written in terms of the output is given the input"
            yield plant.formula("wrong-argument", text, lambda g, x, y, _: g * slope(x))
        text = "a derivative written in terms of the input is given the output"
        yield plant.altered("wrong-argument", text, at_output)
        text = "the upstream gradient is multiplied by the function, not by its derivative"
        yield plant.formula("wrong-function", text, lambda g, x, y, _: g * y)
        for other, rule in FROM_OUTPUT.items():
            text = f"the derivative is that of {other}"
            yield plant.formula("wrong-function", text, lambda g, x, y, _, f=rule: g * f(y))

    return Row(twin, (data("x", "nf"),), options, conventions, bugs, elementwise=True)


NEGATIVE_SLOPE = constant("negative_slope", (1e-4, 0.9), "the negative slope")
GELU_TANH = Variant("gelu_tanh", "GELU takes its tanh form", option="approximate", value="tanh")
ROWS = {
    "sigmoid": _activation(F.sigmoid),
    "tanh": _activation(F.tanh),
    "relu": _activation(F.relu),
    "leaky_relu": _activation(F.leaky_relu, NEGATIVE_SLOPE, negative_slope=(0.01, 0.2, 0.5)),
    "elu": _activation(F.elu, ALPHA, alpha=(1.0, 0.5, 2.0)),
    "gelu": replace(
        _activation(F.gelu, GELU_TANH, approximate=("none", "tanh")),
        unfused=lambda x, **_: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    ),
    "silu": replace(_activation(F.silu), unfused=lambda x: x * x.sigmoid()),
    "softshrink": _activation(F.softshrink, lambd=(0.5, 1.0, 0.1)),
    "softplus": _activation(F.softplus, constant("beta", (1e-2, 100.0)), beta=(1.0, 0.5, 3.0)),
}
