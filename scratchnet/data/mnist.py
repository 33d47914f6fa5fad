"""Finds MNIST in whichever form a path holds it, checks it whole, and says what it is."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..ops import Array
from ..plumbing.errors import InputError, require
from .binary import PIXELS, SIDE, read_idx, read_keras
from .examples import Data, Examples
from .pairing import is_test, partner_of, tables_in
from .pixels import CLASSES, WHITE, as_bytes, as_labels, divisor_of, require_known_scale
from .table import CHUNK, Unlabelled, read_csv

SAMPLE = Path(__file__).with_name("sample")
HELD_OUT = 7  # one image in so many, as in MNIST itself
IDX_NAMES = [
    rf"{part}-{kind}[-.]idx{axes}-ubyte(\.gz)?"
    for part in ("train", "t10k")
    for kind, axes in (("images", 3), ("labels", 1))
]
# CRC-32 of pixels and labels: look-alikes such as Fashion-MNIST share every file name.
KNOWN = {0x1939F699: "MNIST", 0x15D22CB8: "MNIST sample"}


class Found(NamedTuple):
    train: Examples
    test: Examples
    how: str = ""  # the test images were come by, where that is not plain


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Kaggle's archive puts each file inside a folder of its own name."""
    found = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.I))
    files = [path for path in found if path.is_file()]
    return files or [file for path in found if path.is_dir() for file in _matching(path, pattern)]


@contextmanager
def _about(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _image(row: int, start: int = 0) -> str:
    return f"image {start + row + 1}"


def _pixels(images: Array) -> Array:
    require(images.size, "it holds no images")
    require(
        images.shape[1:] in ((SIDE, SIDE), (PIXELS,), (SIDE, SIDE, 1), (1, SIDE, SIDE)),
        f"expected {SIDE} x {SIDE} images, found an array of shape {images.shape}",
    )
    require(images.dtype.kind in "buif", "the pixels are not numbers")
    pixels = images.reshape(-1, PIXELS)
    if pixels.dtype != np.uint8:
        divisor, chunks = divisor_of(pixels[:CHUNK].astype(float)), []
        for start in range(0, len(pixels), CHUNK):
            chunk = pixels[start : start + CHUNK].astype(float)
            chunks.append(as_bytes(chunk, divisor, partial(_image, start=start)))
        pixels = np.concatenate(chunks)
    require_known_scale(pixels)
    return np.ascontiguousarray(pixels)


def _labels(labels: Array, count: int, image_file: Path) -> Array:
    require(labels.dtype.kind in "buif", "the labels are not numbers")
    if labels.shape == (count, CLASSES):
        one_hot = np.isin(labels, (0, 1)).all(axis=1) & (labels.sum(axis=1) == 1)
        require(
            one_hot.all(),
            f"the {CLASSES} labels of {_image(int(one_hot.argmin()))} are not one-hot",
        )
        return np.asarray(labels.argmax(axis=1), np.int64)
    require(
        labels.shape in ((count,), (count, 1)),
        f"labels of shape {labels.shape} for the {count:,} images of {image_file.name}",
    )
    return as_labels(labels.ravel().astype(float), _image)


def _examples(images: Array, labels: Array, image_file: Path, label_file: Path) -> Examples:
    with _about(image_file):
        pixels = _pixels(images)
    with _about(label_file):
        return Examples(pixels, _labels(labels, len(pixels), image_file), full_scale=WHITE)


def idx_files(source: Path) -> list[Path]:
    """The four IDX files at or under `source`, or none if it holds another form."""
    if not source.is_dir():
        return idx_files(source.parent) if re.search(r"ubyte(\.gz)?$", source.name) else []
    nested = [source / "MNIST/raw"] if (source / "MNIST/raw").is_dir() else source.glob("*/raw")
    for folders in ([source], [source / "raw"], sorted(nested)):
        require(
            len(folders) < 2, f"{source}: several data sets; name one of {list(map(str, folders))}"
        )
        for folder in filter(Path.is_dir, folders):
            if any(found := [_matching(folder, pattern) for pattern in IDX_NAMES]):
                for pattern, files in zip(IDX_NAMES, found):
                    require(files, f"{folder}: the {pattern.partition('[')[0]} file is missing")
                return [files[0] for files in found]
    return []


def _from_idx(files: list[Path]) -> Found:
    train, test = (_examples(read_idx(x), read_idx(y), x, y) for x, y in (files[:2], files[2:]))
    return Found(train, test)


def _from_keras(file: Path) -> Found:
    arrays = read_keras(file)
    train, test = (_examples(x, y, file, file) for x, y in (arrays[:2], arrays[2:]))
    return Found(train, test)


def _table(file: Path) -> Examples:
    return _examples(*read_csv(file), file, file)


def _split(whole: Examples, file: Path, reason: str) -> Found:
    """Evenly spaced, since a file may be sorted by label."""
    require(len(whole) >= HELD_OUT, f"{file}: too few images to hold some out, as {reason}")
    held = np.arange(1, len(whole) + 1) % HELD_OUT == 0
    train, test = (Examples(whole.x[rows], whole.y[rows], WHITE) for rows in (~held, held))
    return Found(train, test, f", every {HELD_OUT}th held out for testing as {reason}")


def _from_csv(file: Path) -> Found:
    """Either file of a pair leads to the other."""
    own, partner = _table(file), partner_of(file)
    if partner is None:
        require(not is_test(file), f"{file}: no training file of a like name lies beside it")
        return _split(own, file, "no test file has a like name")
    if is_test(file):
        return Found(_table(partner), own, f" and {partner.name}")
    try:
        return Found(own, _table(partner), f" and {partner.name}")
    except Unlabelled:
        return _split(own, file, f"{partner.name} has no labels")


def _file_in(root: Path) -> Path:
    pickles = r".*\.(pkl|pickle)(\.gz)?"
    files = _matching(root, r".*\.npz") or tables_in(root) or _matching(root, pickles)
    require(files, f"{root}: no IDX files, .npz archive or CSV files here")
    require(len(files) == 1, f"{root}: name one of {[file.name for file in files]}")
    return files[0]


def _from_file(file: Path) -> Found:
    name = file.name.lower().removesuffix(".gz")
    require(not name.endswith((".pkl", ".pickle", ".pt")), f"{file}: a pickle; none is opened")
    if name.endswith(".npz"):
        return _from_keras(file)
    require(name.endswith((".csv", ".tsv")), f"{file}: expected a folder, IDX, .npz or .csv file")
    return _from_csv(file)


def load_mnist(path: str | os.PathLike[str] | None = None) -> Data:
    """The images at `path`, or without one the sample that ships with the package."""
    source = SAMPLE if path is None else Path(path).expanduser()
    try:
        require(source.exists(), f"{source}: no such file or folder")
        if files := idx_files(source):
            train, test, how = _from_idx(files)
        else:
            source = _file_in(source) if source.is_dir() else source
            train, test, how = _from_file(source)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    checksum = 0
    for array in (train.x, train.y.astype(np.uint8), test.x, test.y.astype(np.uint8)):
        checksum = zlib.crc32(array.data, checksum)
    name = KNOWN.get(checksum, f"images from {source}{how}")
    return Data(f"{name} ({len(train):,} + {len(test):,} images)", train, test, CLASSES)
