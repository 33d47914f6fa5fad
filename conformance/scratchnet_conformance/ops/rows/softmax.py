"""Softmax and its logarithm."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...core.layout import COLUMNS
from ...core.variant import Variant
from ..inputs import data
from ..planter import Planter
from ..row import Row
from ..torch_op import Twin


def unfused_softmax(x: Tensor, dim: int = -1) -> Tensor:
    return (exp := x.exp()) / exp.sum(dim, keepdim=True)


def _softmax(twin: Twin, unfused: Twin, along: Callable[[Tensor, Tensor, Any], Tensor]) -> Row:
    """`along(g, y, axis)` is the backward."""

    def bugs(plant: Planter) -> Iterator[Variant]:
        text = "it normalises over the whole array, not along one axis"
        yield plant.twin("wrong-axis", text, lambda x, dim: twin(x.flatten(), 0).reshape(x.shape))
        if not plant.backward:
            return
        for axis, place in ((-1, "the last axis"), (0, "axis 0"), (None, "all axes")):
            yield plant.formula(
                "ignored-option" if axis == -1 and "dim" in plant.example.passed else "wrong-axis",
                f"the backward always sums over {place}",
                lambda g, x, y, _, axis=axis: along(g, y, axis),
            )
        text = "the backward uses the input where the output belongs"
        yield plant.formula("wrong-argument", text, lambda g, x, y, o: along(g, x, o["dim"]))
        text = "the backward uses log-probabilities where probabilities belong"
        yield plant.formula(
            "wrong-argument", text, lambda g, x, y, o: g - y * g.sum(o["dim"], True)
        )

    inputs, options = (data("x", "nf"),), {"dim": (-1, 0, 1)}
    return Row(
        twin, inputs, options, (COLUMNS,), bugs, required=["dim"], unfused=unfused, logits=True
    )


ROWS = {
    "softmax": _softmax(
        F.softmax, unfused_softmax, lambda g, y, axis: y * (g - (g * y).sum(axis, keepdim=True))
    ),
    "log_softmax": _softmax(
        F.log_softmax,
        lambda x, dim: x - x.logsumexp(dim, keepdim=True),
        lambda g, y, axis: g - y.exp() * g.sum(axis, keepdim=True),
    ),
}
