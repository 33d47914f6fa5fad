"""Makes a case from a draw."""

import math
from typing import Any

import numpy as np

from scratchnet.errors import InputError, require_known
from scratchnet.ops import Array

from ..conventions import Accepted
from ..search import Space
from ..trial import Draw
from . import fill, variants
from .candidate import Case
from .problem import Problem
from .shapes import Input, size_of
from .table import REQUIRED, RUNNING

UNSTRETCHED = 0.8  # the share of examples in which every axis is short


def axes_of(problem: Problem) -> list[str]:
    named = (axis for item in problem.inputs for axis in (*item.axes, item.limit))
    return list(dict.fromkeys(axis for axis in named if axis and not axis.isdigit()))


def stretches(problem: Problem) -> list[tuple[str, int]]:
    free = [axis for axis in axes_of(problem) if axis not in problem.sizes]
    return [(axis, size) for size in problem.row.long for axis in free]


def space_of(problem: Problem) -> Space:
    long = stretches(problem)
    short = [None] * max(1, round(len(long) * UNSTRETCHED / (1 - UNSTRETCHED)))
    space: Space = {"stretch": [*short, *long], "regime": fill.REGIMES}
    for name in problem.varied:
        # An array option is there or not; running statistics always are.
        space[name] = problem.row.options.get(name, (True,) if name in RUNNING else (None, True))
    for axis in axes_of(problem):
        space[f"size {axis}"] = problem.sizes.get(axis, problem.row.short)
    return space


def roomy(problem: Problem, distinct: bool = True) -> Draw:
    """Sizes at which every term shows: unequal ones, or equal ones with the default options."""
    space = space_of(problem)
    wanted = {f"size {axis}": 3 + distinct * (i % 2) for i, axis in enumerate(axes_of(problem))}
    draw: Draw = {key: size for key, size in wanted.items() if size in space[key]}
    defaults = {name: space[name][0] for name in problem.varied if not distinct}
    return draw | defaults | {"stretch": None}


def deliberate_draws(problem: Problem) -> list[Draw]:
    """What must not be left to luck: each long axis, and each option alone, plain and extreme."""
    space, plain = space_of(problem), roomy(problem, False) | roomy(problem)
    draws: list[Draw] = [
        {"stretch": stretch, "regime": "ordinary"} for stretch in stretches(problem)
    ]
    for option in [{}, *({name: value} for name in problem.varied for value in space[name][1:])]:
        for regime in ("ordinary", "huge values", "tiny values", "whole numbers"):
            draws.append(plain | option | {"regime": regime, "share": 1.0})
    return draws


def _options(problem: Problem, draw: Draw, accepted: Accepted) -> dict[str, Any]:
    row = problem.row
    options = {name: value for name, value in REQUIRED.items() if name in row.options}
    for name, value in accepted.items():
        options |= {name: value} if name in row.options else variants.AS_OPTIONS.get(name, {})
    options |= {name: draw[name] for name in problem.varied} | problem.pinned
    if "keep_probability" in accepted and options.get("p") == 0:
        options["p"] = 1.0
    if "stride" in options and options["stride"] is None:
        options["stride"] = options["kernel_size"]  # what torch means, spelt out
    return options


def _array(item: Input, sizes: dict[str, int], regime: str, rng: Any, draw: Draw) -> Array:
    shape = item.shape(sizes)
    if item.kind == "index":
        return np.asarray(rng.integers(0, size_of(item.limit, sizes), shape))
    values = fill.real(rng, shape, regime)
    if regime == "raw" and "raw" in draw:
        values = np.resize(draw["raw"], shape).round(12)
    return fill.in_domain(rng, values, item.kind, regime)


def _cast(array: Array, dtype: str) -> Array:
    return np.asarray(array, dtype if array.dtype.kind == "f" else None)


