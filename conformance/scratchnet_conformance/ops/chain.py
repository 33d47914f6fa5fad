"""Slips in the chain rule, planted one at a time in torch's own graph. They suit any op."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..answers import Answer
from .candidate import Case, output_names
from .slips import FROM_OUTPUT, NORM_AXES, Slip, Slips, eps_inside, normalised
from .table import Twin

MOST_PAIRS = 120
LONGEST_DIAGONAL = 32  # it takes one backward pass for each place
Edge = tuple[Any, int]  # a node of the graph, and which of its inputs
Step = tuple[str, Any]  # a node's name, and its output if it is an activation
Change = Callable[[Step, Tensor, Tensor], Tensor]  # (step, gradient out of it, gradient into it)


def _softmax(x: Tensor, dim: int = -1) -> Tensor:
    return (exp := x.exp()) / exp.sum(dim, keepdim=True)


def _attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return _softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v


def _whole_blocks(size: int, count: int) -> slice:
    return slice(count // size * size or count)


# The fused ops step by step, so that a path through them can go wrong.
UNFUSED: dict[str, Twin] = {
    "silu": lambda x: x * x.sigmoid(),
    "softmax": _softmax,
    "log_softmax": lambda x, dim=-1: x - x.logsumexp(dim, keepdim=True),
    "gelu": lambda x, **_: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "cross_entropy": lambda x, t, **options: F.nll_loss(_softmax(x).log(), t, **options),
    "binary_cross_entropy": lambda p, t, **_: -(t * p.log() + (1 - t) * (1 - p).log()).mean(),
    "scaled_dot_product_attention": _attention,
    **{name: normalised(axis, eps_inside) for name, axis in NORM_AXES.items()},
}
INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: (y / (1 - y)).log(),
    "tanh": torch.atanh,
}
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


def _edges(outputs: list[Tensor]) -> list[Edge]:
    nodes, edges = [y.grad_fn for y in outputs if y.grad_fn], []
    for node in nodes:
        for index, (child, _) in enumerate(node.next_functions):
            if child is not None:
                edges += [(node, index)] if _step(node) not in PLUMBING else []
                nodes += [child] if child not in nodes else []
    return edges


def _step(node: Any) -> str:
    return str(node.name().partition("Backward")[0].lower())


def _planting(places: tuple[int, ...], change: Change) -> Any:
    def hook(step: Step, index: int, outs: tuple[Tensor, ...], into: tuple[Tensor, ...]) -> Any:
        if outs[index] is None or into[0] is None:
            return None
        return (*outs[:index], change(step, outs[index], into[0]), *outs[index + 1 :])

    def meddle(outputs: list[Tensor], inputs: dict[str, Tensor]) -> None:
        edges = _edges(outputs)
        for node, index in (edges[place] for place in places):
            # A hook that held its own node would keep the whole graph alive for good.
            result = getattr(node, "_saved_result", None) if _step(node) in INVERSES else None
            step = _step(node), None if result is None else result.detach()
            node.register_hook(partial(hook, step, index))

    return meddle


def _cut(step: Step, out: Tensor, into: Tensor) -> Tensor:
    return torch.zeros_like(out)


def _bypass(step: Step, out: Tensor, into: Tensor) -> Tensor:
    return into.reshape(out.shape).clone()


def _transposed(step: Step, out: Tensor, into: Tensor) -> Tensor:
    return out.mT.clone()


def _given_input(step: Step, out: Tensor, into: Tensor) -> Tensor:
    name, result = step
    return into * FROM_OUTPUT[name](INVERSES[name](result))


def _diagonal(slips: Slips, axis: int, case: Case) -> Answer:
    parts = []
    for place in range(case.upstream[0].shape[axis]):
        masked = [g * (np.indices(g.shape)[axis] == place) for g in case.upstream]
        parts.append(slips.ask(replace(case, upstream=masked)))
    value, bound = (
        np.stack([getattr(answer, part).take(i, axis) for i, answer in enumerate(parts)], axis)
        for part in ("value", "bound")
    )
    return Answer(value, bound, "backward")


def _target_only(slips: Slips, case: Case) -> Answer:
    answer = slips.ask(case)
    return replace(answer, value=answer.value * np.eye(case.classes)[case.inputs["target"]])


def _without_output(slips: Slips, index: int, case: Case) -> Answer:
    return slips.ask(
        replace(case, upstream=[g * (i != index) for i, g in enumerate(case.upstream)])
    )


def _from_rows(slips: Slips, rows: Callable[[int], slice], case: Case) -> Answer:
    g = case.upstream[0]
    kept = np.zeros_like(g)
    kept[rows(len(g))] = g[rows(len(g))]
    return slips.ask(replace(case, upstream=[kept]))


def _turned_round(slips: Slips, name: str, case: Case) -> Answer:
    def meddle(outputs: list[Tensor], inputs: dict[str, Tensor]) -> None:
        inputs[name].data.copy_(inputs[name].data.mT.clone())

    return slips.ask(case, meddle=meddle)


def _whole_terms(slips: Slips, case: Case) -> Iterator[Slip]:
    for axis in (i for i, size in enumerate(case.upstream[0].shape) if size <= LONGEST_DIAGONAL):
        text = (
            f"only the diagonal of the Jacobian: what each place along axis {axis} "
            "does to the others is left out"
        )
        yield Slip("missing-term", text, partial(_diagonal, slips, axis))
    if case.classes:
        text = "only the diagonal of the softmax's Jacobian: the other classes get no gradient"
        yield Slip("missing-term", text, partial(_target_only, slips))
    for index, name in enumerate(output_names(len(case.upstream)) if case.upstream[1:] else ()):
        text = f"the backward ignores the upstream gradient of {name}"
        yield Slip("ignored-upstream", text, partial(_without_output, slips, index))
    for text, rows in SOME_ROWS.items():
        yield Slip(
            "missing-term",
            f"examples are left out of the sum: {text}",
            partial(_from_rows, slips, rows),
        )
    for name in case.learns:
        text = f"the backward uses {name} transposed the wrong way"
        yield Slip("transpose", text, partial(_turned_round, slips, name))


def chain_slips(slips: Slips, case: Case) -> Iterator[Slip]:
    if not slips.backward:
        for name in case.learns[1:]:
            for neutral in (np.zeros_like, np.ones_like):
                yield Slip("missing-term", f"{name} is left out", slips.with_input(name, neutral))
        return
    yield from _whole_terms(slips, case)
    twin = UNFUSED.get(slips.problem.name, slips.oracle.twin)
    edges: list[Edge] = []
    slips.ask(case, twin=twin, meddle=lambda outputs, _: edges.extend(_edges(outputs)))
    steps = [_step(node) for node, _ in edges]

    def slip(kind: str, text: str, places: tuple[int, ...], change: Change) -> Slip:
        named = " and ".join(dict.fromkeys(steps[place] for place in places))
        predict = partial(slips.ask, twin=twin, meddle=_planting(places, change))
        return Slip(kind, text.format(named), predict)

    # Each place alone, then every place where one kind of step recurs, as it does over time.
    fans = [sum(other is node for other, _ in edges) for node, _ in edges]
    roles = [(_step(n), fan, i, _step(n.next_functions[i][0])) for (n, i), fan in zip(edges, fans)]
    kinds: list[list[Any]] = [list(range(len(edges))), roles, [role[:2] for role in roles], steps]
    alike = (tuple(i for i, o in enumerate(keys) if o == key) for keys in kinds for key in keys)
    groups = list(dict.fromkeys(alike))
    missing = "a missing term: a path of the chain rule, through {}, is left out"
    for places in groups:
        step = steps[places[0]]
        yield slip("missing-term", missing, places, _cut)
        if step in ("relu", "mul", "div", *INVERSES):
            constant = step in ("mul", "div") and fans[places[0]] == 1
            kind = "mask" if step == "relu" else "factor" if constant else "missing-term"
            yield slip(kind, "the backward leaves out the factor from a {}", places, _bypass)
        if step in INVERSES:
            text = "a derivative of {} written for the output is given the input"
            yield slip("wrong-argument", text, places, _given_input)
        if len(places) == 1:
            yield slip("transpose", "a transpose is missing, next to a {}", places, _transposed)
    pairs = list(combinations(range(len(steps)), 2))
    for pair in pairs if len(pairs) <= MOST_PAIRS else ():
        yield slip("missing-term", missing, pair, _cut)
