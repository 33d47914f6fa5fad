"""The smallest example that fails in the same way."""

from typing import Any

import numpy as np

from scratchnet.plumbing.errors import InputError

from ..core.example import Choices
from ..engine import search
from ..engine.attempt import Attempt
from ..engine.check import Space
from .live import LiveCheck

RESEEDS = 3  # a smaller example holds other numbers, so each gets a few tries
BUDGET = 600  # of work
PROBES_WEIGH = 4  # on tiny arrays, where each operator costs the same


def _manner(attempt: Attempt) -> Any:
    breakage = attempt.breakage and (attempt.breakage.kind, attempt.breakage.stage)
    finite = not attempt.failing or bool(np.isfinite(attempt.pair[0]).all())
    return attempt.failed, breakage, attempt.culprit, finite


def shrunk(check: LiveCheck, failure: Attempt, space: Space) -> Attempt:
    plain = {name: values[-1] for name, values in check.plainer.items()}
    start = {**failure.example.choices, **plain}
    smallest, work = failure, 0.0
    tried: dict[str, Attempt | None] = {repr(start): failure}

    def alike(choices: Choices) -> Attempt | None:
        nonlocal work
        for seed in range(choices["seed"], choices["seed"] + RESEEDS):
            if work > BUDGET:
                return None
            try:
                attempt = check.attempt(check.example({**choices, "seed": seed}), evidence=0)
            except InputError:  # torch takes no such example
                return None
            work += attempt.work + PROBES_WEIGH * attempt.probing
            if _manner(attempt) == _manner(failure):
                return attempt
        return None

    def fails(choices: Choices) -> bool:
        nonlocal smallest
        if (key := repr(choices)) not in tried:
            tried[key] = alike(choices)
        smallest = tried[key] or smallest
        return tried[key] is not None

    # Each try on long axes is dear, so their length is settled first, from the shortest up.
    shorter = ({**start, "stretch": stretch} for stretch in check.shorter(start))
    start = next(filter(fails, shorter), start)
    rest = {name: values for name, values in space.items() if name != "stretch"}
    search.shrink(start, rest | check.plainer, fails, check.call.seed)
    return smallest
