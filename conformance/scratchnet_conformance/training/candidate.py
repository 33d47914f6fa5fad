"""Follows the user's training loop step by step. Needs no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..core.call import Call
from ..core.candidate import (
    AdapterError,
    Breakage,
    Step,
    invoke,
    misfit,
    promotion,
    snapshot,
    unexpected,
)
from ..core.example import Example
from ..core.expected import Key, Stage
from ..core.layout import Layout
from ..core.variant import Variants

LOSS = Key("forward", "loss")
YIELDS = "(loss, params), (loss, params, grads) or (loss, params, grads, outputs)"
WRONG_ORDER = f"your train should yield {YIELDS}"
Arrays = dict[str, Array]


def step_of(
    number: int, loss: Array, before: Arrays, after: Arrays, grads: Arrays, dtype: str
) -> Step:
    results = {LOSS: loss.reshape(()) if loss.size == 1 else loss}
    results |= {Key("backward", name): gradient for name, gradient in grads.items()}
    results |= {Key("update", k): np.subtract(after[k], before[k], dtype=float) for k in after}
    needs = promotion([*after.values(), *grads.values()], dtype)
    return Step(number, results, before, after, needs=needs)


def _exchanged(before: Arrays, after: Arrays, grads: Arrays) -> bool:
    """What is called the gradients is a step down from the weights, along what is called those."""
    if not (names := [name for name in grads if name in after]):
        return False
    start, second, third = (
        np.concatenate([arrays[name].ravel() for name in names]).astype(float)
        for arrays in (before, after, grads)
    )

    def cosine(a: Array, b: Array) -> float:
        return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)))

    nearer = np.linalg.norm(start - third) < np.linalg.norm(start - second)
    descends = cosine(start - third, second) > 0.3
    return bool(nearer and descends and abs(cosine(start - second, third)) < 0.99)


class Loop:
    def __init__(self, call: Call, variants: Variants, example: Example) -> None:
        self.call, self.layout, self.example = call, Layout(variants, call.dtype), example

    def _batch(self, *arrays: Array) -> tuple[Array, ...]:
        layout, classes, (*xs, y) = self.layout, self.example.classes, arrays
        y = layout.give_labels(y, classes) if classes else layout.give(y)
        return *map(layout.give, xs), y

    def _packed(self, batch: Sequence[Array]) -> tuple[Any, ...]:
        """As the caller's own batches were."""
        if not (keys := self.example.packing):
            return tuple(batch)
        return dict(zip(keys, batch)) if keys[0] else tuple(batch[:-1]), batch[-1]

    def _outputs(self, given: Any) -> dict[str, list[Array]]:
        if not isinstance(given, Mapping):
            raise unexpected("your train yielded outputs as", given, "a dict by layer", "forward")
        outputs = {}
        for name, calls in given.items():
            calls = calls if isinstance(calls, list) else [calls]
            what = f"outputs[{name!r}]"
            arrays = (snapshot(output, what, "forward", self.call.dtype) for output in calls)
            outputs[name] = [self.layout.take(array, array.ndim) for array in arrays]
        return outputs

    def _arrays(self, given: Any, what: str, needed: Sequence[str], stage: Stage) -> Arrays:
        if not isinstance(given, Mapping):
            raise unexpected(f"your train yielded {what} as", given, f"a dict with {needed}", stage)
        aliases = self.example.aliases
        if not {aliases.get(name, name) for name in given} >= set(needed):
            text = f"your train yielded {what} with keys {list(given)}; expected {needed}"
            raise Breakage("contract", text, stage)
        arrays = {}
        for name, start in self.example.inputs.items():
            if given.get(name) is not None and start.dtype.kind == "f":
                array = snapshot(given[name], f"{what}[{name!r}]", stage, self.call.dtype)
                arrays[name] = array = self.layout.take(array, start.ndim, parameter=True)
                if array.shape != start.shape:
                    text = f"{what}[{name!r}] has shape {array.shape}; expected {start.shape}"
                    raise Breakage("contract", text, stage)
        return arrays

    def _untied(self, arrays: Arrays, before: Arrays | None) -> Arrays:
        """A tied tensor may come under any of its names: where it moved, or in shares."""
        for alias, name in self.example.aliases.items():
            if (other := arrays.pop(alias, None)) is not None:
                own = arrays.setdefault(name, other)
                if before is None and not np.array_equal(own, other):
                    arrays[name] = own + other
                elif before and np.array_equal(own, self.example.inputs[name]):
                    arrays[name] = other
        return arrays

    def _step(self, number: int, before: Arrays, yielded: Any) -> Step:
        if not isinstance(yielded, (tuple, list)) or len(yielded) not in (2, 3, 4):
            raise misfit("your train yielded", yielded, YIELDS)
        if isinstance(yielded[0], Mapping) or np.isscalar(yielded[1]):
            raise AdapterError(f"{WRONG_ORDER}: the loss comes first")
        params, given = yielded[1], yielded[2] if yielded[2:] and yielded[2] is not None else {}
        loss = snapshot(yielded[0], "the loss", "forward", self.call.dtype)
        grads = self._untied(self._arrays(given, "grads", [], "backward"), None)
        if unknown := set(given) - set(self.example.inputs):
            text = f"your train yielded grads for {list(unknown)}; expected {self.example.learns}"
            raise Breakage("contract", text, "backward")
        after = self._untied(self._arrays(params, "params", self.example.learns, "update"), before)
        if number == 1 and _exchanged(before, after, grads):
            raise AdapterError(f"{WRONG_ORDER}: the parameters come before the gradients")
        step = step_of(number, loss, before, after, grads, self.call.dtype)
        outputs = self._outputs(yielded[3]) if yielded[3:] else {}
        real = (pair for pair in outputs.items() if pair[1] and pair[1][0].dtype.kind == "f")
        for name, calls in real:
            whole = np.concatenate([a.ravel() for a in calls]) if calls[1:] else calls[0]
            step.results[Key.output_of(name)] = whole
        return replace(step, outputs=outputs)

    def steps(self) -> Iterator[Step]:
        example, done, train = self.example, object(), self.call.functions["train"]
        params = {name: self.layout.give(array, True) for name, array in example.inputs.items()}
        batches = [self._batch(*batch) for batch in example.batches]
        batches += batches[:1] * (unseen := max(example.planned - len(batches), 0))
        loop = invoke(
            "train", "forward", train, params, [*map(self._packed, batches)], **example.keywords
        )
        if not isinstance(loop, Iterator):
            raise misfit("your train returned", loop, f"a generator of {YIELDS}")
        before = {k: v for k, v in example.inputs.items() if k not in example.aliases}
        for index, batch in enumerate(example.batches):
            if (yielded := invoke("train", "forward", next, loop, done)) is done:
                text = f"your train ended after {index} steps; expected {len(batches)}, one a batch"
                short = len(batch[0]) < len(example.batches[0][0]) or index == len(batches) - 1
                raise Breakage("dropped-batch" if short else "contract", text, "forward")
            for lent, ours in zip(batches[index], self._batch(*batch)):
                if lent.tobytes() != ours.tobytes():
                    raise Breakage("mutation", "your train edits its batch", "forward")
            yield (step := self._step(index + 1, before, yielded))
            before = before | step.after
        if not unseen and invoke("train", "forward", next, loop, done) is not done:
            text = f"your train yielded more steps than its {len(batches)} batches"
            raise Breakage("contract", text, "forward")


def run(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    return Loop(call, variants, example).steps()
