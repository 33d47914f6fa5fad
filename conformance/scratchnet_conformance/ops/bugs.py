"""Bugs that any op can have. Those of one op alone are in its row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np

from ..core.example import Example
from ..core.expected import OUTPUT, Expected, Key
from ..core.variant import Variant
from ..explain.diagnosis import Explanation
from .planter import Planter
from .posing import Posed
from .row import Row
from .rows import OPS

CLIP_LIMITS = (1, 5, 10, 15, 20, 30, 50, 100, 500)
ONE_FOR_ALL: dict[str, Any] = {
    "first element": lambda g: g.flat[0],
    "first row": lambda g: g[:1],
    "mean": np.mean,
    "sum": np.sum,
}
MISUSES = {
    "twice": lambda value: value * value,
    "as 1 - {}": lambda value: 1 - value,
    "as 1 / {}": lambda value: 1 / value,
    "with the wrong sign": lambda value: -value,
}


def _flip(array: Any) -> Any:
    return array.swapaxes(-1, -2)


def _always(value: Any, old: Any) -> Any:
    return value


def _everywhere(one: Any, g: Any) -> Any:
    return np.broadcast_to(one(g), g.shape)


def _padding_counted(plant: Planter, name: str, axis: int | None, example: Example) -> Expected:
    expected, share = plant.ask(example), np.mean((example.inputs | example.options)[name], axis)
    share = np.reshape(share, share.shape + (1,) * (expected.value.ndim - share.ndim))
    return Expected(expected.value * share, expected.bound)


def transposes(plant: Planter) -> Iterator[Variant]:
    def transposed(example: Example) -> Expected:
        return Expected(_flip((expected := plant.ask(example)).value), _flip(expected.bound))

    yield plant.bug("transpose", "{tensor} is transposed", transposed)
    for name in plant.example.learns:
        text = f"a transpose of {name} is left out, or is one too many"
        yield plant.input("transpose", text, name, _flip)
    if plant.backward:
        yield plant.upstream("transpose", "the upstream gradient is transposed", _flip)
        for other in (Key("backward", name) for name in plant.example.learns):
            text, predict = f"{plant.key} holds what is {other}", partial(plant.ask, key=other)
            if other in plant.wrong:
                yield plant.bug(
                    "swapped", f"the gradients come back in another order: {text}", predict
                )
            else:
                yield plant.bug("wrong-argument", text, predict)


def _of_options(posed: Posed, plant: Planter) -> Iterator[Variant]:
    for name, values in posed.row.options.items() if plant.backward else ():
        for value in values[1:] if name not in posed.passed else ():
            text = f"the backward is that for {name}={value!r}, and the forward is not"
            yield plant.option("wrong-function", text, name, partial(_always, value))
    for name in (k for k in (*posed.varied, *posed.pinned) if k not in plant.example.updated):
        default, where = posed.row.options.get(name, [None])[0], f"the {plant.key.stage}"
        text = f"{where} ignores {name}"
        yield plant.option("ignored-option", text, name, partial(_always, default))
        if name in posed.row.pairs:
            text = f"{where} has the height and width of {name} swapped"
            yield plant.option("swapped", text, name, lambda v: v[::-1] if type(v) is tuple else v)
        for how, change in MISUSES.items() if isinstance(default, float) else ():
            text = f"{where} applies {name} {how.format(name)}"
            yield plant.option("misused-option", text, name, change)


def _of_other_ops(posed: Posed, plant: Planter) -> Iterator[Variant]:
    def predict(other: Row, example: Example) -> Expected:
        options = {k: v for k, v in example.options.items() if k in other.options}
        return plant.ask(replace(example, options=options), twin=other.twin)

    def form(row: Row) -> Any:
        return [item.axes for item in row.inputs], row.elementwise, row.logits

    for name, other in OPS.items():
        if name != posed.name and form(other) == form(posed.row):
            yield plant.bug(
                "wrong-function", "{tensor} is that of " + name, partial(predict, other)
            )


def known(posed: Posed, plant: Planter) -> Iterator[Explanation]:
    def exchanged(one: str, other: str, example: Example) -> Any:
        return {"inputs": example.inputs | {one: example.inputs[other]}}

    def forward_again(example: Example) -> Expected:
        inputs = example.inputs | {plant.key.name: example.upstream[0]}
        return plant.ask(replace(example, inputs=inputs), OUTPUT)

    def overwritten(name: str, key: Key, example: Example) -> Any:
        result = plant.ask(example, key).value.reshape(example.inputs[name].shape)
        return {"inputs": example.inputs | {name: result}}

    row, example = posed.row, plant.example
    if plant.backward:
        text = "{tensor} ignores the upstream gradient"
        text += (
            ""
            if example.upstream[0].ndim or example.learns[1:]
            else "; loss() multiplies it in for you"
        )
        yield plant.upstream("ignored-upstream", text, np.ones_like)
        for how, one in ONE_FOR_ALL.items():
            text = f"the backward scales everything by the upstream gradient's {how}"
            yield plant.upstream("ignored-upstream", text, partial(_everywhere, one))
    yield from _of_options(posed, plant)
    yield from row.bugs(plant)
    for name, value in ((k, value) for k in posed.passed for value in row.options.get(k, ())[1:]):
        text = f"the {plant.key.stage} ignores {name}, and always takes {value!r}"
        yield plant.option("ignored-option", text, name, partial(_always, value))
    for name, axis in (
        (i.name, axis) for i in row.inputs if i.kind == "mask" for axis in (-1, None)
    ):
        text = f"a mean counts the places that {name} leaves out"
        yield plant.bug("size-factor", text, partial(_padding_counted, plant, name, axis))
    if plant.backward and len(example.inputs) == 1:
        text = "the backward hands the upstream gradient on unchanged"
        yield plant.formula("missing-term", text, lambda g, x, y, _: g.clone())
    if plant.backward and not posed.name:
        text = "the backward applies the forward map, where its transpose belongs"
        yield plant.bug("transpose", text, forward_again)
    yield from transposes(plant)
    yield from _of_other_ops(posed, plant) if posed.name else ()
    reals = [item.name for item in row.inputs if posed.name or item.kind == "real"]
    for one, other in permutations(reals, 2) if len(example.inputs) < 4 else ():
        text = f"{other} is used where {one} belongs"
        yield plant.altered("wrong-argument", text, partial(exchanged, one, other))
    results = [OUTPUT, *(Key("backward", name) for name in example.learns)]
    for name, key in product(reals, results) if plant.backward and len(example.inputs) < 4 else ():
        text = f"the backward reads {key} where {name} belongs, as if it had been overwritten"
        yield plant.altered("wrong-argument", text, partial(overwritten, name, key))


def clips(plant: Planter) -> Iterator[Variant]:
    first = next(iter(plant.example.inputs))
    for limit in CLIP_LIMITS:
        clip = partial(np.clip, a_min=-limit, a_max=limit)
        yield plant.input("clipping", f"{first} is clipped at ±{limit}", first, clip)
        yield plant.upstream("clipping", f"the upstream gradient is clipped at ±{limit}", clip)
