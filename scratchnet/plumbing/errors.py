"""The error for anything a user can put right, and the checks that raise it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input. The message names the cause; the command line exits with 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_known(name: object, known: Iterable[str], what: str) -> None:
    names = list(known)
    if name not in names:
        close = difflib.get_close_matches(str(name), names, n=1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"unknown {what} {name!r}.{guess} Expected one of: {', '.join(names)}")


def require_type(value: object, kind: type | tuple[type, ...], expected: str) -> None:
    require(isinstance(value, kind), f"{expected}, not {type(value).__name__}")
