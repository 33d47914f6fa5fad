"""Dotted paths through attributes, dicts and lists, such as "params.0" or "weight.grad"."""

from collections.abc import Mapping, MutableSequence
from typing import Any

import numpy as np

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


def write(target: Any, path: str, array: Any) -> None:
    """Into the array that is there if it fits, since a list of parameters may share that one."""
    parent, _, name = path.rpartition(".")
    owner, old = read(target, parent) if parent else target, read(target, path)
    fits = isinstance(old, np.ndarray) and (old.shape, old.dtype) == (array.shape, array.dtype)
    if fits and old.flags.writeable and old.flags.owndata:
        old[...] = array
    elif (slot := _slot(owner, name))[1]:
        owner[slot[0]] = array.copy(order="K")
    else:
        setattr(owner, name, array.copy(order="K"))
