"""The commands that need no torch."""

import sys

from ..plumbing.errors import InputError
from .commands import app
from .output import complain

__all__ = ["app", "run_app"]


def run_app() -> None:
    try:
        app(prog_name="scratchnet")
    except InputError as error:
        complain(str(error))
        sys.exit(2)
    except MemoryError:
        complain("out of memory; try a smaller network or batch")
        sys.exit(2)
