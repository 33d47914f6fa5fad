"""Which CSV files hold the training and the test images."""

import re
from pathlib import Path

from ..plumbing.errors import require
from .table import is_wide

CSV_NAME = r".*\.[ct]sv(\.gz)?"
MARKS = "-_. "
PARTS = r"(.*)(train|test|t10k)(?:ing)?(.*?)\.[ct]sv(?:\.gz)?"


def _parts(file: Path) -> tuple[str, ...]:
    """The words before its part, the part, and the words after it."""
    found = re.fullmatch(PARTS, file.name.lower())
    before, part, after = found.groups() if found else ("", "", "")
    return before.strip(MARKS), part.replace("t10k", "test"), after.strip(MARKS)


def is_test(file: Path) -> bool:
    return _parts(file)[1] == "test"


def _tables(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if re.fullmatch(CSV_NAME, path.name, re.I))
    return sorted(filter(Path.is_file, named))


def _akin(ending: str, other: str) -> bool:
    """One name goes on, as with "_small", or each ends in its own count of images."""
    return not (ending and other) or (ending + other).isdigit()


def partner_of(file: Path) -> Path | None:
    """The file of the other part whose name is the same, or else akin."""
    before, part, after = _parts(file)
    endings = {
        other: words[2]
        for other in _tables(file.parent)
        if part and (words := _parts(other))[0] == before and words[1] not in ("", part)
    }
    same = [other for other, ending in endings.items() if ending == after]
    near = same or [other for other, ending in endings.items() if _akin(ending, after)]
    near = [other for other in near if other.suffix == file.suffix] or near
    require(not near[1:], f"{file}: it could go with any of {[other.name for other in near]}")
    return near[0] if near else None


def tables_in(folder: Path) -> list[Path]:
    """One file of each data set. Other tables, such as a sample submission, are passed over."""
    tables = _tables(folder)
    tables = [file for file in tables if is_wide(file)] or tables
    training = [file for file in tables if _parts(file)[1] == "train"]
    return training or [file for file in tables if is_test(file)] or tables
