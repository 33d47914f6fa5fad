"""Choosing examples. A space names each choice and lists its values, the simplest first."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .trial import Draw, Trial

Space = dict[str, Sequence[Any]]
RESEEDS = 4  # a smaller example holds other numbers, so each gets a few tries
SHRINK_BUDGET = 300


def sweep(space: Space, count: int, seed: int | Sequence[int], **fixed: Any) -> Iterator[Draw]:
    """Seeded draws in which every regime takes its turn, so that none is left to luck."""
    rng = np.random.default_rng(seed)
    names = list(space)
    picks = rng.integers(0, [len(space[name]) for name in names], (count, len(names)))
    for turn, (row, own_seed) in enumerate(zip(picks.tolist(), rng.integers(2**32, size=count))):
        draw = {name: space[name][pick] for name, pick in zip(names, row)}
        regimes = space["regime"]
        yield draw | {"regime": regimes[turn % len(regimes)], "seed": int(own_seed)} | fixed


def hypothesize(space: Space, count: int, seed: int, attempt: Callable[[Draw], bool]) -> None:
    """Let Hypothesis draw, until `attempt` returns False."""
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import arrays

    choices = {name: st.sampled_from(values) for name, values in space.items() if len(values) > 1}
    certain = {name: values[0] for name, values in space.items()}
    seeds, turns = st.integers(0, 2**32 - 1), itertools.count(0, 1009)
    raw = arrays(np.float64, st.integers(1, 12), elements=st.floats(-1e4, 1e4))

    class Enough(BaseException):
        """Leaves Hypothesis at once; the caller shrinks, and also has numbers to simplify."""

    @st.composite
    def draws(draw: st.DrawFn) -> Draw:
        chosen = certain | {name: draw(values) for name, values in choices.items()}
        chosen["seed"] = draw(seeds)
        if chosen["regime"] == "raw":
            chosen["raw"] = draw(raw)
        return chosen

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(draws())
    def run(draw: Draw) -> None:
        # Hypothesis often changes one choice and keeps the seed; new numbers tell more.
        if not attempt(draw | {"seed": draw["seed"] + next(turns)}):
            raise Enough

    try:
        run()
    except Enough:
        return


def shrink(trial: Trial, space: Space, retry: Callable[[Draw], Trial | None]) -> Trial:
    """Move each choice towards its simplest value while `retry` finds the same failure."""
    budget = SHRINK_BUDGET
    for _ in range(2):
        for name, values in space.items():
            if trial.draw.get(name) not in values:
                continue
            simpler = list(dict.fromkeys(values[: values.index(trial.draw[name])]))[:4]
            draws = (
                trial.draw | {name: value, "seed": trial.draw["seed"] + offset}
                for value in simpler
                for offset in range(RESEEDS)
            )
            for draw in draws:
                if (budget := budget - 1) < 0:
                    return trial
                if smaller := retry(draw):
                    trial = smaller
                    break
    return trial
