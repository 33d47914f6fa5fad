"""A list of layers: forward keeps each cache, and backward walks them in reverse."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .layers import Layer
from .ops import Array
from .plumbing.errors import InputError, require, require_type

MAX_PARAMETERS = 100_000_000
PIECE = 65_536  # parameters that stay in the processor's cache together


class Network:
    """Parameters start at zero, and have the names and layout of a torch `nn.Sequential`.

    `copies=(k,)` stacks k independent dense networks that train side by side.
    """

    def __init__(
        self, *layers: Layer, dtype: DTypeLike = "float64", copies: tuple[int, ...] = ()
    ) -> None:
        for layer in layers:
            require_type(layer, Layer, "a network takes layers, such as Linear(2, 1)")
        shapes = [copies + shape for layer in layers for shape in layer.shapes.values()]
        require(shapes and min(map(min, shapes)) > 0, f"need sizes of 1 or more, not {shapes}")
        count = sum(map(math.prod, shapes))
        require(count <= MAX_PARAMETERS, f"{count:,} parameters; the limit is {MAX_PARAMETERS:,}")
        # Every parameter is a view of this one buffer, so an optimiser updates all in one sweep.
        self.flat: Array = np.zeros(count, dtype)
        self.flat_gradient: Array = np.zeros(count, dtype)
        self.parameters: dict[str, Array] = {}
        self.gradients: dict[str, Array] = {}
        self.copies = copies
        self.layers = [self._housed(*pair) for pair in enumerate(layers)]
        self._shortcuts = [_shortcuts(*pair) for pair in enumerate(self.layers)]
        self.signals: list[Array] = []  # dL/d(each layer's output), from the latest backward

    def forward(self, x: Array) -> tuple[Array, list[Any]]:
        if x.ndim < 2:
            raise InputError(f"expected a batch of examples, not an array of shape {x.shape}")
        caches: list[Any] = []
        for layer in self.layers:
            try:
                x, cache = layer.op.forward(x, *layer.parameters)
            except ValueError as error:
                which = f"layer {len(caches)}, {layer.name} {dict(layer.shapes) or ''}".strip()
                raise InputError(f"{which}, cannot take inputs of shape {x.shape}") from error
            caches.append(cache)
        return x, caches

    def backward(self, upstream: Array, caches: list[Any]) -> None:
        """The chain rule: what one layer's backward gives for its input goes to the one before."""
        self.signals = []
        for index in reversed(range(len(caches))):
            self.signals.insert(0, upstream)
            _, op, _, _, gradients = self.layers[index]
            if gradients:
                upstream, *found = op.backward(upstream, caches[index], **self._shortcuts[index])
                for gradient, new in zip(gradients, found):
                    if new is not gradient:
                        gradient[...] = new
            else:
                upstream = op.backward(upstream, caches[index])

    def load(self, parameters: Mapping[str, Array]) -> None:
        wanted = {name: view.shape for name, view in self.parameters.items()}
        given = {name: np.shape(parameters[name]) for name in sorted(parameters)}
        require(given == wanted, f"the parameters have shapes {given}; the network needs {wanted}")
        for name, view in self.parameters.items():
            view[...] = parameters[name]

    def pieces(self) -> tuple[list[Array], list[Array]]:
        """All parameters, and all gradients, as an optimiser takes them fastest."""
        cuts = range(PIECE, self.flat.size, PIECE)
        return np.split(self.flat, cuts), np.split(self.flat_gradient, cuts)

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many features or channels go in, and how many each layer with weights gives."""
        shapes = [layer.shapes["weight"] for layer in self.layers if "weight" in layer.shapes]
        return shapes[0][1], *(shape[0] for shape in shapes)

    def _housed(self, index: int, layer: Layer) -> Layer:
        """The layer, with its own stretch of the two buffers."""
        names = [f"{index}.{name}" for name in layer.shapes]
        for name, shape in zip(names, (self.copies + shape for shape in layer.shapes.values())):
            start = sum(taken.size for taken in self.parameters.values())
            place = slice(start, start + math.prod(shape))
            self.parameters[name] = self.flat[place].reshape(shape)
            self.gradients[name] = self.flat_gradient[place].reshape(shape)
        return layer._replace(
            parameters=tuple(self.parameters[name] for name in names),
            gradients=tuple(self.gradients[name] for name in names),
        )

    def __deepcopy__(self, memo: Any) -> "Network":
        """Copying the views one by one would cut them loose from the buffer."""
        other = Network(*self.layers, dtype=self.flat.dtype, copies=self.copies)
        other.flat[...] = self.flat
        return other


def _shortcuts(index: int, layer: Layer) -> dict[str, Any]:
    """Work that a backward may offer to skip: the gradient of the data, and a copy of the rest."""
    offered = inspect.signature(layer.op.backward).parameters if layer.gradients else ()
    wanted = {"needs_x": index > 0, "out": layer.gradients}
    return {name: value for name, value in wanted.items() if name in offered}
