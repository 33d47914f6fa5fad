"""The reader for images saved as CSV: a label and 784 pixels on each line."""

import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError, require
from ..ops import Array
from .binary import MAX_IMAGES, PIXELS, opened

Line = tuple[int, str]

SEPARATORS = ",;\t| "
PADDING = SEPARATORS + '"\r\n'
NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", re.ASCII)
PIXEL_NAME = re.compile(r"(?!unnamed)\D*(\d+)(?:x(\d+))?")
IDS = ("", "index", "id", "unnamed: 0")  # row numbers, as pandas and Kaggle write them
LABEL_NAMES = ("label", "labels", "class", "target", "digit", "y")
MAX_LINE = 100_000
CHUNK = 2000


def _separator(line: str) -> str | None:
    """None stands for any run of blanks."""
    return next((mark for mark in ";\t|," if line.count(mark) > PIXELS / 2), None)


def _cells(line: str) -> list[str]:
    return [cell.strip(' "') for cell in line.split(_separator(line))]


def _is_image(line: str) -> bool:
    """Mostly numbers. A damaged image counts, so that it is reported rather than skipped."""
    cells = [cell for cell in re.split(f"[{PADDING}]+", line) if cell]
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    numbered_columns = {"782", "783"} <= set(numbers) and len(set(numbers)) == len(numbers)
    return len(numbers) > max(len(cells) * 0.75, 8) and not numbered_columns


def _lines(text: io.TextIOWrapper) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
        require(len(line) < MAX_LINE, f"line {number} is longer than {MAX_LINE:,} characters")
        require("\0" not in line, "this is not UTF-8 text; save it as CSV UTF-8")
        if line.strip(PADDING):
            yield number, line.rstrip(SEPARATORS + "\r\n")


def _columns(header: list[str], width: int) -> list[int]:
    """Where the label is, then each pixel: by name if the header numbers the pixels."""
    names = [name.strip("# ") for name in header]
    matches = {index: PIXEL_NAME.fullmatch(name) for index, name in enumerate(names)}
    numbered = {i: tuple(map(int, m.groups("0"))) for i, m in matches.items() if m}
    labels = [index for index, name in enumerate(names) if name in LABEL_NAMES]
    others = labels or [i for i, name in enumerate(names) if i not in numbered and name not in IDS]
    if len(numbered) == PIXELS and len(others) == 1:
        return [*others, *sorted(numbered, key=numbered.__getitem__)]
    require(
        labels or (width != PIXELS and len(numbered) != PIXELS),
        f"it has {PIXELS} pixel columns and no labels (Kaggle's test.csv has none)",
    )
    require(width == PIXELS + 1, f"its rows have {width} values, not a label and {PIXELS} pixels")
    label = labels[0] if labels else 0
    return [label, *(index for index in range(width) if index != label)]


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


def _as_bytes(values: Array, lines: list[Line], what: str, top: int) -> Array:
    wrong = np.argwhere((values < 0) | (values > top) | (values != np.floor(values)))
    if len(wrong):
        raise InputError(
            f"line {lines[wrong[0][0]][0]} has the {what} {values[tuple(wrong[0])]:g}, "
            f"not a whole number from 0 to {top}"
        )
    return values.astype(np.uint8)


def read_csv(path: Path) -> tuple[Array, Array]:
    with opened(path) as stream:
        lines = _lines(io.TextIOWrapper(stream, "utf-8-sig", errors="replace"))
        header: list[str] = []
        for first in lines:
            if _is_image(first[1]):
                break
            if len(cells := _cells(first[1].lower())) >= PIXELS:
                header = cells
        else:
            raise InputError("no line holds an image: expected a label and 784 pixels on each")
        separator, width = _separator(first[1]), len(header or _cells(first[1]))
        columns = _columns(header, width)
        images: list[Array] = []
        labels: list[Array] = []
        rows = chain([first], lines)
        while chunk := list(islice(rows, CHUNK)):
            require(len(labels) * CHUNK < MAX_IMAGES, f"more than {MAX_IMAGES:,} images")
            values = _parse(chunk, separator, width, columns)
            images.append(_as_bytes(values[:, 1:], chunk, "pixel", 255))
            labels.append(_as_bytes(values[:, 0], chunk, "label", 9))
        require(
            header or len(labels[0]) < 10 or labels[0].any(),
            "the first column is all 0; if the label comes last, add a header that names it",
        )
        return np.concatenate(images), np.concatenate(labels)
