"""Finds the one step of torch's graph at which a backward goes wrong, whatever the slip was."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from scratchnet.ops import Array

from ..core.arrays import from_torch, to_torch
from ..core.example import Example
from ..core.report import Cause
from ..core.variant import Variant
from ..engine.attempt import Attempt
from ..explain.diagnosis import ENOUGH, Evidence
from ..oracle.device import torch_side
from .chain import edges_of, pulled, step_of
from .planter import Planter
from .torch_op import TorchOp, Twin

UPSTREAMS = 3
SPARE_EQUATIONS = 4  # with fewer, any error would fit
PRODUCTS = ("mm", "addmm", "bmm", "mv", "convolution", "t", "transpose", "permute")


def _most_passes(example: Example) -> int:
    """Backward passes for one example. Fewer for a large one, to bound time and memory."""
    return min(2_000, 3_000_000 // example.size)


class _Graph(NamedTuple):
    outputs: list[Tensor]
    leaves: dict[str, Tensor]

    def pull(self, start: Any, gradients: Any) -> Array:
        """The gradients of all the leaves, end to end."""
        found = pulled(start, [*self.leaves.values()], gradients)
        return np.concatenate([array.ravel() for array in found])

    def backward(self, example: Example) -> Array:
        device = self.outputs[0].device
        return self.pull(self.outputs, [to_torch(np.asarray(g), device) for g in example.upstream])


def _graph(op: TorchOp, example: Example) -> _Graph:
    inputs, _, outputs = op.forward(example)
    return _Graph(outputs, {name: inputs[name] for name in example.learns})


def _gradients(attempt: Attempt) -> tuple[Array, Array]:
    """The candidate's and their bounds, end to end."""
    assert attempt.last
    pairs = [attempt.last.pair(key) for key in attempt.last.expected if key.stage == "backward"]
    arrays = zip(*((yours.ravel(), expected.bound.ravel()) for yours, expected in pairs))
    yours, bound = map(np.concatenate, arrays)
    return yours, bound


def _scalings(op: TorchOp, attempts: list[Attempt]) -> dict[int, tuple[str, Array]]:
    """The edges at which one factor for each element gives the candidate's gradients.

    The attempts differ only in their upstream gradient, so the factors must serve them all.
    """
    graph, flowing, fits = _graph(op, attempts[0].example), {}, {}  # type: ignore[var-annotated]
    edges = edges_of(graph.outputs)
    for place, (node, index) in enumerate(edges):
        seen = flowing.setdefault(place, [])
        node.register_hook(lambda outs, _, index=index, seen=seen: seen.append(outs[index]))
    yours, bounds = zip(*map(_gradients, attempts))
    errors = np.concatenate([y - graph.backward(a.example) for y, a in zip(yours, attempts)])
    # Solving loses a few digits of its own.
    slack = 100 * (np.concatenate(bounds) + np.abs(errors).max() * op.precision.eps)
    flowing = {place: seen[:] for place, seen in flowing.items() if seen and seen[0] is not None}
    passes = 0
    for place, flows in sorted(flowing.items(), key=lambda item: item[1][0].numel()):
        node, index = edges[place]
        if (passes := passes + flows[0].numel()) > _most_passes(attempts[0].example):
            break
        start = GradientEdge(*node.next_functions[index])
        units = torch.eye(flows[0].numel()).to(flows[0]).reshape(-1, *flows[0].shape)
        onward = np.stack([graph.pull([start], [unit]) for unit in units], axis=1)
        system = np.concatenate([onward * flow.ravel() for flow in from_torch(flows)])
        solution, _, rank, _ = np.linalg.lstsq(system, errors)
        tested = np.count_nonzero(np.abs(errors) > slack) >= rank + SPARE_EQUATIONS
        if tested and (np.abs(system @ solution - errors) <= slack).all():
            fits[place] = step_of(node), 1 + solution[system.any(0)]
    return fits


