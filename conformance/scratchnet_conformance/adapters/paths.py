"""Dotted paths through attributes, dicts and lists, such as "params.0" or "weight.grad"."""

import operator
from collections.abc import Mapping, MutableSequence
from types import ModuleType
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import AdapterError


def _slot(owner: Any, name: str) -> tuple[Any, bool]:
    """The key or attribute that a name stands for, and whether it is a key."""
    if isinstance(owner, (Mapping, MutableSequence, tuple)):
        keys = {
            str(key): key for key in (owner if isinstance(owner, Mapping) else range(len(owner)))
        }
        if name in keys:
            return keys[name], True
    else:
        keys = getattr(owner, "__dict__", {})
    if not hasattr(owner, name):
        known = ", ".join(keys)
        raise AdapterError(f"{type(owner).__name__} has no {name!r}. Expected one of: {known}")
    return name, False


def read(target: Any, path: str) -> Any:
    for name in path.split("."):
        key, is_key = _slot(target, name)
        target = target[key] if is_key else getattr(target, key)
    return target


def _rebind(owner: Any, old: Array, new: Array, depth: int) -> None:
    places = owner if isinstance(owner, (dict, list)) else getattr(owner, "__dict__", None)
    if isinstance(places, (dict, list)) and depth and not isinstance(owner, (type, ModuleType)):
        for key, item in [*(places.items() if isinstance(places, dict) else enumerate(places))]:
            if item is old:
                places[key] = new
            else:
                _rebind(item, old, new, depth - 1)


def write(target: Any, path: str, array: Array) -> None:
    """A copy, which also takes the old array's place in any list of parameters that shares it."""
    parent, _, name = path.rpartition(".")
    owner, old, new = (
        read(target, parent) if parent else target,
        read(target, path),
        array.copy("K"),
    )
    key, is_key = _slot(owner, name)
    if isinstance(owner, tuple):
        raise AdapterError(f"{path!r} lies in a tuple and cannot be set; name the attribute itself")
    operator.setitem(owner, key, new) if is_key else setattr(owner, key, new)
    if isinstance(old, np.ndarray):
        _rebind(target, old, new, 2)
