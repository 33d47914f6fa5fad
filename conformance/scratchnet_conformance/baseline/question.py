"""What a check asked torch, in terms that hold from one machine and version to the next."""

import inspect
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import to_numpy
from ..core.call import Call
from ..core.keywords import declared

Facts = dict[str, Any]
PLAIN = (str, int, float, type(None))
DIGITS = 6  # to which settings must agree: another machine may compute them a little differently


def _fingerprint(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _fingerprint(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [_fingerprint(item) for item in value]
    if hasattr(value, "state_dict"):
        return [type(value).__name__, {k: list(v.shape) for k, v in value.state_dict().items()}]
    if hasattr(value, "shape"):
        return list(value.shape)
    if isinstance(value, PLAIN):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _details(call: Call) -> dict[str, Any]:
    details = dict(call.details)
    if "options" in details:  # the images are stored, so where they came from does not matter
        details["options"] = {k: v for k, v in details["options"].items() if k != "data"}
    return details


def signature(call: Call) -> Facts:
    """The arguments, with each array as its shape and each function as its name."""
    details = _details(call)
    if "batches" in details:
        details["batches"] = zlib.crc32(repr(_fingerprint(details["batches"])).encode())
    own = declared(call.first, 1)
    optional = [name for name, default in own.items() if default is not inspect.Parameter.empty]
    asked = {"check": call.name, "like": call.like, "dtype": call.dtype, **details}
    asked |= {"accept": sorted(call.accepted), "keywords": sorted(optional)}
    return _fingerprint(asked)  # type: ignore[no-any-return]


def _contents(array: Any) -> float:
    """A sum that changes with any element, and with their order."""
    flat = np.nan_to_num(np.array(to_numpy(array), float).ravel(), posinf=3.0, neginf=-5.0)
    return float(np.abs(flat + np.abs(flat) / 2) @ (1 + np.arange(flat.size) * 0.618 % 1))


def facts_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Its plain parts by their paths. A module's weights are inputs, and so are left out."""
    if isinstance(value, PLAIN):
        yield name, value
    elif isinstance(value, type):
        yield name, value.__name__
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from facts_of(f"{name}[{key!r}]", item)
    elif hasattr(value, "named_modules"):
        layers = {f"{name}.{path}".rstrip("."): layer for path, layer in value.named_modules()}
        yield f"the number of layers in {name}", len(layers)
        for place, (path, layer) in enumerate(layers.items()):
            yield f"layer {place} of {name}", f"{path}: {type(layer).__name__}"
            for key, item in vars(layer).items():
                if key[0] != "_" and isinstance(item, (*PLAIN, tuple)):
                    yield from facts_of(f"{path}.{key}", item)
        for path, parameter in value.named_parameters():
            yield f"{name}.{path}.requires_grad", parameter.requires_grad
    elif hasattr(value, "shape"):
        yield f"the sum over {name}", _contents(value)


def settings_of(call: Call) -> Facts:
    """What the signature leaves out: the settings of modules, and the numbers in arrays."""
    parts = {name: _details(call).get(name) for name in ("loss", "options", "example")}
    return dict(fact for item in {"like": call.like, **parts}.items() for fact in facts_of(*item))


def _differ(then: Any, now: Any) -> bool:
    if isinstance(then, float) and isinstance(now, float):
        return bool(abs(then - now) > 10.0**-DIGITS * min(abs(then), abs(now)))
    return bool(then != now)


def first_change(then: Facts, now: Facts) -> str:
    """Among the facts that both have, since another version of torch has other attributes."""
    changed = (name for name in then if name in now and _differ(then[name], now[name]))
    name = next(changed, "")
    return name and f"{name} was {then[name]} when it was recorded and is {now[name]} now"


def _written(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, partial):
        for given in (value.func, value.args, value.keywords):
            yield from _written(given, seen)
    elif inspect.isfunction(value) and id(value) not in seen:
        seen.add(id(value))
        with suppress(OSError, ValueError):  # it has no file, or a variable is not yet set
            yield inspect.getsource(value)
            names = inspect.getclosurevars(value)
            used = sorted({**names.nonlocals, **names.globals}.items())
            for part in (value.__defaults__, value.__kwdefaults__, *(item for _, item in used)):
                yield from _written(part, seen)
    else:
        yield from (repr(fact) for fact in facts_of("", value))


def source_of(call: Call) -> int:
    """A checksum of `like` as it is written, with what it refers to. It needs no torch."""
    is_function = inspect.isfunction(call.like) or isinstance(call.like, partial)
    return zlib.crc32(ascii([*_written(call.like, set())]).encode()) if is_function else 0
