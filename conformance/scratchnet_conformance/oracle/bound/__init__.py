"""Runs torch in float64 while every tensor carries its worst-case rounding error."""

from . import composites, kinks, rules, sums
from .tracker import Bound, NoRule

# The modules register their rules when imported.
__all__ = ["Bound", "NoRule", "composites", "kinks", "rules", "sums"]
