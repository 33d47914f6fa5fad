"""Hypothesis draws the examples and shrinks the failures."""

import ast
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import ne
from typing import Any

import hypothesis
from hypothesis import Phase
from hypothesis.strategies import SearchStrategy

from ..core.example import Choices
from .check import Space
from .internals import Chosen, without_local_constants

SIMPLER = 12  # the values of each choice that a failure is tried at


def _salted(chosen: dict[str, Any]) -> Choices:
    """Hypothesis favours small seeds, and new sizes tell more with new numbers."""
    return chosen | {"seed": zlib.crc32(repr(chosen).encode())}


def choices(space: Space) -> SearchStrategy[Choices]:
    """A value for each name of the space, and a seed."""
    return Chosen({**space, "seed": range(2**32)}).map(_salted)


def database() -> Any:
    return hypothesis.settings.get_profile("default").database


def seeded(seed: int, count: int, **settings: Any) -> Callable[[Any], Any]:
    """Settings for a @given test under which the seed alone fixes the examples."""
    usual: Any = {
        "deadline": None,
        "database": None,
        "suppress_health_check": [*hypothesis.HealthCheck],
    }
    usual["phases"] = [phase for phase in Phase if phase != Phase.explain]  # reports do that
    default = hypothesis.settings.get_profile("default")
    chosen = hypothesis.settings(default, max_examples=count, **usual | settings)
    return lambda test: without_local_constants()(chosen(hypothesis.seed(seed)(test)))


class _Found(Exception):
    """Tells Hypothesis that an example fails."""


class _Escape(BaseException):
    """Carries any other exception out, where Hypothesis would take it for a failure to shrink."""


def _find(
    strategy: SearchStrategy[Choices],
    fails: Callable[[Choices], object],
    seed: int,
    count: int,
    explicit: Sequence[Choices] = (),
    shrinking: bool = False,
) -> None:
    def test(chosen: Choices) -> None:
        try:
            failed = fails(chosen)
        except Exception as error:
            raise _Escape from error
        if failed:
            raise _Found if shrinking else _Escape

    run = hypothesis.given(strategy)(test)
    for example in reversed(explicit):  # as if written from top to bottom
        run = hypothesis.example(example)(run)
    phases = [Phase.explicit, Phase.generate, *[Phase.shrink] * shrinking]
    quiet = {"verbosity": hypothesis.Verbosity.quiet, "report_multiple_bugs": False}
    try:
        with suppress(_Found):
            seeded(seed, count, phases=phases, **quiet)(run)()
        return
    except _Escape as escape:
        error = escape.__cause__
    if error:
        raise error


def search(
    space: Space, fails: Callable[[Choices], bool], seed: int, count: int, explicit: list[Choices]
) -> None:
    """The explicit examples and then drawn ones, until one fails."""
    _find(choices(space), fails, seed, count, explicit)


def sample(space: Space, seed: int, count: int) -> list[Choices]:
    """Hypothesis begins with its simplest examples; these are the ones after them."""
    drawn: list[Choices] = []
    _find(choices(space), drawn.append, seed, count + count // 8 + 1)
    return drawn[-count:]


def shrink(failing: Choices, space: Space, fails: Callable[[Choices], bool], seed: int) -> None:
    """The last choices on which `fails` is called are the simplest that fail.

    Hypothesis shrinks only what it drew, and no explicit example. So it draws from choices that
    are the failing ones nine times in ten and otherwise simpler, and soon meets the failure.
    """
    around = {name: [value] for name, value in failing.items()}
    for name, values in space.items():
        if not callable(values) and name in failing:
            before = takewhile(partial(ne, value := failing[name]), values)
            simpler = list(dict.fromkeys(before))[:SIMPLER]
            around[name] = simpler + [value] * (9 * len(simpler) or 1)
    _find(Chosen(around), fails, seed, 100, shrinking=True)


class Kept:
    """The failures of one check in Hypothesis's example database, explicit ones included."""

    def __init__(self, key: str) -> None:
        self.key = f"scratchnet {key}".encode()
        self.stored: list[bytes] = sorted(database().fetch(self.key))

    def fetch(self) -> Iterable[Choices]:
        for entry in self.stored:
            with suppress(ValueError, SyntaxError):  # a damaged entry is dropped at the next save
                yield dict(ast.literal_eval(entry.decode()))

    def replace(self, failing: Choices | None) -> None:
        for entry in self.stored:
            database().delete(self.key, entry)
        if failing:
            database().save(self.key, repr(dict(failing)).encode())
