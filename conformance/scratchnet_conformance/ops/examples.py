"""What Hypothesis chooses for an op, the explicit examples, and the arrays that follow."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError, require_known

from ..core.arrays import cast, fitted
from ..core.example import Choices, Example, kind_of
from ..core.precision import Precision
from ..engine.check import Space
from . import fill, long_sums, matrices
from .features import Form
from .inputs import Input, free_axes, size_of
from .posing import Posed
from .row import Options, Row, Sizes
from .torch_op import TorchOp

USUALLY = 4  # examples with short axes for each with a long one, and likewise without a feature
FREE = ("real", "root")  # inputs that stay valid whatever their values
VIEWS = ("columns", "strided")
SIZEABLE, UNWIELDY = 300, 30_000  # elements
Stretch = tuple[str, int]


def seldom(values: list[Any], usual: Any) -> list[Any]:
    return [*[usual] * (USUALLY * len(values) or 1), *values]


def size_space(posed: Posed) -> dict[str, Any]:
    long = [((axis, size),) for size in posed.row.long for axis in posed.free]
    axes = free_axes(posed.row.inputs)
    sizes = {f"size {axis}": posed.sizes.get(axis, posed.row.short) for axis in axes}
    return {"stretch": seldom(long, ()), **sizes}


def _option_space(posed: Posed) -> dict[str, Any]:
    masks = [i for i in posed.row.inputs + posed.row.extras if i.kind == "mask"]
    masked = any(item in posed.row.inputs or item.name in posed.varied for item in masks)
    return {name: posed.row.keywords[name] for name in posed.varied} | (
        {"mask": fill.MASKS} if masked else {}
    )


def space_of(posed: Posed) -> Space:
    return {"form": [""], **size_space(posed), **_option_space(posed), **fill.SPACE}


def plainer_space(row: Row) -> dict[str, Any]:
    """Rounding would take probabilities off their sum of 1."""
    if any(item.kind == "simplex" for item in row.inputs):
        return {}
    fixed = ("index", "label", "mask", *matrices.KINDS)
    items = [item for item in row.inputs if item.kind not in fixed][:8]
    inputs = {f"plain {i.name}": fill.PLAINER[0 if i.kind in FREE else -4 :] for i in items}
    return {"plain upstream": fill.PLAINER[1:], **inputs}


def _sized(posed: Posed, wanted: list[int]) -> dict[str, Any]:
    chosen: dict[str, Any] = {"stretch": ()}
    for index, axis in enumerate(free_axes(posed.row.inputs)):
        sizes, least = posed.sizes.get(axis, posed.row.short), wanted[index % len(wanted)]
        chosen[f"size {axis}"] = min((n for n in sizes if n >= least), default=max(sizes))
    return chosen


def roomy(posed: Posed, distinct: bool = True) -> dict[str, Any]:
    """Sizes at which every term shows: unequal ones, or equal ones with the default options."""
    defaults = {name: posed.row.keywords[name][0] for name in posed.varied if not distinct}
    return _sized(posed, [3, 3 + distinct]) | defaults


def unequal(posed: Posed, backwards: bool) -> dict[str, Any]:
    """No two axes alike, so that code does not fit a new shape by accident."""
    axes = posed.free[::-1] if backwards else posed.free
    lengths = (3, 4, 6, 7) if len(axes) < 5 else (3, 4)
    return roomy(posed) | {f"size {axis}": size for axis, size in zip(axes, lengths)}


def tiny(posed: Posed, *stretch: Stretch) -> dict[str, Any]:
    """Every other axis as short as still shows a wrong offset."""
    return _sized(posed, [2]) | {"stretch": stretch}


def sizeable(posed: Posed, count: int) -> list[Choices]:
    """Ordinary examples with so many elements that their rounding averages out."""
    most = max(sum(axis in posed.free for axis in item.axes) for item in posed.row.inputs)
    side = max(min(round(SIZEABLE ** (1 / max(most, 1))), 20), 3)
    plain, data = (
        sizes_of(roomy(posed)),
        [i for i in posed.row.inputs if i.name not in posed.weights],
    )

    def elements(length: int) -> int:
        """Fixed axes and multiples count too."""
        return max(math.prod(i.shape(plain | dict.fromkeys(posed.free, length))) for i in data)

    while side > 2 and elements(side + side // 2) > UNWIELDY:
        side -= 1
    rng = np.random.default_rng(0)
    sizes = (
        {f"size {a}": side + int(rng.integers(side // 2 + 1)) for a in posed.free}
        for _ in range(count)
    )
    return [roomy(posed, False) | chosen for chosen in sizes]


def alone(posed: Posed) -> list[dict[str, Any]]:
    """Each value of each option. A mask that is an option comes in each pattern."""
    space = _option_space(posed)
    present = {e.name: True for e in posed.row.extras if e.kind == "mask" and e.name in space}
    options = [{name: value} for name, values in space.items() for value in values[1:]]
    return [option | present if "mask" in option else option for option in options]


def corners(posed: Posed) -> list[Choices]:
    """Each kind of numbers, and each option alone, plain and extreme."""
    kinds = ("ordinary", "huge values", "tiny values", "whole numbers")
    chosen: list[Choices] = [{"kind": kind} for kind in fill.KINDS]
    chosen += [{"kind": fill.VIEWS, "view": view} for view in VIEWS]
    chosen += [option | {"kind": kind} for option in alone(posed) for kind in kinds]
    chosen += [roomy(posed, False), *(tiny(posed) | {"kind": kind} for kind in fill.KINKS)]
    return [{**roomy(posed), "all awkward": True, **corner} for corner in chosen]


def sizes_of(choices: Choices) -> Sizes:
    sizes = {key[5:]: size for key, size in choices.items() if key.startswith("size ")}
    return sizes | dict(choices["stretch"])


def lengths_in(posed: Posed, example: Example) -> Sizes:
    """As the arrays have them: a row may add to what was chosen, such as a kernel's reach."""
    pairs = zip(posed.row.inputs, example.inputs.values())
    named = (zip(item.axes[::-1], array.shape[::-1]) for item, array in pairs)
    return {axis: size for sizes in named for axis, size in sizes if not axis.isdigit()}


