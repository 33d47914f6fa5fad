"""Bugs in the chain rule, planted one at a time in torch's own graph. They suit any op."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scratchnet.ops import Array

from ..core.arrays import from_torch
from ..core.example import Example
from ..core.expected import Expected
from ..core.report import CauseKind
from ..core.variant import Variant
from .candidate import output_keys
from .planter import Planter
from .row import Row
from .rows.activations import FROM_OUTPUT

MOST_PAIRS = 120
MISSING = "a missing term: a path of the chain rule, through {}, is left out"
LONGEST_DIAGONAL = 32  # it takes one backward pass for each place
Edge = tuple[Any, int]  # a node of the graph, and which of its inputs
Link = tuple[str, Any]  # a node's name, and its output if it is an activation
Change = Callable[[Link, Tensor, Tensor], Tensor]  # (node, gradient out of it, gradient into it)


def _whole_blocks(size: int, count: int) -> slice:
    return slice(count // size * size or count)


INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: (y / (1 - y)).log(),
    "tanh": torch.atanh,
}
FROM_RESULT = (*INVERSES, "softmax")
SOME_ROWS: dict[str, Callable[[int], slice]] = {
    "only the last counts, as with = for +=": lambda n: slice(n - 1, n),
    "only the first counts": lambda n: slice(1),
    "the last is skipped": lambda n: slice(n - 1),
    "the first is skipped": lambda n: slice(1, n),
    **{
        f"those after the last whole block of {size}": partial(_whole_blocks, size)
        for size in (8, 16, 32, 64, 128, 256)
    },
}
# Steps that only move numbers about; nothing is learnt from changing them too.
PLUMBING = ("view", "unsafeview", "reshape", "expand", "clone", "squeeze", "unsqueeze", "alias")


def edges_of(outputs: list[Tensor]) -> list[Edge]:
    nodes, edges = [y.grad_fn for y in outputs if y.grad_fn], []
    for node in nodes:
        for index, (child, _) in enumerate(node.next_functions):
            if child is not None:
                edges += [(node, index)] if step_of(node) not in PLUMBING else []
                nodes += [child] if child not in nodes else []
    return edges


def pulled(start: Any, leaves: list[Tensor], gradients: Any) -> list[Array]:
    """The leaves' gradients, zero where none arrives. The graph is kept."""
    found = torch.autograd.grad(start, leaves, gradients, True, allow_unused=True)
    return from_torch([torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves)])


def step_of(node: Any) -> str:
    return re.sub("^(Safe|Native)|Backward.*", "", node.name()).lower()


def plant_at(edge: Edge, change: Change) -> Any:
    """Returns the hook's handle."""
    node, index = edge
    # A hook that held its own node would keep the whole graph alive for good.
    result = getattr(node, "_saved_result", None) if step_of(node) in FROM_RESULT else None
    link = step_of(node), None if result is None else result.detach()

    def hook(outs: tuple[Tensor, ...], into: tuple[Tensor, ...]) -> Any:
        if outs[index] is None or into[0] is None:
            return None
        return (*outs[:index], change(link, outs[index], into[0]), *outs[index + 1 :])

    return node.register_hook(hook)


def _planting(places: tuple[int, ...], change: Change) -> Any:
    def meddle(outputs: list[Tensor], inputs: dict[str, Tensor]) -> None:
        edges = edges_of(outputs)
        for place in places:
            plant_at(edges[place], change)

    return meddle


def cut(node: Link, out: Tensor, into: Tensor) -> Tensor:
    return torch.zeros_like(out)


def _bypass(node: Link, out: Tensor, into: Tensor) -> Tensor:
    return into.reshape(out.shape).clone()


def _transposed(node: Link, out: Tensor, into: Tensor) -> Tensor:
    return out.mT.clone()


def _given_input(node: Link, out: Tensor, into: Tensor) -> Tensor:
    name, result = node
    return into * FROM_OUTPUT[name](INVERSES[name](result))


def _without_the_sum(own_term: bool, node: Link, out: Tensor, into: Tensor) -> Tensor:
    weights: Tensor = node[1]
    return into * weights * (1 - weights * own_term)


def _diagonal(plant: Planter, axis: int, example: Example) -> Expected:
    values, bounds = [], []
    for place in range(example.upstream[0].shape[axis]):
        masked = [g * (np.indices(g.shape)[axis] == place) for g in example.upstream]
        expected = plant.ask(replace(example, batches=[masked]))
        values.append(expected.value.take(place, axis))
        bounds.append(expected.bound.take(place, axis))
    return Expected(np.stack(values, axis), np.stack(bounds, axis))


