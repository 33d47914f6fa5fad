"""Runs the user's optimiser through one example. Needs no torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.call import Call
from ..core.candidate import Breakage, Step, invoke, promoted, snapshot, unexpected
from ..core.example import Example
from ..core.expected import Key
from ..core.variant import Variants


def named(params: list[Array]) -> dict[str, Array]:
    return {f"of tensor {index}": array for index, array in enumerate(params)}


def made(call: Call, example: Example) -> tuple[Any, list[Array]]:
    """The user's step function, and the arrays that it may update in place."""
    held = [array.copy() for array in example.inputs.values()]
    step = invoke("make", "update", call.functions["make"], held, **example.keywords)
    if not callable(step):
        raise unexpected("your make returned", step, "a function step(grads)", "update")
    return step, held


def run(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    (step, held), before = made(call, example), example.inputs
    for index, grads in enumerate(example.batches):
        rate = {"lr": example.rates[index]} if example.rates else {}
        returned = invoke("step", "update", step, [g.copy() for g in grads], **rate)
        returned = held if returned is None else returned
        if not isinstance(returned, (list, tuple)) or len(returned) != len(before):
            expected = f"None or {len(before)} arrays"
            raise unexpected("your step returned", returned, expected, "update")
        after = named([snapshot(a, "a new parameter", "update", call.dtype) for a in returned])
        for new, old in zip(after.values(), before.values()):
            if new.shape != old.shape:
                text = f"a parameter of shape {old.shape} came back with shape {new.shape}"
                raise Breakage("contract", text, "update")
        moves = {Key("update", k): np.subtract(after[k], before[k], dtype=float) for k in after}
        yield Step(index + 1, moves, before, after, promoted=promoted(after.values(), call.dtype))
        before = after
