"""A stack of layers: forward keeps each cache, and backward walks them in reverse."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .errors import InputError, require, require_known
from .ops import ACTIVATIONS, LINEAR, Array, Op, linear_input_gradient, linear_parameter_gradients

MAX_PARAMETERS = 100_000_000


class Layer(NamedTuple):
    name: str
    op: Op
    parameters: tuple[Array, ...] = ()
    gradients: tuple[Array, ...] = ()


class Network:
    """Linear layers of the given sizes, `activation` between them and `output` after the last.

    Parameters start at zero and have the names and layout of a torch `nn.Sequential`.
    `copies=(k,)` stacks k independent networks that train side by side.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str = "relu",
        output: str = "identity",
        *,
        bias: bool = True,
        dtype: DTypeLike = "float64",
        copies: tuple[int, ...] = (),
    ) -> None:
        require(len(sizes) > 1 and min(sizes) > 0, f"need two or more sizes of 1 or more: {sizes}")
        for name in (activation, output):
            require_known(name, ACTIVATIONS, "activation")
        count = math.prod(copies) * sum((ins + bias) * outs for ins, outs in pairwise(sizes))
        require(count <= MAX_PARAMETERS, f"{count:,} parameters; the limit is {MAX_PARAMETERS:,}")
        self.sizes, self.activation, self.output = tuple(sizes), activation, output
        # Every parameter is a view of this one buffer, so an optimiser updates all in one sweep.
        self.flat: Array = np.zeros(count, dtype)
        self.flat_gradient: Array = np.zeros(count, dtype)
        self.parameters: dict[str, Array] = {}
        self.gradients: dict[str, Array] = {}
        self.layers: list[Layer] = []
        for ins, outs in pairwise(sizes):
            if self.layers:
                self.layers.append(Layer(activation, ACTIVATIONS[activation]))
            shapes = {"weight": (outs, ins), "bias": (outs,)} if bias else {"weight": (outs, ins)}
            views = (self._claim(name, copies + shape) for name, shape in shapes.items())
            self.layers.append(Layer("linear", LINEAR, *zip(*views)))
        if output != "identity":
            self.layers.append(Layer(output, ACTIVATIONS[output]))

    def __deepcopy__(self, memo: Any) -> "Network":
        """Copying the views one by one would cut them loose from the buffer."""
        first = self.layers[0].parameters
        form: Any = {
            "bias": len(first) > 1,
            "dtype": self.flat.dtype,
            "copies": first[0].shape[:-2],
        }
        twin = Network(self.sizes, self.activation, self.output, **form)
        twin.flat[...] = self.flat
        return twin

    def _claim(self, name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
        start = sum(taken.size for taken in self.parameters.values())
        place, name = slice(start, start + math.prod(shape)), f"{len(self.layers)}.{name}"
        self.parameters[name] = self.flat[place].reshape(shape)
        self.gradients[name] = self.flat_gradient[place].reshape(shape)
        return self.parameters[name], self.gradients[name]

    def load(self, parameters: Mapping[str, Array]) -> None:
        wanted = {name: view.shape for name, view in self.parameters.items()}
        given = {name: np.shape(parameters[name]) for name in sorted(parameters)}
        require(given == wanted, f"the parameters have shapes {given}; the network needs {wanted}")
        for name, view in self.parameters.items():
            view[...] = parameters[name]

    def forward(self, x: Array) -> tuple[Array, list[Any]]:
        if x.ndim < 2 or x.shape[-1] != self.sizes[0]:
            raise InputError(f"expected inputs of shape (batch, {self.sizes[0]}), not {x.shape}")
        caches = []
        for _, op, parameters, _ in self.layers:
            x, cache = op.forward(x, *parameters)
            caches.append(cache)
        return x, caches

    def backward(self, upstream: Array, caches: list[Any]) -> list[Array]:
        """Overwrite `gradients`, and return dL/d(each layer's output), first to last."""
        signals = [upstream]
        for index in range(len(caches) - 1, 0, -1):
            _, op, _, gradients = self.layers[index]
            if gradients:
                linear_parameter_gradients(upstream, caches[index], *gradients)
                upstream = linear_input_gradient(upstream, caches[index])
            else:
                upstream = op.backward(upstream, caches[index])
            signals.append(upstream)
        # Nobody learns from the gradient of the data, so the first layer skips that product.
        linear_parameter_gradients(upstream, caches[0], *self.layers[0].gradients)
        return signals[::-1]
