"""Runs the user's forward and backward on one example. Needs no torch."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.arrays import viewed
from ..core.call import Call
from ..core.candidate import Breakage, Step, invoke, misfit, promotion, snapshot, unexpected
from ..core.example import Example
from ..core.expected import OUTPUT, Key, Results, Stage
from ..core.layout import Layout
from ..core.variant import FIXED_MASK, Variants
from . import masks


def output_keys(count: int) -> list[Key]:
    return [OUTPUT] if count == 1 else [Key("forward", f"output {n + 1}") for n in range(count)]


def _same(one: Array, other: Array | None) -> bool:
    return other is not None and one.tobytes() == other.tobytes()


def _contents(array: Array) -> object:
    """Of a large array a checksum, so that a model's weights are not held twice."""
    return array.tobytes() if array.size < 100_000 else zlib.crc32(array.tobytes())


class Candidate:
    def __init__(self, call: Call, variants: Variants, example: Example) -> None:
        self.call, self.variants, self.example = call, variants, example
        self.layout = Layout(variants, call.dtype)
        self.lent: list[tuple[str, Array, Any]] = []  # each array handed over, and what it held
        self.results: Results = {}

    def _give(self, name: str, array: Any) -> Any:
        example = self.example
        if not isinstance(array, np.ndarray):
            return array
        if example.classes and array.dtype.kind == "i":
            array = self.layout.give_labels(array, example.classes)
        else:
            array = array.astype(np.int64) if name in example.integers else array
            array = viewed(self.layout.give(array, name in example.parameters), example.view)
        self.lent += [] if name in example.updated else [(name, array, _contents(array))]
        return array

    def _take(self, value: Any, key: Key, axes: int) -> Array:
        array = snapshot(value, key, key.stage, self.call.dtype)
        return self.layout.take(array, axes, key.name in self.example.parameters)

    def _edit(self, stage: Stage) -> Breakage | None:
        name = next((name for name, array, held in self.lent if _contents(array) != held), "")
        return Breakage("mutation", f"your {stage} edits {name}", stage) if name else None

    def forward(self, function: Any = None) -> Any:
        """Fills in the results, and returns the cache."""
        example, count = self.example, len(self.example.upstream)
        arrays = [self._give(name, array) for name, array in example.inputs.items()]
        keywords = {name: self._give(name, value) for name, value in example.keywords.items()}
        function = function or self.call.functions["forward"]
        returned = invoke("forward", "forward", function, *arrays, **keywords)
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            expected = "(output, cache). elementwise(), loss() and layer() adapt other styles"
            raise misfit("your forward returned", returned, expected)
        outputs = returned[0] if count > 1 else [returned[0]]
        if not isinstance(outputs, (tuple, list)) or len(outputs) != count:
            raise unexpected("your forward's output is", outputs, f"a tuple of {count}", "forward")
        for key, output, g in zip(output_keys(count), outputs, example.upstream):
            self.results[key] = self._take(output, key, g.ndim)
        for key in (Key("forward", name) for name in example.updated):
            self.results[key] = self._take(keywords[key.name], key, 1)
        return returned[1]

    def backward(self, cache: Any) -> Results:
        example, function = self.example, self.call.functions["backward"]
        upstream = tuple(self._give("upstream", g) for g in example.upstream)
        upstream = tuple(g if g.ndim else g[()] for g in upstream)
        argument = upstream if upstream[1:] else upstream[0]
        returned = invoke("backward", "backward", function, argument, cache)
        gradients = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(gradients) == len(example.inputs) != len(example.learns):
            gradients = [g for g, name in zip(gradients, example.inputs) if name in example.learns]
        keys = [Key("backward", name) for name in example.learns]
        if len(gradients) != len(keys) or returned is None:
            expected = f"({', '.join(map(str, keys))})"
            raise unexpected("your backward returned", returned, expected, "backward")
        return {
            key: self._take(gradient, key, example.inputs[key.name].ndim)
            for key, gradient in zip(keys, gradients)
            if gradient is not None
        }

    def _again(self, cache: Any) -> Array:
        other = Candidate(self.call, self.variants, self.example)
        again = getattr(self.call.first, "again", None)  # on layer()'s same object
        other.forward(again and partial(again, cache))
        return other.results[OUTPUT]

    def steps(self) -> Iterator[Step]:
        """What it gave before it broke is judged too."""
        example, results, notes, fixed = self.example, self.results, [], False
        cache, breakage, kept, repeated = self.forward(), self._edit("forward"), None, {}
        shapes = zip(output_keys(len(example.upstream)), example.upstream)
        if all(results[key].shape == g.shape for key, g in shapes):
            try:
                results |= self.backward(cache)
                breakage = breakage or self._edit("backward")
            except Breakage as error:
                breakage = breakage or error
            try:
                repeated = {} if breakage else self.backward(cache)
                repeated = {k: g for k, g in repeated.items() if not _same(g, results.get(k))}
            except Breakage:
                notes.append("a second backward on one cache raises, so it was not compared.")
            if example.drop_rate is not None:
                kept, fixed = masks.recovered(example, results, self._again(cache))
                breakage = breakage or masks.flaw_of(kept, example.drop_rate)
        needs = promotion(() if example.integers else results.values(), self.call.dtype)
        needs += (FIXED_MASK,) * (fixed and not breakage)
        cache, self.lent = None, []  # torch's side is about to need the memory
        yield Step(None, results, repeated=repeated, kept=kept, needs=needs, notes=(*notes,))
        if breakage:
            raise breakage


def run(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    return Candidate(call, variants, example).steps()
