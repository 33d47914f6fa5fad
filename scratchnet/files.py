"""Writing a file so that a full disk or Ctrl-C leaves the old one whole."""

import os
import shutil
import uuid
from pathlib import Path

from .errors import InputError, require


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
