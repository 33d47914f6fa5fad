"""The check of one training loop."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from scratchnet.plumbing.errors import InputError, require_known

from ..core.call import Call
from ..core.candidate import Breakage, Step
from ..core.example import Choices, Example
from ..core.expected import Expectations, distance
from ..core.layout import CHANNELS_LAST, DENSE_LAYOUTS, ONE_HOT
from ..core.report import Place, Report
from ..core.variant import EPS, Variant, value_of
from ..engine.attempt import Attempt, Reference
from ..engine.check import Plan
from ..engine.survey import Survey, completed
from ..explain.diagnosis import Evidence, Explanation
from ..explain.live import LiveCheck
from ..explain.snippets import show
from ..optimizers.stepper import family_of
from ..optimizers.variants import EPS_INSIDE, switches_of
from ..oracle.device import torch_side
from . import candidate, causes, variants
from .as_op import in_the_chain, place_of
from .candidate import LOSS
from .examples import FromMilestone, FromModule
from .freerun import MARGIN, FreeRun, thinned
from .lockstep import Lockstep
from .side import Setting, Side
from .variants import CONVENTIONS

RECORDED_STEPS = (3, 12, 40)  # the longer ones if they fit
SLIGHT = 1e-3  # another layout or scale changes far more


@dataclass(frozen=True)
class TrainingCheck(LiveCheck):
    source: FromMilestone | FromModule

    @classmethod
    def of(cls, call: Call, device: Any) -> "TrainingCheck":
        with torch_side(device):
            source = FromMilestone(call) if isinstance(call.like, str) else FromModule(call, device)
        for key in call.details.get("example", ()):
            require_known(
                key, [*source.space, "seed", "free run", "all rows"], "part of the example"
            )
        search = source.corners(), source.space, source.runs
        return cls(call, candidate.run, *search, device, CONVENTIONS, source, data=source.images)

    @property
    def literal(self) -> bool:
        return False  # its example= holds choices, and each step brings new numbers

    def example(self, choices: Choices) -> Example:
        return self.source.example({**choices, **(self.given or {})})

    def _setting(self, example: Example) -> Setting:
        twin, details = self.source.twin(example.choices), self.call.details
        recipe = len(example.batches), details.get("scheduler"), details.get("clip")
        return Setting(twin, example, self.variants, self.device, self.precision, *recipe)

    def _follow(self, example: Example, freely: bool) -> tuple[Reference, Lockstep, FreeRun | None]:
        with torch_side(self.device):
            lockstep = Lockstep(setting := self._setting(example))
            free = FreeRun(setting, example.choices["seed"]) if freely else None
        batches = iter(self.source.for_torch(example.batches))

        @torch_side(self.device)
        def expected(step: Step) -> Expectations | None:
            try:
                found = lockstep.expected(step, batch := next(batches))
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (RuntimeError, IndexError, ValueError) as error:
                raise InputError(f"the torch side failed at step {step.number}: {error}") from error
            if free and found and not (loss := step.results[LOSS]).ndim:
                free.measure(step.number or 0, float(loss), free.advance(batch), step.after)
            return found

        return lockstep.reference(expected), lockstep, free

    def reference(self, example: Example) -> Reference:
        return self._follow(example, False)[0]

    def tried(self, choices: Choices) -> Attempt:
        example = self.example(choices)
        freely = example.choices.get("free run", False) and not self.precision.half
        reference, lockstep, free = self._follow(example, freely)
        attempt = self.attempt(example, reference)
        attempt.torch_side_off = lockstep.torch_side_off
        if any(
            t.status == "not checked" and t.stage == "backward" for t in attempt.tensors.values()
        ):
            attempt.notes.append(
                "gradients that were not yielded were judged only through the updates, "
                "where an optimiser such as Adam hides a wrong scale."
            )
        attempt.curves = thinned(free.curves) if free and attempt.steps else {}
        if free and free.exceeded_at and not attempt.failed:
            text = (
                f"left to itself, your run drifts from torch's by step {free.exceeded_at} more "
                f"than {MARGIN} times as far as torch drifts from itself"
            )
            if lockstep.smooth:
                attempt.breakage = Breakage("drift", text, "update")
                attempt.steps = free.exceeded_at - 1
            else:
                attempt.notes += [
                    f"{text}; float32, kinks or saturation can do that to correct code."
                ]
        return attempt

    def _torchs(self, example: Example) -> tuple[Any, str, Any]:
        """The twin, its optimiser's family, and the hyperparameters if all groups share them."""
        with torch_side(self.device):
            twin = self.source.twin(example.choices)
            groups = (optimizer := twin.optimizer(twin.model.parameters())).param_groups
        return twin, family_of(optimizer), {} if groups[1:] else groups[0]

    def conventions(self, failure: Attempt) -> Iterable[Variant]:
        example, key = failure.example, failure.culprit
        twin, family, hyper = self._torchs(example)
        layouts = [*DENSE_LAYOUTS, *[ONE_HOT] * bool(example.classes)]
        layouts += [CHANNELS_LAST] * (example.batches[0][0].ndim == 4)
        if key is None:
            return () if failure.steps or failure.curves else layouts
        if key.stage == "forward" and key != LOSS:
            return () if np.isfinite(failure.distance) else layouts
        first, guards = failure.failing[0], variants.GUARDS * bool(variants.guardable(twin.loss))
        if (
            key == LOSS
            and causes.has_gradients(failure)
            and all(distance(*first.pair(k)) < SLIGHT for k in first.wrong)
        ):
            return *guards, variants.LOSS_AFTER_UPDATE
        if key == LOSS and failure.deep:  # code that gets through so many layers has their layout
            scales = variants.SCALES * (failure.distance > 0.3)
            return *scales, *guards, variants.LOSS_AFTER_UPDATE
        if key == LOSS:
            at_once = [*layouts, *variants.SCALES, variants.LOSS_AFTER_UPDATE]
            return *guards, *at_once * (failure.progress[0] == 1)
        found = [*variants.GUARD_GRADIENTS] * any(v.group == "guard" for v in self.variants)
        if key.stage == "update":
            found += [v for v in switches_of(family, hyper) if not v.cause]
            found += [EPS] * (family not in ("", "SGD"))
        return found

    def fresh(self, failure: Attempt, survey: Survey) -> Iterator[Example]:
        """Each step of a run is a fresh example."""
        example = failure.example
        yield example
        if failure.deep:
            return
        others = (f.choices for f in survey.failures if f.choices != example.choices)
        yield from map(self.example, list(others)[:2])
        rows = [len(batch[0]) for batch in example.batches]
        if failure.failing and rows[int(failure.progress[0]) - 1] < rows[0]:
            yield replace(example, batches=causes.more_short_ones(example.batches))

    def explanations(self, evidence: Evidence) -> Iterable[Explanation]:
        twin, family, hyper = self._torchs(evidence.failure.example)
        example, as_floats = evidence.failure.example, self.source.for_torch
        with torch_side(self.device):
            setting = self._setting(example)
        chain = torch_side(self.device)(partial(in_the_chain, setting, as_floats(example.batches)))
        return causes.explanations(evidence, twin.model, family, hyper, as_floats, chain)

    def place(self, evidence: Evidence) -> Place | None:
        example = evidence.failure.example
        with torch_side(self.device):
            return place_of(
                self._setting(example), self.source.for_torch(example.batches), evidence
            )

    def other_reading(self, conventions: list[Variant], report: Report) -> None:
        """Under Adam and its kin, scaling the gradients is the same as scaling eps inversely."""
        yielded = any(t.stage == "backward" and t.status == "ok" for t in report.tensors)
        if EPS not in conventions or yielded:
            return
        example = self.example(*completed(self, self.corners[:1]))
        eps = value_of(EPS, self.variants)
        scale = self._torchs(example)[2].get("eps", math.nan) / eps
        scale **= 0.5 if EPS_INSIDE in self.variants else 1
        other = f"your gradients are {scale:.4g} times torch's, which this optimiser hides"
        other += ". Yield the gradients to tell which"
        sizes = causes.quantities(example, Step(1)).values()
        a_size = {f"{size:.3g}" for size in sizes} & {f"{scale:.3g}", f"{1 / scale:.3g}"}
        if a_size or eps != float(f"{eps:.0e}"):
            report.verdict, report.headline = "undecided", f"either {report.headline}, or {other}"
            report.fails_on = ""
        else:
            report.notes.append(f"the same numbers would follow if {other}.")

    def plan(self) -> Plan:
        drawn: Any = self.source.space["batch_size"]
        sizes = ", ".join(map(str, sorted({*drawn, *(c["batch_size"] for c in self.corners)})))
        longest = max(corner.get("steps", 0) for corner in self.corners)
        return Plan((), self.space, lambda: [f"batches of {sizes}; a run of {longest:,} steps"])

    def spelt(self, example: Example) -> dict[str, Any]:
        return dict(example.choices)

    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        example, report.fails_on = attempt.example, ""
        if report.stage == "update" and not causes.has_gradients(attempt):
            report.stage = "backward or update"
        report.stage = (report.cause and report.cause.stage) or report.stage
        if attempt.failing:
            report.fails_on = f"The fault is in the {report.stage}."
            if report.stage != "forward" and not report.cause and causes.loss_is_off(attempt):
                report.stage = "forward or backward"
                report.fails_on = "The loss is off too, under a loose bound: it may be the forward."
            if report.stage == "backward or update":
                report.fails_on += " Yield the gradients too, to tell which."
        if report.step and report.step <= len(example.batches):
            start = example.inputs if report.step == 1 and len(example.inputs) <= 4 else {}
            *inputs, y = example.batches[report.step - 1]
            names = [
                key or f"x{place + 1}"
                for place, key in enumerate(example.packing or [""] * len(inputs))
            ]
            shown = (
                dict(zip(names if names[1:] else "x", inputs)) | {"y": y} | example.keywords | start
            )
            report.example = {name: show(value) for name, value in shown.items()}
        return self.spelt(example)

    def _shortened(self, corner: Choices, steps: int) -> Example:
        """It ends with the last batch, which may be short. A schedule keeps its whole length."""
        example = self.example(*completed(self, [{**corner, "steps": steps}]))
        first, rest = example.batches[: steps - 1], example.batches[steps - 1 :]
        planned = len(example.batches) * ("scheduler" in self.call.details)
        return replace(example, batches=[*first, *rest[-1:]], planned=planned)

    def recordable(self) -> list[Example]:
        return [self._shortened(self.corners[0], RECORDED_STEPS[0])]

    def further(self) -> Iterator[Example]:
        first, *others = self.corners
        runs = [self._shortened(first, steps) for steps in RECORDED_STEPS]
        yield from (run for short, run in pairwise(runs) if run.batches[len(short.batches) :])
        yield from (self._shortened(corner, RECORDED_STEPS[0]) for corner in others)

    def recipe(self) -> dict[str, Any]:
        with torch_side(self.device):
            side = Side(self._setting(example := self.example(*completed(self, self.corners[:1]))))
            names = {id(p): name for name, p in side.trained.items()}
            groups = side.stepper.optimizer.param_groups
            recipe: dict[str, Any] = {"the optimiser": type(side.stepper.optimizer).__name__}
            recipe["its groups"] = [
                group | {"params": ", ".join(names.get(id(p), "") for p in group["params"])}
                for group in groups
            ]
            recipe["the scheduler"] = side.scheduler and type(side.scheduler).__name__
            recipe["its state"] = (
                copy.deepcopy(side.scheduler.state_dict()) if side.scheduler else {}
            )
            for step in range(len(example.batches) if side.scheduler else 0):
                recipe[f"the rates of step {step + 1}"] = [float(group["lr"]) for group in groups]
                side.update()  # with no gradients, only the schedule moves
            return recipe
