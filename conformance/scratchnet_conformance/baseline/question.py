"""What a check asked torch, in terms that hold from one machine and version to the next."""

import inspect
import sysconfig
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.arrays import to_numpy
from ..core.call import Call
from ..core.keywords import declared

Facts = dict[str, Any]
PLAIN = (str, int, float, type(None))
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# What a partial, a bound method or a decorated function is made of.
WRAPPED = ("func", "args", "keywords", "__func__", "__self__", "__wrapped__", "__defaults__")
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


def _written(value: Any, names: Collection[str], seen: set[int]) -> Iterator[str]:
    """`names` are the attributes that the code which refers to it may read."""
    if isinstance(value, (*PLAIN, np.ndarray, Mapping, list, tuple)):
        yield from map(repr, facts_of("", value))
    elif id(value) not in seen and not _installed(value):
        seen.add(id(value))
        parts = [getattr(value, name, None) for name in (*WRAPPED, *names)]
        if inspect.isfunction(value):
            with suppress(OSError, ValueError):  # it has no file, or a variable is not yet set
                yield inspect.getsource(value)
                found, names = inspect.getclosurevars(value), value.__code__.co_names
                parts += [item for _, item in sorted({**found.nonlocals, **found.globals}.items())]
        elif callable(value) and not isinstance(value, type):
            parts += [
                inspect.getattr_static(value, "__call__", None),
                getattr(value, "__dict__", None),
            ]
        for part in parts:
            yield from _written(part, names, seen)


def _installed(value: Any) -> bool:
    """A library's code changes with its version, which says nothing of the torch side."""
    own = inspect.ismodule(value) or inspect.isroutine(value) or isinstance(value, type)
    file = getattr(inspect.getmodule(value), "__file__", None) if own else ""
    return file is None or file.startswith(LIBRARIES)


def source_of(call: Call) -> int:
    """A checksum of `like` as it is written, with what it refers to. It needs no torch."""
    if isinstance(call.like, str) or hasattr(call.like, "named_modules"):
        return 0
    return zlib.crc32(ascii([*_written(call.like, (), set())]).encode())
