"""Torch's graph of one example, with the module that made each of its steps."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.arrays import to_torch
from ...core.example import Example
from ...core.expected import Key, Results
from ..chain import Change, Edge, plant_at, pulled
from ..torch_op import TorchOp, flattened
from .calls import KnownCall, Watching

Node = Any
LOSS = "the loss"  # owns what comes after the module


def children(node: Node) -> Iterator[Node]:
    return (child for child, _ in node.next_functions if child is not None)


def below(starts: Iterable[Node], without: Collection[Node] = ()) -> list[Node]:
    """The nodes and all that they were computed from, each after what it needs."""
    order, seen = [], set()
    stack = [(node, False) for node in starts if node is not None][::-1]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen and node not in without:
            seen.add(node)
            stack += [(node, True), *((child, False) for child in children(node))]
    return order


def common_layer(names: Iterable[str]) -> str:
    levels = zip(*(name.split(".") for name in names))
    shared: list[str] = []
    while len(level := set(next(levels, ()))) == 1:
        shared += level
    return ".".join(shared)


class Graph:
    def __init__(self, module: nn.Module, op: TorchOp, example: Example) -> None:
        self.owners: dict[Node, str] = {}  # in the order of the forward
        self.ends: dict[str, list[Node]] = {}  # by module, the nodes of its outputs
        self.starts: dict[str, list[Node]] = {}  # and of its inputs
        self.open = [""]  # the modules that are running
        watching = Watching(lambda: self.open[-1])
        with ExitStack() as hooks:
            for name, layer in module.named_modules():
                enter, leave = partial(self._enter, name), partial(self._leave, name)
                hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(leave))
            inputs, _, self.outputs = op.forward(example, tracking=watching)
        self.open = [LOSS]
        self._claim(self.outputs)
        self.calls: list[KnownCall] = watching.calls
        self.upstream = [to_torch(np.asarray(g), op.device) for g in example.upstream]
        self.tensors = {name: inputs[name] for name in example.learns}
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        # By their first use. One that is used again later is wrong whenever the first use is.
        self.leaves: dict[str, Node] = {
            names[id(node.variable)]: node
            for node in self.owners
            if id(getattr(node, "variable", None)) in names
        }

    def _claim(self, values: Any) -> None:
        starts = [tensor.grad_fn for tensor in flattened(values)]
        self.owners |= dict.fromkeys(below(starts, self.owners), self.open[-1])

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim([args, [*kwargs.values()]])
        self.starts.setdefault(name, []).extend(x.grad_fn for x in flattened(args))
        self.open.append(name)

    def _leave(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        self._claim(output)
        self.ends.setdefault(name, []).extend(y.grad_fn for y in flattened(output))
        self.open.pop()

    def reaching(self, names: Iterable[str]) -> set[Node]:
        """The nodes through which any of these gets a gradient."""
        found = {self.leaves[name] for name in names}
        for node in self.owners:
            if not found.isdisjoint(children(node)):
                found.add(node)
        return found

    @cached_property
    def edges(self) -> list[Edge]:
        return [
            (node, index)
            for node in self.owners
            for index, (child, _) in enumerate(node.next_functions)
            if child is not None
        ]

    def pull(self, names: Sequence[str], start: Any = None, gradients: Any = None) -> Results:
        """The gradients of these, from the outputs or from any other place."""
        if start is None:
            start, gradients = zip(*(p for p in zip(self.outputs, self.upstream) if p[0].grad_fn))
        found = pulled(start, [self.tensors[name] for name in names], gradients)
        return {Key("backward", name): g for name, g in zip(names, found)}

    def pull_with(self, names: Sequence[str], places: Sequence[int], change: Change) -> Results:
        """With the gradient changed at these edges."""
        with ExitStack() as hooks:
            for place in places:
                hooks.enter_context(plant_at(self.edges[place], change))
            return self.pull(names)

    def gradient_at(self, call: KnownCall) -> Tensor:
        live = [pair for pair in zip(self.outputs, self.upstream) if pair[0].grad_fn]
        ys, gs = zip(*live)
        return torch.autograd.grad(ys, [call.end], gs, True)[0]
