"""Autograd engines, of single numbers or of whole arrays."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import AdapterError, Remedy
from ..core.keywords import Function, declared, parameters_of
from .paths import read
from .signatures import required

# Where frameworks keep a tensor's numbers, and what they call its need for a gradient.
VALUES = ("numpy", "data", "value", "array", "val")
FLAGS = ("requires_grad", "require_grad", "needs_grad", "autograd")


def scalar_graph(
    node: Function, function: Function, value: str = "data", grad: str = "grad"
) -> tuple[Function, Function]:
    """An autograd engine of single numbers. `function` gets arrays of `node(number)`."""

    def numbers(nodes: Any, attribute: str, dtype: Any) -> Array:
        return np.asarray(np.frompyfunc(attrgetter(attribute), 1, 1)(nodes), dtype)

    def build(arrays: Sequence[Array]) -> tuple[list[Any], Any]:
        leaves = [np.frompyfunc(node, 1, 1)(array) for array in arrays]
        return leaves, function(*leaves)

    def forward(*arrays: Array) -> Any:
        return numbers(build(arrays)[1], value, arrays[0].dtype), arrays

    def backward(upstream: Array, arrays: Sequence[Array]) -> Any:
        leaves, output = build(arrays)  # a new graph, since these engines accumulate
        terms = np.ravel(output) * np.frompyfunc(node, 1, 1)(np.ravel(upstream))
        while len(terms) > 1:  # added in pairs, as most engines recurse once per level
            terms = np.concatenate([terms[:-1:2] + terms[1::2], terms[len(terms) // 2 * 2 :]])
        terms[0].backward()
        return tuple(numbers(leaf, grad, upstream.dtype) for leaf in leaves)

    return forward, backward


class Graph(NamedTuple):
    leaves: list[Any]
    outputs: list[Any]


class Forward(NamedTuple):
    arrays: Sequence[Array]
    options: dict[str, Any]
    unused: list[Graph]  # a backward uses it up, since these engines accumulate
    values: tuple[Any, ...]
    twice: bool


@dataclass
class Engine:
    tensor: Function
    function: Function
    value: str | None
    grad: str
    start: Function | None
    random: bool = False  # once seen, since on small inputs two draws often agree

    def _leaf(self, array: Array) -> Any:
        """Labels and masks stay arrays."""
        flags = {name: True for name in FLAGS if name in declared(self.tensor, 1)}
        return self.tensor(np.array(array), **flags) if array.dtype.kind not in "iub" else array

    def _numbers(self, node: Any) -> Any:
        if node is None or isinstance(node, (np.ndarray, np.generic, float, int)):
            return node
        if (name := self.value or next((n for n in VALUES if hasattr(node, n)), None)) is None:
            kind = type(node).__name__
            raise AdapterError(f"give array_graph() value=, the attribute with a {kind}'s numbers")
        found = read(node, name)
        return self._numbers(found() if callable(found) else found)

    def _graph(self, leaves: list[Any], options: dict[str, Any]) -> Graph:
        returned = self.function(*leaves, **options)
        return Graph(leaves, [*returned] if isinstance(returned, (tuple, list)) else [returned])

    def forward(self, twice: bool, /, *arrays: Array, **options: Any) -> Any:
        graph = self._graph([*map(self._leaf, arrays)], options)
        values = tuple(map(self._numbers, graph.outputs))
        return values if values[1:] else values[0], Forward(arrays, options, [graph], values, twice)

    def _again(self, leaves: list[Any], done: Forward) -> Graph | None:
        """None if the function draws random numbers, as dropout does."""
        graph = self._graph(leaves, done.options)
        pairs = zip(map(self._numbers, graph.outputs), done.values)
        self.random |= not all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
        return None if self.random else graph

    def _total(self, y: Any, g: Array) -> Any:
        weighted = y * self._leaf(np.asarray(g))
        return weighted.sum() if g.ndim and hasattr(weighted, "sum") else weighted

    def backward(self, upstream: Any, done: Forward) -> Any:
        gs = upstream if isinstance(upstream, tuple) else (upstream,)
        graph = (
            done.unused.pop() if done.unused else self._again([*map(self._leaf, done.arrays)], done)
        )
        if graph is None:
            raise RuntimeError("a graph with random numbers cannot be built again")
        leaves, uses = graph.leaves, [(graph.outputs, 1.0)]
        # Each input is used again, and so is each output. These shares lose no digit.
        if done.twice and (second := self._again(leaves, done)):
            uses = [(graph.outputs, 0.25)] * 2 + [(second.outputs, 0.5)]
        first, *rest = (self._total(y, g * share) for ys, share in uses for y, g in zip(ys, gs))
        total = sum(rest, first)
        if self.start:
            self.start(total)
        elif required(start := read(total, "backward")):
            start(np.ones_like(self._numbers(total)))
        else:
            start()
        pairs = zip(leaves, done.arrays)
        found = (None if leaf is array else read(leaf, self.grad) for leaf, array in pairs)
        return tuple(self._numbers(gradient) for gradient in found)


def array_graph(
    tensor: Function,
    function: Function,
    value: str | None = None,
    grad: str = "grad",
    backward: Function | None = None,
) -> tuple[Function, Function]:
    """An autograd engine of whole arrays. `function` gets a `tensor(array)` for each real input.

    `backward(total)` starts the backward pass, if `total.backward()` does not.
    """
    engine = Engine(tensor, function, value, grad, backward)

    def forward(*arrays: Array, **options: Any) -> Any:
        return engine.forward(True, *arrays, **options)

    text = "a tensor that is used twice gets a wrong total: all is right when each is used once"
    vars(forward)["remedy"] = Remedy("accumulation", text, partial(engine.forward, False))
    if own := parameters_of(function):
        vars(forward)["__signature__"] = inspect.Signature(own)
    return forward, engine.backward
