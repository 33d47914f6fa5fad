"""Runs the user's optimiser through one example. Needs no torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.arrays import handed, viewed
from ..core.call import Call
from ..core.candidate import Breakage, Step, invoke, misfit, promotion, snapshot, unexpected
from ..core.example import Example
from ..core.expected import Key
from ..core.keywords import declared
from ..core.variant import Variants


def named(params: list[Array]) -> dict[str, Array]:
    return {f"of tensor {index}": array for index, array in enumerate(params)}


def made(call: Call, example: Example) -> tuple[Any, list[Array]]:
    """The user's step function, and the arrays that it may update in place."""
    held = [handed(array, call.dtype) for array in example.inputs.values()]
    step = invoke("make", "update", call.functions["make"], held, **example.keywords)
    if not callable(step):
        raise misfit("your make returned", step, "a function step(grads), such as a bound method")
    return step, held


def rate_keyword(step: Any) -> str:
    return next((word for word in declared(step, 1) if word in ("lr", "learning_rate")), "")


def run(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    (step, held), before = made(call, example), example.inputs
    lent: list[Any] = []
    keyword = rate_keyword(step) or "lr"
    for index, grads in enumerate(example.batches):
        rate = {keyword: example.rates[index]} if example.rates else {}
        grads = [g if g is None else handed(g, call.dtype) for g in grads]
        given = [g if g is None else viewed(g.copy(), example.view) for g in grads]
        # Earlier ones too, since state may be an alias of a gradient.
        lent = [*lent[: len(grads)], *lent[-len(grads) :], *zip(given, grads)]
        returned = invoke("step", "update", step, list(given), **rate)
        if any(g is not None and g.tobytes() != ours.tobytes() for g, ours in lent):
            raise Breakage("mutation", "your step edits a gradient that it was given", "update")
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
        yield Step(index + 1, moves, before, after, needs=promotion(after.values(), call.dtype))
        before = after