def _without_output(index: int, example: Example) -> Any:
    return {"batches": [[g * (i != index) for i, g in enumerate(example.upstream)]]}


def _only_rows(rows: Callable[[int], slice], g: Any) -> Any:
    kept = np.zeros_like(g)
    kept[rows(len(g))] = g[rows(len(g))]
    return kept


def _turned_round(name: str, outputs: list[Tensor], inputs: dict[str, Tensor]) -> None:
    inputs[name].data.copy_(inputs[name].data.mT.clone())


def rows_left_out(plant: Planter) -> Iterator[Variant]:
    for which, rows in SOME_ROWS.items():
        text = f"examples are left out of the sum: {which}"
        yield plant.upstream("missing-term", text, partial(_only_rows, rows))


def _whole_terms(plant: Planter) -> Iterator[Variant]:
    upstream = plant.example.upstream
    for axis in (i for i, size in enumerate(upstream[0].shape) if size <= LONGEST_DIAGONAL):
        text = f"what each place along axis {axis} does to the others is left out"
        text = f"only the diagonal of the Jacobian: {text}"
        yield plant.bug("missing-term", text, partial(_diagonal, plant, axis))
    for index, key in enumerate(output_keys(len(upstream)) if upstream[1:] else ()):
        text = f"{plant.key} ignores the upstream gradient of {key}"
        yield plant.altered("ignored-upstream", text, partial(_without_output, index))
    yield from rows_left_out(plant)
    for name in plant.example.learns:
        text = f"the backward uses {name} transposed the wrong way"
        yield plant.bug("transpose", text, partial(plant.ask, meddle=partial(_turned_round, name)))


def _fan(node: Any) -> int:
    return sum(child is not None for child, _ in node.next_functions)


def groups_of(edges: list[Edge], singly: bool = True) -> list[tuple[int, ...]]:
    """Each place alone, then every place where one kind of step recurs, as it does over time."""
    roles = [(step_of(n), _fan(n), i, step_of(n.next_functions[i][0])) for n, i in edges]
    kinds: list[list[Any]] = [list(range(len(edges)))] * singly
    kinds += [roles, [role[:2] for role in roles], [role[0] for role in roles]]
    groups: dict[tuple[int, Any], list[int]] = {}
    for number, keys in enumerate(kinds):
        for place, key in enumerate(keys):
            groups.setdefault((number, key), []).append(place)
    return list(dict.fromkeys(map(tuple, groups.values())))


def slips(edges: list[Edge]) -> Iterator[tuple[CauseKind, str, Change]]:
    """What may go wrong at these edges, which are of one kind of step."""
    step = step_of(edges[0][0])
    yield "missing-term", MISSING.format(step), cut
    if step in ("relu", "mul", "div", *INVERSES):
        constant = step in ("mul", "div") and _fan(edges[0][0]) == 1
        kind: CauseKind = "mask" if step == "relu" else "factor" if constant else "missing-term"
        yield kind, f"the backward leaves out the factor from a {step}", _bypass
    if step in INVERSES:
        text = f"a derivative of {step} written for the output is given the input"
        yield "wrong-argument", text, _given_input
    if step == "softmax":
        text = "only the diagonal of a softmax's Jacobian, p (1 - p), is used"
        yield "missing-term", text, partial(_without_the_sum, True)
        text = "the sum over the row is missing from a softmax's backward"
        yield "missing-term", text, partial(_without_the_sum, False)
    if len(edges) == 1:
        yield "transpose", f"a transpose is missing, next to a {step}", _transposed


def bugs(row: Row, plant: Planter) -> Iterator[Variant]:
    if not plant.backward:
        for name in plant.example.learns[1:]:
            for neutral in (np.zeros_like, np.ones_like):
                yield plant.input("missing-term", f"{name} is left out", name, neutral)
        return
    yield from _whole_terms(plant)
    twin = row.unfused or plant.op.twin
    edges: list[Edge] = []
    plant.ask(plant.example, twin=twin, meddle=lambda outputs, _: edges.extend(edges_of(outputs)))

    def bug(kind: Any, text: str, places: tuple[int, ...], change: Change) -> Variant:
        return plant.bug(
            kind, text, partial(plant.ask, twin=twin, meddle=_planting(places, change))
        )

    for places in groups_of(edges):
        for kind, text, change in slips([edges[place] for place in places]):
            yield bug(kind, text, places, change)
    pairs = list(combinations(range(len(edges)), 2))
    for pair in pairs if len(pairs) <= MOST_PAIRS else ():
        steps = " and ".join(dict.fromkeys(step_of(edges[place][0]) for place in pair))
        yield bug("missing-term", MISSING.format(steps), pair, cut)
