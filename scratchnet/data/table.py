"""The reader for images saved as CSV: a label and 784 pixels on each line."""

import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..ops import Array
from ..plumbing.errors import InputError, require
from .binary import MAX_IMAGES, PIXELS, opened
from .pixels import CLASSES, as_bytes, as_labels, divisor_of, label_comes_last, require_known_scale

Line = tuple[int, str]

SEPARATORS = ",;\t| "
PADDING = SEPARATORS + '"\r\n'
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
PIXEL_NAME = re.compile(r"(?!unnamed)\D*(\d+)(?:x(\d+))?")
IDS = ("", "index", "id", "unnamed: 0")  # row numbers, as pandas and Kaggle write them
LABEL_NAMES = ("label", "labels", "class", "target", "digit", "y")
MAX_LINE = 100_000
CHUNK = 2000


class Unlabelled(InputError):
    """A table of images alone."""


def _separator(line: str) -> str | None:
    """None stands for any run of blanks."""
    least = min(PIXELS / 2, line.count(" "))  # a line that is cut short has fewer
    return next((mark for mark in ";\t|," if line.count(mark) > least), None)


def _cells(line: str) -> list[str]:
    return [cell.strip(' "') for cell in line.split(_separator(line))]


def _is_image(line: str) -> bool:
    """Mostly numbers. A damaged image counts, so that it is reported rather than skipped."""
    cells = [cell for cell in re.split(f"[{PADDING}]+", line) if cell]
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    numbered_columns = {"782", "783"} <= set(numbers) and len(set(numbers)) >= len(numbers) - 1
    return len(numbers) > max(len(cells) * 0.75, 8) and not numbered_columns


def _lines(text: io.TextIOWrapper) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        require(len(line) < MAX_LINE, f"line {number} is longer than {MAX_LINE:,} characters")
        require("\0" not in line, "this is not UTF-8 text; save it as CSV UTF-8")
        if line.strip(PADDING):
            yield number, line.rstrip(SEPARATORS + "\r\n")


def _columns(header: list[str], width: int) -> tuple[list[int], bool]:
    """Where the label is, then each pixel. Unless the header names the label, it may come last."""
    names = [name.strip("# ") for name in header]
    matches = {index: PIXEL_NAME.fullmatch(name) for index, name in enumerate(names)}
    numbered = {i: tuple(map(int, m.groups("0"))) for i, m in matches.items() if m}
    labels = [index for index, name in enumerate(names) if name in LABEL_NAMES]
    others = labels or [i for i, name in enumerate(names) if i not in numbered and name not in IDS]
    if len(numbered) == PIXELS and len(others) == 1:
        return [*others, *sorted(numbered, key=numbered.__getitem__)], True
    if not labels and PIXELS in (width, len(numbered)):
        text = f"it has {PIXELS} pixel columns and no labels, which must be in the same file"
        require(not others, f"{text}; call the right one of its other columns label")
        raise Unlabelled(text)
    ids = {index for index, name in enumerate(names) if name in IDS and width > PIXELS + 1}
    columns = [*labels[:1], *(i for i in range(width) if i not in ids and i not in labels[:1])]
    fits = len(columns) == PIXELS + 1
    require(fits, f"its first row has {width} values, not a label and {PIXELS} pixels")
    return columns, bool(labels)


def _parse(lines: list[Line], separator: str | None, width: int, columns: list[int]) -> Array:
    for number, line in lines:
        count = line.count(separator) + 1 if separator else len(line.split())
        # Empty cells at the end of a line were stripped; only unused ones may be missing.
        require(max(columns) < count <= width, f"line {number} has {count} values, not {width}")
    # Where commas do not separate, they are decimal marks.
    rows = [line if separator == "," else line.replace(",", ".") for _, line in lines]
    try:
        form: Any = {"delimiter": separator, "quotechar": '"', "comments": None, "ndmin": 2}
        return np.loadtxt(rows, np.float32, usecols=columns, **form)
    except ValueError:
        for number, line in lines:
            cells = [cell.strip(' "') for cell in line.split(separator)]
            for cell in map(cells.__getitem__, columns):
                require(NUMBER.fullmatch(cell), f"line {number} has {cell[:20]!r}, not a number")
    raise InputError(f"lines {lines[0][0]} to {lines[-1][0]} are not rows of plain numbers")


def _text(stream: IO[bytes]) -> Iterator[Line]:
    return _lines(io.TextIOWrapper(stream, "utf-8-sig", errors="replace"))


def is_wide(path: Path) -> bool:
    """Whether it may hold images. One that cannot be read may, and reading it will say why."""
    try:
        with opened(path) as stream:
            return any(len(line) > PIXELS for _, line in islice(_text(stream), CHUNK))
    except InputError:
        return True


def _head(lines: Iterator[Line]) -> tuple[list[str], Line]:
    """The header, if there is one, and the first image."""
    header: list[str] = []
    for line in lines:
        if _is_image(line[1]):
            row_names = len(_cells(line[1])) - 1 == len(header) > PIXELS  # R gives them no heading
            return [""] * row_names + header, line
        if len(cells := _cells(line[1].lower())) >= PIXELS:
            header = cells
    raise InputError("no line holds an image: expected a label and 784 pixels on each")


def read_csv(path: Path) -> tuple[Array, Array]:
    with opened(path) as stream:
        header, first = _head(lines := _text(stream))
        separator, width = _separator(first[1]), len(header or _cells(first[1]))
        (columns, named), rows = _columns(header, width), chain([first], lines)
        # Which of the outer columns is the label can only be told from all the rows.
        inner: list[Array] = []
        outer: list[Array] = []
        numbers: list[int] = []

        def place(row: int, start: int = 0) -> str:
            return f"line {numbers[start + row]}"

        divisor = 0
        while chunk := list(islice(rows, CHUNK)):
            later = partial(place, start=len(numbers))
            numbers += [number for number, _ in chunk]
            require(len(numbers) <= MAX_IMAGES, f"more than {MAX_IMAGES:,} images")
            values = _parse(chunk, separator, width, columns)
            divisor = divisor or divisor_of(values[:, 1:-1])
            inner.append(as_bytes(values[:, 1:-1], divisor, later))
            outer.append(values[:, [0, -1]])
        middle, ends = np.concatenate(inner), np.concatenate(outer).T
        inner.clear()
        require_known_scale(middle)  # or pixels would look like labels
        last = not named and label_comes_last(*ends)
        labels, corner = ends[::-1] if last else ends
        if len(labels) >= CLASSES and not np.ptp(labels):
            raise Unlabelled(f"every label is {labels[0]:g}, as if it only held their place")
        pixels = [middle, as_bytes(corner, divisor, place)]
        return np.column_stack(pixels[::-1] if last else pixels), as_labels(labels, place)
