"""What Hypothesis chooses for an op, the explicit examples, and the arrays that follow."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from scratchnet.errors import InputError, require_known
from scratchnet.ops import Array

from ..core.arrays import cast
from ..core.example import Choices, Example, kind_of
from ..engine.check import Space
from . import fill
from .inputs import Input, free_axes, size_of
from .posing import Posed
from .row import Options, Row, Sizes
from .torch_op import TorchOp

UNSTRETCHED = 4  # examples in which every axis is short, for each one with a long axis
FREE = ("real", "root", "constant")  # inputs that stay valid whatever their values


def _stretches(posed: Posed) -> list[tuple[str, int]]:
    free = [axis for axis in free_axes(posed.row.inputs) if axis not in posed.sizes]
    return [(axis, size) for size in posed.row.long for axis in free]


def size_space(posed: Posed) -> Space:
    long, axes = _stretches(posed), free_axes(posed.row.inputs)
    sizes = {f"size {axis}": posed.sizes.get(axis, posed.row.short) for axis in axes}
    return {"stretch": [*[None] * (UNSTRETCHED * len(long) or 1), *long], **sizes}


def space_of(posed: Posed) -> Space:
    options = {name: posed.row.keywords[name] for name in posed.varied}
    return {**size_space(posed), **options, **fill.SPACE}


def plainer_space(row: Row) -> dict[str, Any]:
    """Rounding would take probabilities off their sum of 1."""
    if any(item.kind == "simplex" for item in row.inputs):
        return {}
    items = [item for item in row.inputs if item.kind != "index"][:8]
    inputs = {f"plain {i.name}": fill.PLAINER[0 if i.kind in FREE else -4 :] for i in items}
    return {"plain upstream": fill.PLAINER[1:], **inputs}


def roomy(posed: Posed, distinct: bool = True) -> dict[str, Any]:
    """Sizes at which every term shows: unequal ones, or equal ones with the default options."""
    row, chosen = posed.row, dict[str, Any](stretch=None)
    for index, axis in enumerate(free_axes(row.inputs)):
        sizes, wanted = posed.sizes.get(axis, row.short), 3 + distinct * (index % 2)
        chosen[f"size {axis}"] = min((n for n in sizes if n >= wanted), default=max(sizes))
    return chosen | {name: row.keywords[name][0] for name in posed.varied if not distinct}


def corners(posed: Posed) -> list[Choices]:
    """Each kind of numbers, each long axis, and each option alone, plain and extreme."""
    alone = [{name: value} for name in posed.varied for value in posed.row.keywords[name][1:]]
    kinds = ("ordinary", "huge values", "tiny values", "whole numbers")
    chosen: list[Choices] = [{"kind": kind} for kind in fill.KINDS]
    chosen += [option | {"kind": kind} for option in alone for kind in kinds]
    chosen += [{"stretch": stretch} for stretch in _stretches(posed)] + [roomy(posed, False)]
    return [{**roomy(posed), "all awkward": True, **corner} for corner in chosen]


def sizes_of(choices: Choices) -> Sizes:
    sizes = {key[5:]: size for key, size in choices.items() if key.startswith("size ")}
    return sizes | dict([choices["stretch"]] if choices["stretch"] else [])


def _array(item: Input, sizes: Sizes, rng: Generator, choices: Choices) -> Array:
    if item.kind == "index":
        return np.asarray(rng.integers(0, size_of(item.limit, sizes), item.shape(sizes)))
    return fill.filled(rng, item.shape(sizes), item.kind, choices)


def _drawn(posed: Posed, row: Row, options: Options, choices: Choices) -> dict[str, Array]:
    rng, sizes = np.random.default_rng(choices["seed"]), sizes_of(choices)
    row.settle(sizes, options)
    inputs: dict[str, Array] = {}
    for item in row.inputs:
        first = next(iter(inputs.values()), None)
        if (own := posed.weights.get(item.name)) is not None:
            array = own + 0.3 * rng.standard_normal(own.shape) / math.sqrt(math.prod(own.shape[1:]))
        else:
            awkward = first is None or first.dtype.kind == "i" or rng.random() < 0.6
            array = _array(item, sizes, rng, choices if awkward or "all awkward" in choices else {})
        near = kind_of(choices) == fill.NEAR_EQUAL and item.kind in ("real", "constant")
        if near and first is not None and first.shape == array.shape:
            array = first * (1 + 1e-6 * array * (rng.random(array.shape) < 0.7))
        inputs[item.name] = fill.plainer(array, choices.get(f"plain {item.name}"))
    options |= {
        e.name: _array(e, sizes, rng, {}) for e in row.extras if options.get(e.name) is True
    }
    return inputs


def _given(posed: Posed, row: Row, options: Options, given: Any) -> dict[str, Array]:
    def array(item: Input) -> Array:
        try:
            return np.array(
                given[item.name], {"index": "int64", "mask": "bool"}.get(item.kind, float)
            )
        except (KeyError, TypeError, ValueError):
            raise InputError(f"example= needs an array of numbers for {item.name!r}") from None

    for key in given:
        parts = [*(item.name for item in row.inputs), *posed.varied, "upstream", "view"]
        require_known(key, parts, "part of the example")
    options |= {name: given[name] for name in posed.varied if name in given}
    for extra in (extra for extra in row.extras if extra.name in posed.varied):
        options[extra.name] = None if given.get(extra.name) is None else array(extra)
    return {item.name: array(item) for item in row.inputs}


def build(
    posed: Posed, row: Row, op: TorchOp, constants: Options, choices: Choices, given: Any
) -> Example:
    """`row` is the posed one under the conventions in force, which set the `constants`."""
    dtype, kind = op.precision.name, kind_of(choices)
    options = {name: row.options[name][0] for name in row.required} | constants
    options |= {k: row.keywords[k][0] if given else choices[k] for k in posed.varied} | posed.pinned
    inputs = _given(posed, row, options, given) if given else _drawn(posed, row, options, choices)
    present = [*row.inputs, *(e for e in row.extras if options.get(e.name) is not None)]
    view = ("columns", "strided")[choices["seed"] % 2] * (kind == fill.VIEWS)
    example = Example(
        {name: cast(array, dtype) for name, array in inputs.items()},
        {name: cast(value, dtype) for name, value in options.items()},
        choices=choices,
        passed=posed.passed,
        learns=[item.name for item in row.inputs if item.learns],
        parameters=[item.name for item in present if item.parameter],
        updated=[item.name for item in present if item.updated],
        integers=[item.name for item in row.inputs if item.kind == "integer"],
        view=given.get("view", "") if given else view,
    )
    example = row.complete(example)
    if given and (own := given.get("upstream")) is not None:
        upstream = own if type(own) is tuple else [own]
    else:
        rng, how = np.random.default_rng(choices["seed"] + 1), choices.get("plain upstream")
        upstream = [fill.plainer(fill.upstream(rng, s, kind), how) for s in op.shapes(example)]
    return replace(example, batches=[[np.array(g, dtype) for g in upstream]])
