"""Follows the user's training loop step by step. Needs no torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from scratchnet.data.examples import Batch
from scratchnet.ops import Array

from ..answers import Answers, Results
from ..conventions import Accepted
from ..layout import Layout
from ..request import Request
from ..trial import Breakage, Draw, Trial, call, describe, snapshot

YIELDS = "(loss, params) or (loss, params, grads)"


@dataclass
class Case:
    params: dict[str, Array]  # the whole state_dict
    trained: list[str]  # those that are parameters, not buffers
    batches: list[Batch]
    keywords: dict[str, Any] = field(default_factory=dict)  # for `train`
    classes: int = 0


class Step(NamedTuple):
    index: int  # type: ignore[assignment]
    before: dict[str, Array]
    loss: Array
    after: dict[str, Array]
    grads: dict[str, Array] | None

    def results(self) -> Results:
        results = {"loss": self.loss} | {f"grad {k}": v for k, v in (self.grads or {}).items()}
        for name, new in self.after.items():
            results[f"update {name}"] = np.subtract(new, self.before[name], dtype=np.float64)
        return results


# Gives what to compare for a step, or None once torch too has left the dtype's range.
Reference = Callable[[Step], tuple[Results, Answers] | None]


class Loop:
    def __init__(self, request: Request, accepted: Accepted, case: Case) -> None:
        self.request, self.accepted, self.case = request, accepted, case
        self.layout = Layout(accepted)

    def _batch(self, x: Array, y: Array) -> Batch:
        if self.case.classes:
            labels = self.layout.give_labels(y, self.case.classes, self.request.dtype)
            return self.layout.give(x, "data"), labels
        return self.layout.give(x, "data"), self.layout.give(y, "data")

    def _arrays(self, given: Any, what: str, needed: list[str], stage: str) -> dict[str, Array]:
        if not isinstance(given, Mapping) or not given.keys() >= set(needed):
            found = f"keys {list(given)}" if isinstance(given, Mapping) else describe(given)
            text = f"your train yielded {what} as {found}; expected a dict with {needed}"
            raise Breakage("contract", text, stage)
        arrays = {}
        for name, start in self.case.params.items():
            if name in given and given[name] is not None and start.dtype.kind == "f":
                array = snapshot(given[name], f"{what}[{name!r}]", stage, self.request.dtype)
                arrays[name] = array = self.layout.take(array, "parameter", start.ndim)
                if array.shape != start.shape:
                    text = f"{what}[{name!r}] has shape {array.shape}; expected {start.shape}"
                    raise Breakage("contract", text, stage)
        return arrays

    def _step(self, index: int, before: dict[str, Array], yielded: Any) -> Step:
        if not isinstance(yielded, (tuple, list)) or len(yielded) not in (2, 3):
            text = f"your train yielded {describe(yielded)}; expected {YIELDS}"
            raise Breakage("contract", text, "forward")
        loss = snapshot(yielded[0], "the loss", "forward", self.request.dtype)
        grads = self._arrays(yielded[2], "grads", [], "backward") if len(yielded) == 3 else None
        if grads is not None and (unknown := set(yielded[2]) - set(before)):
            text = f"your train yielded grads for {list(unknown)}; expected {self.case.trained}"
            raise Breakage("contract", text, "backward")
        after = self._arrays(yielded[1], "params", self.case.trained, "update")
        return Step(index, before, loss.reshape(()) if loss.size == 1 else loss, after, grads)

    def steps(self) -> Iterator[Step]:
        case, done = self.case, object()
        params = {name: self.layout.give(array, "parameter") for name, array in case.params.items()}
        batches = [self._batch(x, y) for x, y in case.batches]
        train = self.request.functions["train"]
        loop = call("train", "forward", train, params, list(batches), **case.keywords)
        if not isinstance(loop, Iterator):
            text = f"your train returned {describe(loop)}; expected a generator of {YIELDS}"
            raise Breakage("contract", text, "forward")
        before = case.params
        for index, batch in enumerate(case.batches):
            if (yielded := call("train", "forward", next, loop, done)) is done:
                text = f"your train ended after {index} steps; expected {len(batches)}, one a batch"
                short = len(batch[0]) < len(case.batches[0][0]) or index == len(batches) - 1
                raise Breakage("dropped-batch" if short else "contract", text, "forward")
            for lent, ours in zip(batches[index], self._batch(*batch)):
                if lent.tobytes() != ours.tobytes():
                    raise Breakage("mutation", "your train edits its batch", "forward")
            yield (step := self._step(index, before, yielded))
            before = before | step.after
        if call("train", "forward", next, loop, done) is not done:
            text = f"your train yielded more steps than its {len(batches)} batches"
            raise Breakage("contract", text, "forward")

    def follow(self, reference: Reference, draw: Draw) -> Trial:
        trial = Trial(self.case, self.request.dtype, draw)
        try:
            for step in self.steps():
                trial.note_dtypes(
                    [*step.after.values(), *(step.grads or {}).values()], self.accepted
                )
                if (pair := reference(step)) is None:
                    trial.notes.append("a run diverged on both sides, and was followed until then.")
                    break
                trial.judge(*pair, step.index + 1)
                if trial.seen_enough:
                    break
        except Breakage as breakage:
            trial.breakage = breakage
        if any(tensor.status == "not checked" for tensor in trial.tensors.values()):
            trial.notes.append(
                "gradients that were not yielded were judged only through the updates, "
                "where an optimiser such as Adam hides a wrong scale."
            )
        return trial
