"""Source text for a failure. Every value goes through repr, so users' text stays text."""

import keyword
import sys
from typing import Any

import numpy as np

from ..core.call import Call

SHOWN_ELEMENTS = 24
MOST_SPELT_OUT = 400


def show(value: Any) -> str:
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], (np.ndarray, list)):
        return f"[{', '.join(map(show, value))}]"
    if not isinstance(value, (np.ndarray, np.generic)):
        return repr(value)
    if value.size > SHOWN_ELEMENTS:
        return f"<{value.dtype} array of shape {value.shape}>"
    text = np.array2string(np.asarray(value), separator=", ", precision=8, max_line_width=10**6)
    return " ".join(text.split()).replace("[ ", "[").replace(" ,", ",").replace(" ]", "]")


def literal(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    return type(value)(map(literal, value)) if isinstance(value, (list, tuple)) else value


def _reference(value: Any, role: str, imports: list[str]) -> str:
    """A function by its own name, imported if it can be; otherwise by the role that it plays."""
    name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None) or ""
    words = [name, *module.split(".")]
    plain = all(word.isidentifier() and not keyword.iskeyword(word) for word in words)
    if not plain or getattr(sys.modules.get(module), name, None) is not value:
        return role
    if module != "__main__":
        imports.append(f"from {module} import {name}")
    return name


def snippet(call: Call, accept: list[str], example: Any) -> str:
    imports = [f"from scratchnet_conformance import {call.name}"]
    arguments = [_reference(value, role, imports) for role, value in call.functions.items()]
    origin, *others = (getattr(value, "origin", None) for value in call.functions.values())
    if origin and all(other is origin for other in others):
        adapter, parts, keywords = origin
        inner = [_reference(value, role, imports) for role, value in parts.items()]
        if all(name != role for name, role in zip(inner, parts)):
            imports[0] += f", {adapter}"
            inner += [f"{key}={value!r}" for key, value in keywords.items()]
            arguments = [f"{'*' * (len(arguments) > 1)}{adapter}({', '.join(inner)})"]
    details = {"like": call.like, **call.details, "example": literal(example)}
    details |= details.pop("hyper", {})
    if not details.get("example"):  # too large or too random to spell out: draw it again
        details |= {"seed": call.seed, "profile": call.profile.name}
    if call.dtype != "float64":
        details["dtype"] = call.dtype
    if call.device != "cpu":
        details["device"] = call.device
    if accept:
        details["accept"] = accept
    for key, value in details.items():
        if value is not None:
            opaque = callable(value) or key == "batches"
            arguments.append(f"{key}={_reference(value, key, imports) if opaque else repr(value)}")
    return "; ".join([*dict.fromkeys(imports), f"{call.name}({', '.join(arguments)})"])
