"""An example with what torch said of it, and how that is laid out in arrays and JSON."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require

from ..core.example import Example
from ..core.expected import Expectations, Expected, Key
from ..core.precision import FLOAT64
from .noise import Noise

RUN_BLOCKS = 128


@dataclass(frozen=True)
class Record:
    example: Example
    conventions: list[str]  # those in force
    steps: list[Expectations]
    at_kinks: Expectations = field(default_factory=dict)  # only where they differ
    # If set, a tensor of more than twice so many elements is stored as a digest.
    blocks: int = 0
    shapes: dict[Key, tuple[int, ...]] = field(default_factory=dict)  # of those tensors


CLASSES: dict[str, Any] = {
    "record": Record,
    "example": Example,
    "expected": Expected,
    "noise": Noise,
}


def digest(array: Array, blocks: int) -> Array:
    """An element of each block, then the sums of the blocks, which cover every element."""
    if not 0 < 2 * blocks < array.size:
        return np.asarray(array)
    flat = array.astype(np.float64).ravel()
    starts = np.arange(blocks) * flat.size // blocks
    # Stepping further into each block keeps the samples out of any one column.
    samples = flat[starts + np.arange(blocks) * 37 % (flat.size // blocks)]
    return np.concatenate([samples, np.add.reduceat(flat, starts)])


def digested(expected: Expected, blocks: int) -> Expected:
    if not 0 < 2 * blocks < expected.value.size:
        return expected
    terms = -(-expected.value.size // blocks)
    bound = expected.bound + np.abs(expected.value) * (terms * FLOAT64.eps)
    value = digest(expected.value, blocks)
    return replace(expected, value=value, bound=digest(bound, blocks), ties=None)


def _narrowest(array: Array) -> Array:
    """The smallest type that holds the array exactly."""
    for dtype in {"f": ("float16", "float32"), "i": ("int16",)}.get(array.dtype.kind, ()):
        if np.array_equal(narrow := array.astype(dtype), array, equal_nan=True):
            return narrow
    return array


class Pools:
    """One flat array for each dtype. Equal arrays share a place in it."""

    def __init__(self) -> None:
        self.starts: dict[str, dict[bytes, int]] = {}
        self.lengths = Counter[str]()

    def place(self, array: Array) -> tuple[str, int]:
        stored = _narrowest(array)
        starts = self.starts.setdefault(name := stored.dtype.name, {})
        if (content := stored.tobytes()) not in starts:
            starts[content] = self.lengths[name]
            self.lengths[name] += stored.size
        return name, starts[content]

    def joined(self) -> dict[str, Array]:
        return {name: np.frombuffer(b"".join(starts), name) for name, starts in self.starts.items()}


def weight_of(value: Any) -> int:
    """In bytes, without the index."""
    pack(value, pools := Pools())
    return sum(pool.nbytes for pool in pools.joined().values())


def pack(value: Any, pools: Pools) -> Any:
    if isinstance(value, np.ndarray):
        return {"array": [*pools.place(value), value.dtype.name, value.shape]}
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
