"""Finds MNIST in whichever form a path holds it, checks it whole, and says what it is."""

import os
import re
import zlib
from pathlib import Path

import numpy as np

from ..errors import InputError, require
from ..ops import Array
from .binary import PIXELS, SIDE, read_idx, read_keras
from .examples import Data, Examples
from .table import read_csv

SAMPLE = Path(__file__).with_name("sample")
CLASSES = 10
IDX_NAMES = [
    rf"{part}-{kind}[-.]idx{axes}-ubyte(\.gz)?"
    for part in ("train", "t10k")
    for kind, axes in (("images", 3), ("labels", 1))
]
CSV_NAMES = [rf"(.*[-_ ])?{part}\.[ct]sv(\.gz)?" for part in ("train", "test")]
# CRC-32 of pixels and labels: look-alikes such as Fashion-MNIST share every file name.
KNOWN = {0x1939F699: "MNIST", 0x15D22CB8: "MNIST sample"}


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Kaggle's archive puts each file inside a folder of its own name."""
    found = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name, re.I))
    files = [path for path in found if path.is_file()]
    return files or [file for path in found if path.is_dir() for file in _matching(path, pattern)]


def _examples(images: Array, labels: Array, image_file: Path, label_file: Path) -> Examples:
    require(images.size, f"{image_file}: it holds no images")
    require(
        images.shape[1:] in ((SIDE, SIDE), (PIXELS,), (SIDE, SIDE, 1)),
        f"{image_file}: expected {SIDE} x {SIDE} images, found an array of shape {images.shape}",
    )
    require(
        labels.shape in ((len(images),), (len(images), 1)),
        f"{label_file}: labels of shape {labels.shape} for the {len(images):,} images "
        f"of {image_file.name}",
    )
    for values, top, what, file in (
        (images, 255, "pixel", image_file),
        (labels, CLASSES - 1, "label", label_file),
    ):
        require(values.dtype.kind in "uif", f"{file}: the {what}s are not numbers")
        whole = values.dtype.kind != "f" or (values == np.floor(values)).all()
        require(
            whole and values.min() >= 0 and values.max() <= top,
            f"{file}: each {what} must be a whole number from 0 to {top}; "
            f"they run from {values.min()} to {values.max()}",
        )
    pixels = np.ascontiguousarray(images, np.uint8).reshape(-1, PIXELS)
    return Examples(pixels, labels.astype(np.int64).ravel(), full_scale=255)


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


def _from_idx(files: list[Path]) -> list[Examples]:
    return [_examples(read_idx(x), read_idx(y), x, y) for x, y in (files[:2], files[2:])]


def _from_keras(file: Path) -> list[Examples]:
    arrays = read_keras(file)
    return [_examples(x, y, file, file) for x, y in (arrays[:2], arrays[2:])]


def _from_csv(file: Path) -> list[Examples]:
    """Either file of a pair leads to the other."""
    parts = re.fullmatch(r"(.*)(?:train|test)(.*)", file.name, re.I)
    if parts is None:
        read_csv(file)
        raise InputError(f"{file}: expected a pair such as mnist_train.csv and mnist_test.csv")
    pair = []
    for part in ("train", "test"):
        name = f"{parts[1]}{part}{parts[2]}"
        pair += _matching(file.parent, re.escape(name))[:1] or [file.with_name(name)]
    # The small file first, so that Kaggle's unlabelled test.csv is refused at once.
    test, train = (_examples(*read_csv(path), path, path) for path in reversed(pair))
    return [train, test]


def _from_folder(root: Path) -> list[Examples]:
    for pattern in (r".*\.npz", *CSV_NAMES, r".*\.(pkl|pickle)(\.gz)?"):
        if files := _matching(root, pattern):
            require(len(files) == 1, f"{root}: name one of {[file.name for file in files]}")
            return _from_file(files[0])
    raise InputError(f"{root}: no IDX files, .npz archive or train and test CSV files here")


def _from_file(file: Path) -> list[Examples]:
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
            train, test = _from_idx(files)
        else:
            train, test = _from_folder(source) if source.is_dir() else _from_file(source)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror}") from None
    checksum = 0
    for array in (train.x, train.y.astype(np.uint8), test.x, test.y.astype(np.uint8)):
        checksum = zlib.crc32(array.data, checksum)
    name = KNOWN.get(checksum, f"images from {source}")
    return Data(f"{name} ({len(train):,} + {len(test):,} images)", train, test, CLASSES)
