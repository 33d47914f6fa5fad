"""Fit common calling styles to the checks, with the user's code untouched."""

from .functions import elementwise, loss, per_tensor
from .graphs import array_graph, scalar_graph
from .layers import layer
from .signatures import renamed

__all__ = ["array_graph", "elementwise", "layer", "loss", "per_tensor", "renamed", "scalar_graph"]
