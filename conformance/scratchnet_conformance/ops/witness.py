"""A second witness: whose side finite differences of the user's own forward take."""

from dataclasses import replace

import numpy as np

from ..core.arrays import cast
from ..core.candidate import Breakage
from ..engine.attempt import Attempt
from ..engine.check import Check
from ..engine.verdict import worst_element


def witness(check: Check, attempt: Attempt) -> str:
    example, first = attempt.example, attempt.failing[0]
    key = next((key for key in first.wrong if key.stage == "backward"), None)
    worst = worst_element(key, *first.pair(key)) if key else None
    if key is None or worst is None or example.drop_rate is not None:
        return ""

    def weighted(shift: float) -> float:
        inputs = {name: cast(array, "float64").copy() for name, array in example.inputs.items()}
        inputs[key.name][tuple(worst.index)] += shift
        results = next(check.run(replace(example, inputs=inputs))).results
        return float(sum(map(np.vdot, results.values(), example.upstream)))

    step = check.call.precision.eps ** (1 / 3)
    try:
        slope, other = ((weighted(h) - weighted(-h)) / (2 * h) for h in (step, 3 * step))
    except (Breakage, ValueError):
        return ""
    mine, torchs, noise = abs(slope - worst.yours), abs(slope - worst.torch), abs(slope - other)
    agree = "Finite differences of your own forward agree with"
    if torchs + noise < mine / 4 or (np.isnan(mine) and torchs <= 4 * noise):
        return f"{agree} torch."
    if mine + noise < torchs / 4:
        return f"{agree} your backward: look at the forward."
    if 4 * noise < min(mine, torchs):
        return f"{agree} neither your backward nor torch."
    return "Finite differences are too coarse here to take a side."
