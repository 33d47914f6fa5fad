"""Source text for a failure. Every value goes through repr, so users' text stays text."""

import keyword
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..core.arrays import to_numpy
from ..core.call import Call
from ..core.keywords import function_class

SHOWN_ELEMENTS = 24
MOST_SPELT_OUT = 400


def show(value: Any) -> str:
    if isinstance(value, (list, tuple)) and any(isinstance(v, (np.ndarray, list)) for v in value):
        return f"[{', '.join(map(show, value))}]"
    if not isinstance(value, (np.ndarray, np.generic)):
        return repr(value)
    if value.size > SHOWN_ELEMENTS:
        kind = "" if value.dtype.kind == "f" else f"{value.dtype} "  # the headline has theirs
        return f"<{kind}array of shape {value.shape}>"
    text = np.array2string(
        np.asarray(value),
        separator=", ",
        precision=8 if value.size < 10 else 3,
        max_line_width=10**6,
    )
    return " ".join(text.split()).replace("[ ", "[").replace(" ,", ",").replace(" ]", "]")


class _Source:
    """Spells values, and gathers the imports that they need."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.imports: list[str] = []
        self.names: dict[str, Any] = dict.fromkeys(reserved)

    def function(self, value: Any, role: str) -> str:
        """By its own name, imported if it can be; otherwise by the role that it plays."""
        if owner := function_class(value):
            return f"{name}.apply" if (name := self.function(owner, "")) else role
        name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
        module = "numpy" if isinstance(value, np.ufunc) else module
        module = "torch.nn.functional" if module == "torch._C._nn" else module
        plain = all(
            w.isidentifier() and not keyword.iskeyword(w) for w in (name, *module.split("."))
        )
        if not plain or getattr(sys.modules.get(module), name, None) is not value:
            return role
        if module == "__main__":
            return name
        # A library's function in full, so that it never takes the place of one of the user's.
        library = module.partition(".")[0] in ("torch", "numpy")
        if library or (name != role and self.names.setdefault(name, value) is not value):
            self.imports.append(f"import {module}")
            return f"{module}.{name}"
        self.imports.append(f"from {module} import {name}")
        return name

    def literal(self, value: Any, role: str, typed: bool = False) -> str:
        """Arrays are `typed` where nothing else will make arrays of their lists."""
        if isinstance(value, Mapping):
            pairs = (f"{k!r}: {self.literal(v, f'{role}[{k!r}]', typed)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, (list, tuple)):
            items = ", ".join(self.literal(v, f"{role}[{i}]", typed) for i, v in enumerate(value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if hasattr(value, "dtype") and (array := to_numpy(value)) is not None:
            text = self.literal(array.tolist(), role)
            self.imports += ["import numpy"] * (typed and array.ndim > 0)
            return f"numpy.array({text}, {array.dtype.name!r})" if typed and array.ndim else text
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        plain = value is None or isinstance(value, (str, int, float, range))
        return repr(value) if plain else self.function(value, role)


def snippet(call: Call, accept: list[str], example: Any) -> str:
    names, source = [call.name], _Source([*call.functions, "like", *call.details])
    arguments = [source.function(value, role) for role, value in call.functions.items()]
    origin, *others = (getattr(value, "origin", None) for value in call.functions.values())
    if origin and all(other is origin for other in others):
        adapter, parts, keywords = origin
        inner = [source.function(value, "") for value in parts.values()]
        if all(inner):
            names.append(adapter)
            inner += [f"{key}={value!r}" for key, value in keywords.items()]
            arguments = [f"{'*' * (len(arguments) > 1)}{adapter}({', '.join(inner)})"]
    details = {"like": call.like, **call.details, "example": example}
    details |= details.pop("hyper", {})
    if not example:  # too large or too random to spell out: give it again, or draw it again
        details |= {"seed": call.seed, "profile": call.profile.name}
        arguments += ["example=example"] * ("example" in call.details)
    details["dtype"] = (
        None if call.dtype == "float64" and call.name != "check_autograd" else call.dtype
    )
    details |= {"device": None if call.device == "cpu" else call.device, "accept": accept or None}
    for key, value in ((key, value) for key, value in details.items() if value is not None):
        arguments.append(
            f"{key}={key if key == 'batches' else source.literal(value, key, key == 'options')}"
        )
    imports = [f"from scratchnet_conformance import {', '.join(names)}", *source.imports]
    return "; ".join([*dict.fromkeys(imports), f"{call.name}({', '.join(arguments)})"])
