"""Check a hand-written backward pass against PyTorch, to within rounding."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import strategies
    from .adapters import array_graph, elementwise, layer, loss, per_tensor, renamed, scalar_graph
    from .checks import check_autograd, check_op, check_optimizer, check_training
    from .core.report import Mismatch, Report

__all__ = [
    "Mismatch",
    "Report",
    "array_graph",
    "check_autograd",
    "check_op",
    "check_optimizer",
    "check_training",
    "elementwise",
    "layer",
    "loss",
    "per_tensor",
    "renamed",
    "scalar_graph",
    "strategies",
]


def __getattr__(name: str) -> Any:
    # The pytest plugin loads this package in every run, so nothing is imported until it is used.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "strategies":
        return importlib.import_module(".strategies", __name__)
    home = "checks" if "check" in name else "core.report" if name.istitle() else "adapters"
    return getattr(importlib.import_module(f".{home}", __name__), name)
