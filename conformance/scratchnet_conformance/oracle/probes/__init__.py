"""Where the worst case is loose: torch in float64 again, with rounding of random sign added."""

from .doubts import probed
from .probe import Probe
from .spread import Run

__all__ = ["Probe", "Run", "probed"]
