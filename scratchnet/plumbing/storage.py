"""Arrays in safetensors files, under a header that names the format and its version."""

import importlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import safetensors
import safetensors.numpy

from ..ops import Array
from .errors import InputError, require

# One key holds the whole header, because safetensors writes several in no fixed order.
HEADER_KEY = "scratchnet"
READABLE = r"BF16|F(16|32|64)|[IU]\d+|BOOL"


def encode(arrays: Mapping[str, Array], kind: str, version: int, **header: Any) -> bytes:
    text = json.dumps({"format": kind, "version": version, **header}, sort_keys=True)
    contiguous = {name: array.copy(order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata={HEADER_KEY: text})


def decode(
    path: str | os.PathLike[str], kind: str, newest: int
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The header is empty for a file that something else wrote."""
    require(os.path.isfile(path), f"{path}: no such {kind} file")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get(HEADER_KEY, "{}")))
            if header:
                found, version = header.get("format"), header.get("version")
                require(found == kind, f"it is a {found}, not a {kind}")
                require(
                    version in range(1, newest + 1),
                    f"it has format version {version}, and this release reads up to {newest}; "
                    "upgrade scratchnet",
                )
            names = list(file.keys())
            for dtype in sorted({file.get_slice(name).get_dtype() for name in names}):
                readable = re.fullmatch(READABLE, dtype)
                require(readable, f"it holds numbers of type {dtype}; save it in float32")
                if dtype == "BF16":
                    importlib.import_module("ml_dtypes")  # which teaches NumPy that type
            return {name: file.get_tensor(name) for name in names}, header
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: cut off, damaged or not a safetensors {kind}; "
            f"pickles are never opened ({error})"
        ) from None