def _array(item: Input, sizes: Sizes, rng: Generator, choices: Choices) -> Array:
    if item.limit:
        return fill.indices(
            rng, item.shape(sizes), size_of(item.limit, sizes), item.kind == "label"
        )
    return fill.filled(rng, item.shape(sizes), item.kind, choices)


def _drawn(
    posed: Posed, row: Row, options: Options, choices: Choices, precision: Precision
) -> dict[str, Array]:
    rng, sizes = np.random.default_rng(choices["seed"]), sizes_of(choices)
    row.settle(sizes, options)
    inputs: dict[str, Array] = {}
    plain = {"mask": choices.get("mask")}
    for item in row.inputs:
        first = next(iter(inputs.values()), None)
        if (own := posed.weights.get(item.name)) is not None:
            array = own + 0.3 * rng.standard_normal(own.shape) / math.sqrt(math.prod(own.shape[1:]))
        else:
            awkward = first is None or first.dtype.kind == "i" or rng.random() < 0.6
            array = _array(
                item, sizes, rng, choices if awkward or "all awkward" in choices else plain
            )
        if first is not None and first.dtype.kind == "f" and item.kind == "real":
            array = fill.beside(rng, array, first, kind_of(choices))
        if item.kind in (*FREE, "positive"):
            array = long_sums.shaped(array, choices, precision)
            array = fitted(array, precision, kind_of(choices) in fill.FAR)
        inputs[item.name] = fill.plainer(array, choices.get(f"plain {item.name}"))
    for extra in (extra for extra in row.extras if options.get(extra.name) is True):
        options[extra.name] = _array(extra, sizes, rng, plain)
    return inputs


def _given(posed: Posed, row: Row, options: Options, given: Any) -> dict[str, Array]:
    def array(item: Input) -> Array:
        dtype = "int64" if item.limit else "bool" if "mask" in item.kind else "float64"
        if item.name in posed.weights and item.name not in given:
            return posed.weights[item.name]
        try:
            found = np.array(given[item.name], dtype)
        except (KeyError, TypeError, ValueError):
            found = None
        if found is None or given[item.name] is None:
            raise InputError(f"example= needs an array of numbers for {item.name!r}")
        return found

    given = {posed.own_names.get(key, key): value for key, value in given.items()}
    for key in given:
        parts = [*(item.name for item in row.inputs), *posed.varied, "upstream", "view", "form"]
        require_known(key, parts, "part of the example")
    require_known(given.get("form", ""), ["", *posed.forms], "form")
    options |= {name: given[name] for name in posed.varied if name in given}
    for extra in (extra for extra in row.extras if extra.name in posed.varied):
        options[extra.name] = None if given.get(extra.name) is None else array(extra)
    return {item.name: array(item) for item in row.inputs}


def build(
    posed: Posed, row: Row, op: TorchOp, constants: Options, choices: Choices, given: Any
) -> Example:
    """`row` is the posed one under the conventions in force, which set the `constants`."""
    dtype, kind = op.precision.name, kind_of(choices)
    form = posed.forms.get((given or choices).get("form", ""))
    row, form = form.of(row) if form else row, form or Form()
    options = {name: row.options[name][0] for name in row.required} | constants
    options |= {k: row.keywords[k][0] if given else choices[k] for k in posed.varied}
    options |= {**form.options, **posed.pinned}
    if given:
        inputs = _given(posed, row, options, given)
    else:
        inputs = _drawn(posed, row, options, choices, op.precision)
    if form.hidden:
        name, *others = inputs
        labels = next((inputs[other] for other in others if inputs[other].dtype.kind == "i"), None)
        inputs[name] = fill.hiding(choices["seed"], inputs[name], form.hidden, labels)
    present = [*row.inputs, *(e for e in row.extras if options.get(e.name) is not None)]
    view = choices.get("view", VIEWS[choices["seed"] % 2]) * (kind == fill.VIEWS)
    example = Example(
        {name: cast(array, dtype) for name, array in inputs.items()},
        {name: cast(value, dtype) for name, value in options.items()},
        choices=choices,
        passed=posed.passed,
        learns=[item.name for item in row.inputs if item.learns],
        parameters=[item.name for item in present if item.parameter],
        updated=[item.name for item in present if item.updated],
        integers=[item.name for item in row.inputs if item.kind in ("integer", "natural")],
        view=given.get("view", "") if given else view,
        spellings=posed.spellings,
    )
    example = row.complete(example)
    if given and (own := given.get("upstream")) is not None:
        upstream = own if type(own) is tuple else [own]
    else:
        rng, how = np.random.default_rng(choices["seed"] + 1), choices.get("plain upstream")
        drawn = (fill.upstream(rng, shape, kind) for shape in op.shapes(example))
        drawn = (
            fitted(long_sums.shaped(g, choices, op.precision, True), op.precision) for g in drawn
        )
        upstream = [fill.plainer(g, how) for g in drawn]
    try:
        return replace(example, batches=[[cast(np.array(g, float), dtype) for g in upstream]])
    except (TypeError, ValueError):
        raise InputError("example= needs an array of numbers for 'upstream'") from None
