"""How an implementation enters the collection: a builder that returns the call that checks it."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Call:
    check: str
    args: tuple
    keywords: dict


@dataclass(frozen=True)
class Entry:
    name: str
    verdict: str
    build: Callable[[], Call]
    causes: frozenset


ENTRIES = {}
CAUSES = Path(__file__).with_name("causes.txt")


def op(forward, backward, **keywords):
    return Call("check_op", (forward, backward), keywords)


def optimizer(make, **keywords):
    return Call("check_optimizer", (make,), keywords)


def training(train, **keywords):
    return Call("check_training", (train,), keywords)


def _register(build, verdict, causes=()):
    name = f"{build.__module__.split('.')[-2]}.{build.__name__}"
    assert name not in ENTRIES, f"two samples are called {name}"
    ENTRIES[name] = Entry(name, verdict, build, frozenset(causes))
    return build


def faulty(*causes):
    """`causes` lists every kind of explanation that would be true of the fault."""
    return lambda build: _register(build, "fault", causes)


def correct(build):
    return _register(build, "pass")


def convention(build):
    return _register(build, "convention")


def load():
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return list(ENTRIES.values())


def check(entry, **settings):
    """The report of one entry, whatever its verdict."""
    import torch

    import scratchnet_conformance as checks

    torch.manual_seed(0)  # a module's first weights can decide whether a cause is found
    call = entry.build()
    try:
        return getattr(checks, call.check)(*call.args, **call.keywords | settings)
    except checks.Mismatch as mismatch:
        return mismatch.report


def cause_is_true(entry, report):
    """The kind "option" says that an option is mishandled, whether ignored or misused."""
    kind = report.cause.kind
    return bool(
        entry.causes & ({"ignored-option", "misused-option"} if kind == "option" else {kind})
    )


def pinned(text=None):
    """By fault, the kinds of cause that it must go on getting: one, or any of several true ones."""
    lines = (CAUSES.read_text() if text is None else text).splitlines()
    return {name: set(kinds) for name, *kinds in map(str.split, lines)}