def wrong_slope(op: TorchOp, evidence: Evidence) -> Cause | None:
    """The evidence is at one choice of sizes, so that the graph is the same each time."""
    rng, found = np.random.default_rng(0), []
    for attempt in evidence.wrong[:ENOUGH]:
        example = attempt.example
        # Other numbers for a single one would only say the same again.
        count = min(UPSTREAMS, sum(g.size for g in example.upstream))
        others = [
            [np.asarray(rng.standard_normal(g.shape), g.dtype) for g in example.upstream]
            for _ in range(count - 1)
        ]
        attempts = [evidence.check.attempt(replace(example, batches=[g])) for g in others]
        with torch_side(op.device):
            found.append(_scalings(op, [attempt, *attempts]))
        if not found[-1]:
            return None
    places = [place for place in found[0] if all(place in fits for fits in found)]
    if len(found) < ENOUGH or not places:
        return None
    for place in places:
        factors = np.concatenate([fits[place][1] for fits in found])
        if np.ptp(factors) < op.precision.eps**0.33 * abs(factors[0] - 1):
            steps = " or of ".join(dict.fromkeys(found[0][place][0] for place in places))
            text = f"the backward of {steps} is off by a constant or a size"
            return Cause("factor", text, len(found))
    names = [*dict.fromkeys(found[0][p][0] for p in places if found[0][p][0] not in PRODUCTS)]
    text = f"the backward of {' or of '.join(names)} multiplies by the wrong slope"
    text += ", which alone accounts for every gradient"
    return Cause("wrong-function", text, len(found)) if 0 < len(names) <= 2 else None


def _remembering(twin: Twin, saved: list[Tensor], instead: dict[int, int]) -> Twin:
    """What the forward saves, and then its outputs, go into `saved`."""

    def pack(tensor: Tensor) -> int:
        saved.append(tensor)
        return len(saved) - 1

    def function(*inputs: Any, **options: Any) -> Any:
        with saved_tensors_hooks(pack, lambda place: saved[instead.get(place, place)].detach()):
            outputs = twin(*inputs, **options)
        several = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        saved.extend(y for y in several if isinstance(y, Tensor))
        return outputs

    return function


def _naming(saved: list[Tensor], graph: _Graph) -> Callable[[int], str]:
    def name(place: int) -> str:
        tensor, named = saved[place], {**graph.leaves}
        named |= {f"output {n + 1}": y for n, y in enumerate(graph.outputs)}
        for known, other in named.items():
            if other.data_ptr() == tensor.data_ptr():
                return known.removesuffix(" 1" * (len(graph.outputs) == 1))
        if tensor.grad_fn is None:
            return "a constant" if tensor.any() else "an array of zeros"
        step = step_of(tensor.grad_fn)
        alike = [*dict.fromkeys(t.grad_fn for t in saved if t.grad_fn)]
        alike = [node for node in alike if step_of(node) == step]
        which = f" number {alike.index(tensor.grad_fn) + 1} of {len(alike)}" * (len(alike) > 1)
        return f"the result of {step}{which}"

    return name


def wrong_saved_values(plant: Planter, failure: Attempt) -> Iterator[Variant]:
    """The backward reads one value of the forward in place of another of its shape."""

    def predict(instead: dict[int, int], example: Example) -> Any:
        kept: list[Tensor] = []
        try:
            return plant.ask(example, twin=_remembering(plant.op.twin, kept, instead))
        finally:
            kept.clear()  # they hold the graph, which holds them

    saved: list[Tensor] = []
    instead, texts, (yours, bound) = {}, {}, _gradients(failure)  # type: ignore[var-annotated]
    with torch_side(plant.op.device):
        twin = _remembering(plant.op.twin, saved, instead)
        graph = _graph(replace(plant.op, twin=twin), failure.example)
        name = _naming(saved, graph)
        forms = [(t.shape, t.dtype) if t.is_floating_point() else None for t in saved]
        pairs = [(a, b) for a, b in permutations(range(len(saved)), 2) if forms[a] == forms[b]]
        for right, wrong in [pair for pair in pairs if forms[pair[0]]][
            : _most_passes(failure.example)
        ]:
            instead[right] = wrong
            if (np.abs(graph.backward(failure.example) - yours) <= 100 * bound).all():
                texts[right, wrong] = (
                    f"the backward reads {name(wrong)} where {name(right)} belongs"
                )
            instead.clear()
    saved.clear()
    for (right, wrong), text in texts.items():
        yield plant.bug("wrong-argument", text, partial(predict, {right: wrong}))
