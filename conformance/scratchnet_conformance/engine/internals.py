"""All of Hypothesis's semi-private parts are used only here."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from hypothesis import control
from hypothesis.internal.conjecture import junkdrawer, providers
from hypothesis.strategies import SearchStrategy

from .check import Space


class Chosen(SearchStrategy[dict[str, Any]]):
    """One value for each name of a space.

    `fixed_dictionaries` of `sampled_from` would mean the same. But Hypothesis then copies choices
    onto each other, and five examples in six are near copies of the one before.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space

    def __repr__(self) -> str:
        return f"choices({', '.join(self.space)})"

    def do_draw(self, data: Any) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        for name, values in self.space.items():
            if not callable(values):
                chosen[name] = values[data.draw_integer(0, len(values) - 1) if values[1:] else 0]
            elif (strategy := values(chosen)) is not None:
                chosen[name] = data.draw(strategy)
        return chosen


@contextmanager
def without_local_constants() -> Iterator[None]:
    """Hypothesis mixes in the numbers that it finds in local modules, and caches them on disk."""
    nothing: Any = {"new": lambda *_, **__: None, "create": True}
    with (
        mock.patch.object(providers, "_get_local_constants", **nothing),
        mock.patch.object(providers.HypothesisProvider, "_maybe_draw_constant", **nothing),
    ):
        yield


@contextmanager
def apart_from_the_callers_test() -> Iterator[None]:
    """Inside a user's @given test, a check is neither a nested test nor a missed deadline."""
    started, clock = time.perf_counter(), junkdrawer.gc_cumulative_time()
    try:
        with control._current_build_context.with_value(None):
            yield
    finally:
        spent = time.perf_counter() - started - (junkdrawer.gc_cumulative_time() - clock)
        junkdrawer._gc_cumulative_time += spent
