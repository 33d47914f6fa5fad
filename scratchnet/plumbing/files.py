"""Writing a file so that nothing is lost: not to a full disk, to Ctrl-C or to a wrong name."""

import os
import re
import shutil
import uuid
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

from .errors import InputError, require

OPENING = 4096  # bytes


def real(path: str | os.PathLike[str]) -> Path:
    """The file that is meant, past any link or "..". Path.resolve raises at a loop of links."""
    return Path(os.path.realpath(path))


def require_writable(path: Path) -> None:
    """Refuse before the work, not after it."""
    require(not os.path.isdir(target := real(path)), f"{path}: is a folder, not a file")
    require(
        not any(map(os.path.islink, (target, *target.parents))), f"{path}: its links form a loop"
    )
    folder = next(parent for parent in target.parents if os.path.exists(parent))
    require(folder.is_dir(), f"{path}: {folder} is not a folder")
    require(os.access(folder, os.W_OK), f"{path}: no permission to write in {folder}")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = real(path)
    require(not target.exists() or target.is_file(), f"{path}: is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: could not be written: {error.strerror}") from None


class Output(NamedTuple):
    """A kind of file that scratchnet writes, which replaces only a file of the same kind."""

    name: str
    opening: bytes  # a pattern for how such a file begins, from any release

    def require_room(self, path: str | os.PathLike[str]) -> None:
        require_writable(Path(path))
        if (target := real(path)).exists():
            require(target.is_file(), f"{path}: is not a regular file")
            require(os.access(target, os.R_OK), f"{path}: no permission to read it")
            with target.open("rb") as file:
                start = file.read(OPENING)
            require(
                not start or re.match(self.opening, start, re.DOTALL),
                f"{path}: this is not a {self.name} of scratchnet's, so it is not overwritten; "
                f"give the {self.name} another name",
            )

    def write(self, path: str | os.PathLike[str], content: bytes) -> None:
        self.require_room(path)
        write_atomically(path, content)


def require_distinct(paths: dict[str, Path | None]) -> None:
    """By what they are for, the files that one run reads or writes."""
    given = {use: real(path) for use, path in paths.items() if path}
    for (use, path), (other, within) in permutations(given.items(), 2):
        role = other if path == within else f"a folder that holds {other}"
        text = f"{paths[use]}: it is both {use} and {role}; give each its own name"
        require(not within.is_relative_to(path), text)
