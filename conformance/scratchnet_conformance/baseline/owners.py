"""Whose entries are whose. A test is known by its name and by its file, as seen from the baseline.

Entries of formats 1 and 2, and those of the shipped suite, have the module's name for the file.
"""

import os
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

SHIPPED = "scratchnet_conformance.suite."


class Test(NamedTuple):
    file: str
    module: str
    name: str  # within its file; empty for all of the file's tests

    @classmethod
    def at(cls, path: Path, folder: Path, module: str, name: str) -> "Test":
        file = Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
        return cls(module if module.startswith(SHIPPED) else file, module, name)

    def __str__(self) -> str:
        return f"{self.file}::{self.name}"


def owner_of(key: str) -> str:
    return key.rpartition(" #")[0]


def _likeness(file: str, test: Test, folder: Path) -> float:
    """How many parts their paths end alike in. A file that is still there is another's."""
    if file == test.file:
        return float("inf")
    if not file.endswith(".py"):
        return 0.5 * (file.rpartition(".")[2] == test.module.rpartition(".")[2])
    pairs = zip(*(PurePosixPath(path).parts[::-1] for path in (file, test.file)))
    return 0 if (folder / file).exists() else len([*takewhile(lambda p: p[0] == p[1], pairs)])


def recorded_as(test: Test, files: Iterable[str], folder: Path) -> str:
    """Which of these files it was in when it was recorded: the baseline or it may have moved."""
    best = max(sorted(files), key=lambda file: _likeness(file, test, folder), default=test.file)
    return best if _likeness(best, test, folder) else test.file
