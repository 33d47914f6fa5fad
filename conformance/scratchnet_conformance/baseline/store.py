"""Torch's recorded answers on disk. docs/baselines.md describes the format. Needs no torch."""

import base64
import json
import platform
import zlib
from importlib.metadata import version
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from scratchnet.errors import InputError, require
from scratchnet.files import require_writable, write_atomically
from scratchnet.ops import Array
from scratchnet.storage import decode, encode

from ..core.call import Call
from ..core.keywords import declared
from ..core.report import Report
from . import migration
from .records import Pools, Record, pack, unpack

Entries = dict[str, dict[str, Array]]

FILE_NAME = "scratchnet-baseline.safetensors"
FORMAT_VERSION = 2


def _fingerprint(value: Any) -> Any:
    """What a check asked for, in terms that hold from one machine and version to the next."""
    if isinstance(value, dict):
        return {str(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_fingerprint(item) for item in value]
    if hasattr(value, "state_dict"):
        return [type(value).__name__, {k: list(v.shape) for k, v in value.state_dict().items()}]
    if hasattr(value, "shape"):
        return list(value.shape)
    if value is None or isinstance(value, (str, int, float)):
        return value
    return getattr(value, "__name__", type(value).__name__)


def signature(call: Call) -> dict[str, Any]:
    details = dict(call.details)
    if "options" in details:  # the images are stored, so where they came from does not matter
        details["options"] = {k: v for k, v in details["options"].items() if k != "data"}
    if "batches" in details:
        details["batches"] = zlib.crc32(repr(_fingerprint(details["batches"])).encode())
    optional = [k for k, own in declared(call.first, 1).items() if own is not Parameter.empty]
    asked = {"check": call.name, "like": call.like, "dtype": call.dtype, **details}
    asked |= {"accept": sorted(call.accepted), "keywords": sorted(optional)}
    return _fingerprint(asked)  # type: ignore[no-any-return]


def _checksum(tensors: dict[str, Array]) -> int:
    return zlib.crc32(b"".join(tensors[part].tobytes() for part in sorted(tensors)))


def _flat(entries: Entries) -> dict[str, Array]:
    return {f"{key}|{part}": a for key, entry in entries.items() for part, a in entry.items()}


def _grouped(tensors: dict[str, Array]) -> Entries:
    entries: Entries = {}
    for name, tensor in tensors.items():
        key, _, part = name.rpartition("|")
        entries.setdefault(key, {})[part] = tensor
    return entries


class Baseline:
    """One entry for each check, under the name of its test and its place in that test."""

    def __init__(self, folder: Path, replaying: bool) -> None:
        self.path, self.replaying = folder / FILE_NAME, replaying
        self.entries: Entries = {}
        self.added: Entries = {}
        self.tests_recorded: set[str] = set()
        self.test, self.checks_in_test = "", 0
        if replaying:
            require(self.path.is_file(), f"no baseline at {self.path}; record one first")
            self.entries = self._stored()
        else:
            require_writable(self.path)
            try:
                _ = self.path.exists() and self._stored()
            except InputError as error:
                raise InputError(f"{error}. It stays as it is; move it away to record") from None

    def _stored(self) -> Entries:
        tensors, header = decode(self.path, "baseline", FORMAT_VERSION)
        require("checksums" in header, f"{self.path}: this is not a scratchnet baseline")
        entries: Entries = {key: {} for key in header["checksums"]}
        entries |= _grouped(tensors)
        for key, entry in entries.items():
            whole = _checksum(entry) == header["checksums"].get(key)
            require(whole, f"{self.path}: the entry for {key} is damaged; record it again")
        rename = migration.renamed if header["version"] == 1 else str
        return {rename(key): entry for key, entry in entries.items()}

    def begin(self, test: str) -> None:
        self.test, self.checks_in_test = test, 0

    def next_key(self) -> str:
        self.checks_in_test += 1
        return f"{self.test} #{self.checks_in_test}"

    def add(self, key: str, call: Call, records: list[Record], report: Report) -> None:
        pools: Pools = {}
        made_with = {name: version(name) for name in ("scratchnet", "torch", "numpy")}
        made_with |= {"device": report.device, "data": report.data}
        made_with["python"] = platform.python_version()
        index = {"version": FORMAT_VERSION, "asked": signature(call), "made with": made_with}
        index["records"] = pack(records, pools)
        text = zlib.compress(json.dumps(index).encode())
        self.added[key] = {name: np.concatenate(pool) for name, pool in pools.items()}
        self.added[key]["index"] = np.frombuffer(text, np.uint8)

    def fetch(self, key: str, call: Call) -> tuple[list[Record], dict[str, str]]:
        """The records and the versions that made them."""
        if key not in self.entries:
            raise InputError(f"{self.path} has no entry for {key}; record it")
        entry = self.entries[key]
        index = json.loads(zlib.decompress(entry["index"].tobytes()))
        then, now = index["asked"], signature(call)
        for name in {**then, **now}:
            require(
                then.get(name) == now.get(name),
                f"the baseline of {key} is stale: {name} was {then.get(name)} when it was "
                f"recorded and is {now.get(name)} now; record it again",
            )
        records = unpack(index["records"], entry)
        if "version" not in index:  # a file may hold entries from before it was last recorded
            records = [migration.record_of(old, list(call.accept)) for old in records]
        return records, index["made with"]

    def hand_over(self) -> str:
        """The entries added since the last call, as text that can cross from an xdist worker."""
        content, self.added = safetensors.numpy.save(_flat(self.added)), {}
        return base64.b64encode(content).decode()

    def take_over(self, test: str, text: str) -> None:
        self.tests_recorded.add(test)
        self.entries |= _grouped(safetensors.numpy.load(base64.b64decode(text)))

    def left_alone(self) -> str:
        return f"Nothing was recorded, because the run did not pass; {self.path} is unchanged."

    def save(self) -> str:
        """Entries of tests that did not run are kept, so recording a few loses none."""
        require(self.entries, "no check ran, so there is nothing to record")
        old = self._stored() if self.path.exists() else {}
        entries = {k: v for k, v in old.items() if k.rpartition(" #")[0] not in self.tests_recorded}
        entries |= self.entries
        checksums = {key: _checksum(entry) for key, entry in entries.items()}
        content = encode(_flat(entries), "baseline", FORMAT_VERSION, checksums=checksums)
        write_atomically(self.path, content)
        return f"Recorded {len(self.entries)} checks in {self.path} ({len(content) / 1e6:.2f} MB)."
