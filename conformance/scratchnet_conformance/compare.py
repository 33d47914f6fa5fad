"""Trains both sides freely from one start, and says whether the gap between them is rounding."""

import copy
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from scratchnet.data.examples import Batch, Examples
from scratchnet.errors import require
from scratchnet.ops import Array
from scratchnet.text import jsonable
from scratchnet.training import PREDICTION_ROWS, Progress, Run, labels_of

from .device import hardware, resolve, to_numpy, to_torch, torch_state
from .isolation import isolated
from .summary import versions
from .training.candidate import Case, Step
from .training.freerun import CURVE_POINTS, MARGIN, FreeRun
from .training.lockstep import Lockstep
from .training.problem import twin_of
from .training.side import Side
from .trial import Trial

# Steps that are also held to the bound: the opening ones whole, then evenly spaced gradients.
OPENING, SPREAD = 20, 40


def _outputs(side: Side, examples: Examples) -> Array:
    starts = range(0, len(examples), PREDICTION_ROWS)
    blocks = (examples.inputs(slice(i, i + PREDICTION_ROWS), side.dtype) for i in starts)
    with torch.no_grad():
        outputs = [side.model(to_torch(x, side.device, side.dtype)) for x in blocks]
    return np.concatenate(to_numpy(outputs))


def _spots(steps: int) -> set[int]:
    return {*range(OPENING), *np.linspace(0, steps - 1, SPREAD).astype(int)}


class Comparison:
    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.device, self.dtype = run, device, run.recipe.dtype
        self.twin, self.learner = twin_of(run), run.learner()
        self.case = Case(self._weights(), list(run.network.parameters), [])
        self.free = FreeRun(self._side, run.recipe.seed)
        self.lockstep = Lockstep(self.twin, self.case, {}, device, self.dtype, run.steps)
        self.trial = Trial(None, self.dtype)
        self.seconds = {"numpy": 0.0, "torch": 0.0}

    def _side(self) -> Side:
        return Side(self.twin, self.case, {}, self.device, self.dtype, steps=self.run.steps)

    def _weights(self) -> dict[str, Array]:
        return copy.deepcopy(self.run.network.parameters)

    def _hold_to_the_bound(self, index: int, batch: Batch, before: Any, loss: Any) -> None:
        """At NumPy's own weights, where no drift can enter."""
        step = Step(index, before, np.asarray(loss), self._weights(), self.run.network.gradients)
        answers = self.lockstep.answers(batch, step)
        if index >= OPENING:  # torch's optimiser has missed the steps between
            answers = {name: answer for name, answer in answers.items() if answer.stage != "update"}
        if not self.lockstep.diverged(answers["loss"]):
            self.trial.judge(step.results(), answers, index + 1)

    def steps(self) -> Iterator[int]:
        spots, total = _spots(self.run.steps), self.run.steps
        measured = {*range(0, total, -(-total // CURVE_POINTS)), total - 1}
        for index, batch in enumerate(self.run.batches()):
            before = self._weights() if index in spots else None
            started = time.perf_counter()
            mine = self.learner.step(*batch)
            self.seconds["numpy"] += time.perf_counter() - started
            if before:
                self._hold_to_the_bound(index, batch, before, mine)
            loss = self.free.advance(batch)
            if index in measured:
                self.free.measure(index + 1, float(mine), loss, self.run.network.parameters)
            yield index + 1
        self.seconds["torch"] = self.free.seconds

    def _verdict(self) -> tuple[str, str]:
        free, trial = self.free, self.trial
        if trial.moments:
            where = f"at step {trial.moments[0].step}, {trial.culprit}"
            return "fault", f"The gap is not rounding: {where} is outside the rounding bound."
        checked = f"all {trial.steps} spot checks are inside the rounding bound"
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
        sides = {"numpy": run.outputs(examples), "torch": _outputs(self.free.torch, examples)}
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
            "used": max((tensor.used for tensor in self.trial.tensors.values()), default=None),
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
    with isolated(run.recipe.seed), torch_state(place):
        comparison = Comparison(run, place)
        for step in comparison.steps():
            if progress:
                progress(step, run.steps)
        return comparison.facts()
