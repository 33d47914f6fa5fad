"""An example with what torch said of it, and how that is laid out in arrays and JSON."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from scratchnet.errors import require
from scratchnet.ops import Array

from ..core.example import Example
from ..core.expected import Expectations, Expected, Key
from ..core.precision import FLOAT64

DIGEST = 128  # a larger tensor of a run is stored as this many elements and block sums
Pools = dict[str, list[Array]]


@dataclass(frozen=True)
class Record:
    example: Example
    conventions: list[str]  # those in force
    steps: list[Expectations]
    at_kinks: Expectations = field(default_factory=dict)  # only where they differ


CLASSES: dict[str, Any] = {"record": Record, "example": Example, "expected": Expected}


def digest(array: Array) -> Array:
    """Evenly spaced elements, then sums of blocks that between them cover every element."""
    if array.size <= 2 * DIGEST:
        return np.asarray(array)
    flat = array.astype(np.float64).ravel()
    starts = np.arange(DIGEST) * flat.size // DIGEST
    # Stepping further into each block keeps the samples out of any one column.
    samples = flat[starts + np.arange(DIGEST) * 37 % (flat.size // DIGEST)]
    return np.concatenate([samples, np.add.reduceat(flat, starts)])


def digested(expected: Expected) -> Expected:
    terms = -(-expected.value.size // DIGEST) if expected.value.size > 2 * DIGEST else 0
    bound = expected.bound + np.abs(expected.value) * (terms * FLOAT64.eps)
    return replace(expected, value=digest(expected.value), bound=digest(bound))


def _narrowest(array: Array) -> Array:
    """The smallest type that holds the array exactly."""
    for dtype in ("float16", "float32") if array.dtype.kind == "f" else ():
        if np.array_equal(narrow := array.astype(dtype), array, equal_nan=True):
            return narrow
    return array


def pack(value: Any, pools: Pools) -> Any:
    if isinstance(value, np.ndarray):
        stored = _narrowest(value).ravel()
        start = sum(map(len, pool := pools.setdefault(stored.dtype.name, [])))
        pool.append(stored)
        return {"array": [stored.dtype.name, start, value.dtype.name, value.shape]}
    if name := next((name for name, kind in CLASSES.items() if type(value) is kind), None):
        return {name: {f.name: pack(getattr(value, f.name), pools) for f in fields(value)}}
    if isinstance(value, dict) and any(isinstance(key, Key) for key in value):
        return {"keyed": [[*key, pack(item, pools)] for key, item in value.items()]}
    if isinstance(value, dict):
        return {"dict": {key: pack(item, pools) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [pack(v, pools) for v in value]}
    value = value.item() if isinstance(value, np.generic) else value
    plain = value is None or isinstance(value, (str, int, float))
    require(plain, f"an option of type {type(value).__name__} cannot be stored in a baseline")
    return value


def unpack(node: Any, pools: dict[str, Array]) -> Any:
    """A class of an earlier format comes back as a dict of its fields."""
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "array":
        pool, start, dtype, shape = content
        return pools[pool][start : start + int(np.prod(shape))].reshape(shape).astype(dtype)
    if kind == "keyed":
        return {Key(stage, name): unpack(item, pools) for stage, name, item in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(unpack(item, pools) for item in content)
    return CLASSES.get(kind, dict)(**{key: unpack(item, pools) for key, item in content.items()})
