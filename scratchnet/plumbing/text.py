"""Making values safe for a terminal and for JSON."""

import math
from typing import Any

import numpy as np


def printable(text: str) -> str:
    """Users' text must not reach a terminal as escape codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