def _case(problem: Problem, inputs: dict[str, Array], options: Any, accepted: Accepted) -> Case:
    if "normalized_shape" in options and options["normalized_shape"] is None:
        x, *affine = inputs.values()
        options["normalized_shape"] = affine[0].shape if affine else x.shape[-1:]
    updated = [name for name in RUNNING if options.get(name) is not None]
    case = Case(
        inputs,
        options,
        problem.passed,
        learns=[item.name for item in problem.inputs if item.learns],
        parameters=[item.name for item in problem.inputs if item.role == "parameter"] + updated,
        updated=updated,
        integers=[item.name for item in problem.inputs if item.kind == "integer"],
    )
    if "one_hot_targets" in problem.row.conventions:
        case.classes = next(iter(inputs.values())).shape[-1]
    if problem.name == "dropout" and options.get("training", True):
        case.drop_rate = variants.drop_rate(options, accepted)
    return case


def sizes_of(problem: Problem, draw: Draw) -> dict[str, int]:
    sizes = {axis: draw[f"size {axis}"] for axis in axes_of(problem)}
    return sizes | dict([draw["stretch"]] if draw["stretch"] else [])


def drawn_case(problem: Problem, draw: Draw, accepted: Accepted, dtype: str) -> Case:
    rng, regime = np.random.default_rng(draw["seed"]), draw["regime"]
    sizes, options = sizes_of(problem, draw), _options(problem, draw, accepted)
    if "square_kernel" in accepted and "p" in sizes:
        sizes["q"] = sizes["p"]
    if problem.row.settle:
        problem.row.settle(sizes, options)
    inputs: dict[str, Array] = {}
    for item in problem.inputs:
        item, first = variants.domain(item, not inputs, accepted), next(iter(inputs.values()), None)
        if item.name in problem.weights:
            own = problem.weights[item.name]
            noise = rng.standard_normal(own.shape) / math.sqrt(math.prod(own.shape[1:]))
            array = own + 0.3 * noise
        else:
            awkward = (
                first is None or first.dtype.kind == "i" or rng.random() < draw.get("share", 0.6)
            )
            array = _array(item, sizes, regime if awkward else "ordinary", rng, draw)
        near = regime == "near-equal operands" and item.kind in ("real", "constant")
        if near and first is not None and first.shape == array.shape:
            array = first * (1 + 1e-6 * array * (rng.random(array.shape) < 0.7))
        inputs[item.name] = _cast(array, dtype)
    for extra in problem.row.extras:
        if options.get(extra.name) is True:
            options[extra.name] = _cast(_array(extra, sizes, "ordinary", rng, draw), dtype)
    case = _case(problem, inputs, options, accepted)
    case.regime, case.seed = regime, draw["seed"]
    if regime == "non-contiguous views":
        case.view = ("columns", "strided")[draw["seed"] % 2]
    return case


def given_case(problem: Problem, example: Any, accepted: Accepted, dtype: str) -> Case:
    """The one case that `example=` spells out."""
    extras = {extra.name: extra for extra in problem.row.extras}
    names = [item.name for item in problem.inputs]
    for key in example:
        require_known(key, [*names, *problem.varied, "upstream", "view"], "part of the example")

    def array(item: Input) -> Array:
        kind = {"index": "int64", "mask": "bool"}.get(item.kind, dtype)
        try:
            return np.array(example[item.name], kind)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"example= needs an array of numbers for {item.name!r}") from None

    defaults = {name: problem.row.options.get(name, [None])[0] for name in problem.varied}
    chosen = {name: example.get(name, default) for name, default in defaults.items()}
    chosen |= {k: array(extras[k]) for k, v in chosen.items() if k in extras and v is not None}
    inputs = {item.name: array(item) for item in problem.inputs}
    case = _case(problem, inputs, _options(problem, chosen, accepted), accepted)
    case.view = example.get("view", "")
    if "upstream" in example:
        given = example["upstream"]
        case.upstream = [np.array(g, dtype) for g in (given if type(given) is tuple else [given])]
    return case
