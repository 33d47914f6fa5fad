"""Runs torch in float64 while every tensor carries its worst-case rounding error."""

from . import complex_numbers, composites, kinks, rules, sums
from .tracker import Bound, Meter, Mode, NoRule, as_one_step

# The modules register their rules when imported.
__all__ = [
    "Bound",
    "Meter",
    "Mode",
    "NoRule",
    "as_one_step",
    "complex_numbers",
    "composites",
    "kinks",
    "rules",
    "sums",
]
