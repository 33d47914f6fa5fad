"""What an example costs. It is counted and not timed, so that a seed fixes the examples."""

import sys
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.candidate import Breakage, Step

PROBED = (2, 64, 128)  # the sizes from which the cost of others is foretold
PER_LINE, PER_BYTE = 1e-6, 3e-9  # roughly, in seconds
NOISE = 20_000 * PER_BYTE  # Python's own allocations differ from run to run


def candidates_cost(steps: Iterator[Step]) -> float:
    """By the lines of Python that it runs, and the memory that it takes."""
    lines, outer, tracing = 0, sys.gettrace(), tracemalloc.is_tracing()

    def count(*_: Any) -> Any:
        nonlocal lines
        lines += 1
        return count

    tracemalloc.start()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.reset_peak()
    sys.settrace(count)
    try:
        with suppress(Breakage):  # an attempt at such a size reports it
            list(steps)
    finally:
        sys.settrace(outer)
        peak = tracemalloc.get_traced_memory()[1] - held
        if not tracing:
            tracemalloc.stop()
    return lines * PER_LINE + peak * PER_BYTE


def foretold(costs: list[float]) -> Callable[[int], float]:
    """What a size costs beyond the smallest, by the parabola through the probed sizes."""
    (a, b, c), (first, second) = PROBED, np.maximum(np.diff(costs) / np.diff(PROBED), 0)
    bend = (second - first) / (c - a) if (second - first) * (c - b) > NOISE else 0.0
    # To one digit, so that what noise is left seldom moves a limit.
    slope, bend = (float(f"{x:.1g}") for x in (first if bend else (first + second) / 2, bend))
    return lambda size: (size - a) * (slope + bend * max(size - b, 0))
