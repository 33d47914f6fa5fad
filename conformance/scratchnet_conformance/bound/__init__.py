"""Runs torch in float64 while every tensor carries its worst-case rounding error."""

from . import composites, kinks, rules
from .tracker import Bound, NoRule

# The first three register their rules when imported.
__all__ = ["Bound", "NoRule", "composites", "kinks", "rules"]
