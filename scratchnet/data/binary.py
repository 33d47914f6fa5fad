"""Readers for IDX files and Keras archives. Neither trusts a header, and neither unpickles."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

from ..ops import Array
from ..plumbing.errors import InputError, require

MAX_IMAGES = 1_000_000
SIDE = 28
PIXELS = SIDE * SIDE
# Keras's names, each with a pattern for its other spellings, such as X_train or train_images.
KERAS_NAMES = {
    f"{letter}_{part}": rf"({words})_?{part}(ing)?|{part}(ing)?_?({words})"
    for part in ("train", "test")
    for letter, words in (("x", "x|images?|data"), ("y", "y|labels?|targets?"))
}


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, gzipped or not whatever its name says. Errors name the file."""
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2).startswith(b"\x1f\x8b")
            stream = gzip.GzipFile(fileobj=raw) if zipped else raw
            start = stream.peek(64)
            require(start, "the file is empty, as an interrupted download leaves it")
            require(not start.lstrip().startswith(b"<"), "this is a web page, not data")
            require(not start.startswith((b"\x80", b"((c")), "this is a pickle; none is opened")
            yield cast(IO[bytes], stream)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: the file is cut off or damaged ({error})") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_idx(path: Path) -> Array:
    with opened(path) as stream:
        magic = stream.read(4)
        require(magic in (b"\0\0\x08\x01", b"\0\0\x08\x03"), "not an IDX file of images or labels")
        header = stream.read(4 * magic[3])
        require(len(header) == 4 * magic[3], "the file is cut off inside its header")
        count, *image = struct.unpack(f">{magic[3]}I", header)
        require(count <= MAX_IMAGES, f"the header claims {count:,} items; limit {MAX_IMAGES:,}")
        require(image in ([], [SIDE, SIDE]), f"the images are {image}, not {SIDE} x {SIDE}")
        size = count * math.prod(image)
        body = stream.read(size)
        require(len(body) == size, f"the file is cut off: {len(body):,} of {size:,} bytes")
        require(not stream.read(1), f"the file holds more than the {count:,} items of its header")
        return np.frombuffer(body, np.uint8).reshape(count, *image)


def read_keras(path: Path) -> list[Array]:
    with opened(path) as stream, zipfile.ZipFile(stream) as archive:
        arrays, names = [], [member.removesuffix(".npy") for member in archive.namelist()]
        for name, spellings in KERAS_NAMES.items():
            found = [place for place, own in enumerate(names) if re.fullmatch(spellings, own, re.I)]
            text = f"it has {', '.join(names[:8])}, and needs one each of {', '.join(KERAS_NAMES)}"
            require(len(found) == 1, f"{'more than one' if found else 'no'} {name}: {text}")
            size = (member := archive.infolist()[found[0]]).file_size
            require(size <= MAX_IMAGES * PIXELS + 1024, f"{name} is too large: {size:,} bytes")
            try:
                arrays.append(np.lib.format.read_array(archive.open(member), allow_pickle=False))
            except (ValueError, MemoryError) as error:
                raise InputError(f"{name} is cut off, or not a plain array ({error})") from None
        return arrays
