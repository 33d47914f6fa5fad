"""Trains both sides freely from one start, and says whether the gap between them is rounding."""

import copy
import math
import time
from collections.abc import Iterator
from itertools import tee
from typing import Any

import numpy as np
import torch

from scratchnet.data.examples import Batch
from scratchnet.ops import Array
from scratchnet.plumbing.errors import require
from scratchnet.plumbing.text import jsonable
from scratchnet.runs.training import Progress, Run, labels_of

from ..core.arrays import from_torch, to_torch
from ..core.example import Example
from ..core.isolation import isolated
from ..core.precision import PRECISIONS
from ..engine.attempt import Attempt
from ..oracle.device import hardware, resolve, seeded, torch_side
from ..training.candidate import step_of
from ..training.examples import twin_of
from ..training.freerun import CURVE_POINTS, MARGIN, FreeRun
from ..training.lockstep import Lockstep
from ..training.side import Setting, Side
from .summary import versions

# Steps that are also held to the bound: the opening ones whole, then evenly spaced gradients.
OPENING, SPREAD = 20, 40


def _outputs(side: Side, blocks: Iterator[Array]) -> Array:
    with torch.no_grad():
        outputs = [side.model(to_torch(x, side.device, side.dtype)) for x in blocks]
    return np.concatenate(from_torch(outputs))


def _spots(steps: int) -> set[int]:
    return {*range(OPENING), *np.linspace(0, steps - 1, SPREAD).astype(int)}


class Comparison:
    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device, self.dtype = run, device, run.recipe.dtype
        start = Example(self._weights(), {}, learns=[*run.network.parameters])
        setting = Setting(twin_of(run), start, (), device, PRECISIONS[self.dtype], run.steps)
        self.free, self.lockstep = FreeRun(setting, run.recipe.seed), Lockstep(setting)
        self.attempt = Attempt(start, setting.precision)
        self.seconds = {"numpy": 0.0, "torch": 0.0}

    def _weights(self) -> dict[str, Array]:
        return copy.deepcopy(self.run.network.parameters)

    def _hold_to_the_bound(self, index: int, batch: Batch, before: Any, loss: Any) -> None:
        """At NumPy's own weights, where no drift can enter."""
        arrays = before, self._weights(), self.run.network.gradients
        step = step_of(index + 1, np.asarray(loss), *arrays, self.dtype)
        if expected := self.lockstep.expected(step, batch):
            # Past the opening, torch's optimiser has missed the steps between.
            expected = {k: e for k, e in expected.items() if index < OPENING or k.stage != "update"}
            self.attempt.judge(step, expected, self.lockstep.reference(lambda step: expected))

    def steps(self) -> Iterator[int]:
        spots, total = _spots(self.run.steps), self.run.steps
        measured = {*range(0, total, -(-total // CURVE_POINTS)), total - 1}
        batches, same = tee(self.run.batches())
        losses = self.run.lesson.train(same, total)
        for index, batch in enumerate(batches):
            before = self._weights() if index in spots else None
            started = time.perf_counter()
            mine = next(losses)
            self.seconds["numpy"] += time.perf_counter() - started
            if before:
                self._hold_to_the_bound(index, batch, before, mine)
            loss = self.free.advance(batch)
            if index in measured:
                self.free.measure(index + 1, float(mine), loss, self.run.network.parameters)
            yield index + 1
        self.seconds["torch"] = self.free.seconds

    def _verdict(self) -> tuple[str, str]:
        free, attempt = self.free, self.attempt
        if attempt.failing:
            where = f"at step {attempt.failing[0].step.number}, {attempt.culprit}"
            return "fault", f"The gap is not rounding: {where} is outside the rounding bound."
        checked = f"all {attempt.steps} spot checks are inside the rounding bound"
        if not all(math.isfinite(curve[-1]) for curve in free.curves.values()):
            return "undecided", "The run diverged, so the gap says nothing. Try a lower rate."
        if free.exceeded_at is None:
            return "pass", (
                f"The gap is rounding: NumPy stayed within {MARGIN} times torch's drift from "
                f"itself, and {checked}."
            )
        if free.ends_within:
            return "pass", (
                f"The gap is rounding: NumPy left torch sooner than torch's twins did, by step "
                f"{free.exceeded_at}, but ends within {MARGIN} times their drift, and {checked}."
            )
        return "undecided", (
            f"The gap may be more than rounding: from step {free.exceeded_at} it is over {MARGIN} "
            f"times torch's drift from itself, though {checked}. One ReLU that rounds to its other "
            f"side can do that; `scratchnet verify {self.run.name}` decides."
        )

    def facts(self) -> dict[str, Any]:
        run, curves = self.run, self.free.curves
        examples = run.data.test or run.data.train
        sides = {
            "numpy": run.outputs(examples),
            "torch": _outputs(self.free.torch, run.blocks(examples)),
        }
        classes = {name: run.classes(outputs) for name, outputs in sides.items()}
        losses = {"numpy": curves["your loss"][-1], "torch": curves["torch's loss"][-1]}
        judged = not run.recipe.regression
        verdict, explanation = self._verdict()
        facts: dict[str, Any] = {"milestone": run.name, "verdict": verdict}
        facts |= {"passed": verdict == "pass", "explanation": explanation, "steps": run.steps}
        for name in sides:
            accuracy = float((classes[name] == labels_of(examples)).mean()) if judged else None
            facts[name] = {
                "loss": losses[name],
                "accuracy": accuracy,
                "seconds": self.seconds[name],
            }
        facts |= {
            "drift": curves["your drift"][-1],
            "torch_own_drift": curves["torch's own drift"][-1],
            "predictions": len(examples),
            "predictions_differing": int((classes["numpy"] != classes["torch"]).sum()),
            "used": max((tensor.used for tensor in self.attempt.tensors.values()), default=None),
            "curves": curves,
            "dtype": self.dtype,
            "versions": versions(),
            "device": hardware(self.device),
            "seed": run.recipe.seed,
            "data": run.data.name,
        }
        return jsonable(facts)  # type: ignore[no-any-return]


def compare(run: Run, device: str = "cpu", progress: Progress | None = None) -> dict[str, Any]:
    """`run` comes from `scratchnet.prepare`, not yet trained."""
    require(run.steps, "there is nothing to compare in 0 epochs")
    place = resolve(device)
    with isolated(run.recipe.seed), seeded(place, 0), torch_side(place):
        comparison = Comparison(run, place)
        for step in comparison.steps():
            if progress:
                progress(step, run.steps)
        return comparison.facts()
