"""Torch's recorded answers on disk. docs/baselines.md describes the format. Needs no torch."""

import json
import platform
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require
from scratchnet.plumbing.files import write_atomically
from scratchnet.plumbing.storage import decode, encode

from ..core.report import Report
from . import migration
from .records import Pools, Record, pack, unpack

Entry = dict[str, Array]
Entries = dict[str, Entry]

FILE_NAME = "scratchnet-baseline.safetensors"
FORMAT_VERSION = 3


def _checksum(tensors: Entry) -> int:
    return zlib.crc32(b"".join(tensors[part].tobytes() for part in sorted(tensors)))


def flat(entries: Entries) -> dict[str, Array]:
    return {f"{key}|{part}": a for key, entry in entries.items() for part, a in entry.items()}


def grouped(tensors: dict[str, Array]) -> Entries:
    entries: Entries = {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition("|")
        entries.setdefault(key, {})[part] = tensor
    return entries


def _is_whole(entry: Entry, checksum: object) -> bool:
    """The checksum covers the numbers, and each part's name repeats the dtype in the header."""
    dtypes = {part: "uint8" if part == "index" else part for part in entry}
    named = all(a.dtype.name == dtypes[part] and a.ndim == 1 for part, a in entry.items())
    return named and "index" in entry and _checksum(entry) == checksum


def read(path: Path) -> Entries:
    tensors, header = decode(path, "baseline", FORMAT_VERSION)
    checksums = header.get("checksums")
    require(isinstance(checksums, dict), f"{path}: damaged, or not a scratchnet baseline")
    entries: Entries = {key: {} for key in header["checksums"]}
    entries |= grouped(tensors)
    for key, entry in entries.items():
        whole = _is_whole(entry, header["checksums"].get(key))
        require(whole, f"{path}: the entry for {key} is damaged; record it again")
    rename = migration.renamed if header["version"] == 1 else str
    return {rename(key): entry for key, entry in entries.items()}


def write(path: Path, entries: Entries) -> int:
    checksums = {key: _checksum(entry) for key, entry in entries.items()}
    content = encode(flat(entries), "baseline", FORMAT_VERSION, checksums=checksums)
    write_atomically(path, content)
    return len(content)


def entry_of(records: list[Record], report: Report, question: dict[str, Any]) -> Entry:
    pools = Pools()
    made_with = {name: version(name) for name in ("scratchnet", "torch", "numpy")}
    made_with |= {"device": report.device, "data": report.data}
    made_with["python"] = platform.python_version()
    index = {"version": FORMAT_VERSION, **question, "made with": made_with}
    text = json.dumps(index | {"records": pack(records, pools)}).encode()
    return pools.joined() | {"index": np.frombuffer(zlib.compress(text), np.uint8)}


def index_of(entry: Entry) -> dict[str, Any]:
    return json.loads(zlib.decompress(entry["index"].tobytes()))  # type: ignore[no-any-return]


def records_in(entry: Entry, index: dict[str, Any], accepted: list[str]) -> list[Record]:
    """A file may hold entries from before it was last recorded."""
    return migration.upgraded(unpack(index["records"], entry), index, accepted)
