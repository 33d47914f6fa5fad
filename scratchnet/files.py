"""Writing a file so that nothing is lost: not to a full disk, to Ctrl-C or to a wrong name."""

import os
import re
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from .errors import InputError, require

OPENING = 4096  # bytes


def require_writable(path: Path) -> None:
    """Refuse before the work, not after it."""
    require(not os.path.isdir(path), f"{path}: is a folder, not a file")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    require(folder.is_dir(), f"{path}: {folder} is not a folder")
    require(os.access(folder, os.W_OK), f"{path}: no permission to write in {folder}")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    target = Path(path).resolve()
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
        require_writable(path := Path(path))
        if path.exists():
            require(path.is_file(), f"{path}: is not a regular file")
            require(os.access(path, os.R_OK), f"{path}: no permission to read it")
            with path.open("rb") as file:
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
    uses: dict[Path, str] = {}
    for use, path in paths.items():
        if path:
            other = uses.setdefault(path.resolve(), use)
            require(other == use, f"{path}: it is both {other} and {use}; give each its own name")
