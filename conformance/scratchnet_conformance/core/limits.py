"""Sizes past which a call is refused, before any array is copied."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from scratchnet.plumbing.errors import require

MAX_ELEMENTS = 20_000_000
MAX_STEPS = 100_000


def _elements(value: Any) -> int:
    """Of an array, or of nested lists if they are as long as their first."""
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    is_list = isinstance(value, Sequence) and not isinstance(value, str) and len(value)
    return len(value) * _elements(value[0]) if is_list else 1


def require_within_limits(name: str, value: Any) -> None:
    several = isinstance(value, (list, tuple)) and value and hasattr(value[0], "shape")
    if isinstance(value, Mapping):
        for key, item in value.items():
            require_within_limits(f"{name}[{key!r}]", item)
        steps = value.get("steps")
        too_long = isinstance(steps, int) and steps > MAX_STEPS
        require(not too_long, f"{name} asks for {steps} steps; the limit is {MAX_STEPS:,}")
    else:
        count = sum(map(_elements, value)) if several else _elements(value)
        require(count <= MAX_ELEMENTS, f"{name}: {count:,} elements; limit {MAX_ELEMENTS:,}")
