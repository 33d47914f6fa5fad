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

from .answers import Answer
from .conventions import spell
from .ops.candidate import Case as OpCase
from .optimizers.candidate import Case as OptimizerCase
from .report import Report
from .request import Request, declared
from .training.candidate import Case as TrainingCase

Entries = dict[str, dict[str, Array]]

FILE_NAME = "scratchnet-baseline.safetensors"
FORMAT_VERSION = 1
DIGEST = 128  # a larger tensor of a trajectory is stored as this many elements and block sums
RECORDS: dict[str, type] = {
    "answer": Answer,
    "op case": OpCase,
    "optimizer case": OptimizerCase,
    "training case": TrainingCase,
}


def digest(array: Array) -> Array:
    """Evenly spaced elements, then sums of blocks that between them cover every element."""
    if array.size <= 2 * DIGEST:
        return np.asarray(array)
    flat = array.astype(np.float64).ravel()
    starts = np.arange(DIGEST) * flat.size // DIGEST
    # Stepping further into each block keeps the samples out of any one column.
    samples = flat[starts + np.arange(DIGEST) * 37 % (flat.size // DIGEST)]
    return np.concatenate([samples, np.add.reduceat(flat, starts)])


def digest_answer(answer: Answer) -> Answer:
    terms = -(-answer.value.size // DIGEST) if answer.value.size > 2 * DIGEST else 0
    bound = answer.bound + np.abs(answer.value) * (terms * np.finfo(np.float64).eps)
    return Answer(digest(answer.value), digest(bound), answer.stage)


def _narrowest(array: Array) -> Array:
    """The smallest type that holds the array exactly."""
    for dtype in ("float16", "float32") if array.dtype.kind == "f" else ():
        if np.array_equal(narrow := array.astype(dtype), array, equal_nan=True):
            return narrow
    return array


def _pack(value: Any, pools: dict[str, list[Array]]) -> Any:
    if isinstance(value, np.ndarray):
        stored = _narrowest(value).ravel()
        pool = pools.setdefault(stored.dtype.name, [])
        start = sum(map(len, pool))
        pool.append(stored)
        return {"array": [stored.dtype.name, start, value.dtype.name, value.shape]}
    if name := next((name for name, kind in RECORDS.items() if type(value) is kind), None):
        return {name: {key: _pack(item, pools) for key, item in vars(value).items()}}
    if isinstance(value, dict):
        return {"dict": {key: _pack(item, pools) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return {type(value).__name__: [_pack(item, pools) for item in value]}
    value = value.item() if isinstance(value, np.generic) else value
    plain = value is None or isinstance(value, (str, int, float))
    require(plain, f"an option of type {type(value).__name__} cannot be stored in a baseline")
    return value


def _unpack(node: Any, pools: dict[str, Array]) -> Any:
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "array":
        pool, start, dtype, shape = content
        return pools[pool][start : start + int(np.prod(shape))].reshape(shape).astype(dtype)
    if kind in ("list", "tuple"):
        items = [_unpack(item, pools) for item in content]
        return items if kind == "list" else tuple(items)
    fields = {key: _unpack(item, pools) for key, item in content.items()}
    return fields if kind == "dict" else RECORDS[kind](**fields)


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


def signature(request: Request) -> dict[str, Any]:
    details = dict(request.details)
    if "options" in details:  # the images are stored, so where they came from does not matter
        details["options"] = {k: v for k, v in details["options"].items() if k != "data"}
    if "batches" in details:
        details["batches"] = zlib.crc32(repr(_fingerprint(details["batches"])).encode())
    first = next(iter(request.functions.values()))
    optional = [k for k, default in declared(first, 1).items() if default is not Parameter.empty]
    asked = {"check": request.check, "like": request.like, "dtype": request.dtype, **details}
    asked |= {"accept": sorted(spell(request.accepted)), "keywords": sorted(optional)}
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
        return entries

    def begin(self, test: str) -> None:
        self.test, self.checks_in_test = test, 0

    def next_key(self) -> str:
        self.checks_in_test += 1
        return f"{self.test} #{self.checks_in_test}"

    def add(self, key: str, request: Request, records: list[Any], report: Report) -> None:
        pools: dict[str, list[Array]] = {}
        made_with = {name: version(name) for name in ("scratchnet", "torch", "numpy")}
        made_with |= {
            "python": platform.python_version(),
            "device": report.device,
            "data": report.data,
        }
        index = {
            "asked": signature(request),
            "made with": made_with,
            "records": _pack(records, pools),
        }
        text = zlib.compress(json.dumps(index).encode())
        self.added[key] = {name: np.concatenate(pool) for name, pool in pools.items()}
        self.added[key]["index"] = np.frombuffer(text, np.uint8)

    def fetch(self, key: str, request: Request) -> tuple[list[Any], dict[str, str]]:
        """The records and the versions that made them."""
        if key not in self.entries:
            raise InputError(f"{self.path} has no entry for {key}; record it")
        entry = self.entries[key]
        index = json.loads(zlib.decompress(entry["index"].tobytes()))
        then, now = index["asked"], signature(request)
        for name in {**then, **now}:
            require(
                then.get(name) == now.get(name),
                f"the baseline of {key} is stale: {name} was {then.get(name)} when it was "
                f"recorded and is {now.get(name)} now; record it again",
            )
        return _unpack(index["records"], entry), index["made with"]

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
