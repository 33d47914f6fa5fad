"""The examination of one training loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from scratchnet.data.examples import Batch
from scratchnet_reference import Twin

from ..answers import Answers, Results
from ..baseline import digest_answer
from ..examination import Examination
from ..factors import ENOUGH, Sample, clipping_cause, factor_cause, noise_cause
from ..optimizers.stepper import conventions_of, family_of, slips_of
from ..report import Cause, Report
from ..search import Space, sweep
from ..snippets import show, snippet
from ..trial import EVIDENCE_STEPS, Breakage, Draw, Trial
from ..verdict import Survey, locate, observed_cause
from .candidate import Case, Loop, Step
from .freerun import MARGIN, FreeRun, thinned
from .lockstep import Lockstep, backward_slips
from .problem import MilestoneProblem, ModuleProblem
from .side import SCALES, Side, guardable

LAYOUTS = ("weights_in_out", "bias_row", "bias_column", "examples_as_columns")
RECORDED_STEPS = 3
# Causes that are shown by changing the batches until the failure goes away.
INTEGERS = "integer", "integer arrays are truncated: the same numbers pass as floats"
SHORT = "dropped-batch", "short batches are skipped or mishandled: full ones pass"
LABELS = "labels", "inputs meet the wrong labels: with one label per batch all is right"


def _one_label(batches: list[Batch]) -> list[Batch]:
    return [(x, np.repeat(y[:1], len(y), axis=0)) for x, y in batches]


def _more_short_ones(batches: list[Batch]) -> list[Batch]:
    x, y = batches[0]
    sizes = [max(len(x) * sixths // 6, 1) for sixths in range(6, 0, -1)]
    return [(x[-size:], y[-size:]) for size in sizes]


def _full_only(batches: list[Batch]) -> list[Batch]:
    return [batch for batch in batches if len(batch[0]) == len(batches[0][0])]


class Exam(Examination):
    def __post_init__(self) -> None:
        super().__post_init__()
        named = isinstance(self.request.like, str)
        self.problem = (
            MilestoneProblem(self.request) if named else ModuleProblem(self.request, self.device)
        )
        self.example, self.data = self.request.details.get("example"), self.problem.images

    @property
    def space(self) -> Space:
        return self.problem.space

    @property
    def count(self) -> int:
        return 1 if self.example else self.problem.runs

    def swept(self) -> Iterator[Draw]:
        fixed = [dict(self.example)] if self.example else self.problem.fixed_draws()
        draws = sweep(self.space, len(fixed), self.request.seed)
        yield from (draw | chosen for draw, chosen in zip(draws, fixed))

    def _lockstep(self, twin: Twin, case: Case) -> Lockstep:
        return Lockstep(twin, case, self.accepted, self.device, self.request.dtype)

    def trial(self, draw: Draw) -> Trial:
        twin, case = self.problem.pose(draw)
        if "cure" in draw:
            case = replace(case, batches=draw["cure"](case.batches))
        dtype, lockstep, free = self.request.dtype, self._lockstep(twin, case), None
        batches = self.problem.for_torch(case.batches)
        if draw.get("free run") and not draw.get("stop"):
            free = FreeRun(
                lambda: Side(twin, case, self.accepted, self.device, dtype), draw["seed"]
            )

        def reference(step: Step) -> tuple[Results, Answers] | None:
            answers = lockstep.answers(batches[step.index], step)
            if lockstep.diverged(answers["loss"]):
                return None
            if free and not step.loss.ndim:
                loss = free.advance(batches[step.index])
                free.measure(step.index + 1, float(step.loss), loss, step.after)
            return step.results(), answers

        trial = Loop(self.request, self.accepted, case).follow(reference, draw)
        trial.torch_side_off = lockstep.torch_side_off
        if free and trial.steps:
            trial.curves = thinned(free.curves)
        if free and free.exceeded_at and not trial.failed:
            text = (
                f"left to itself, your run drifts from torch's by step {free.exceeded_at} more "
                f"than {MARGIN} times as far as torch drifts from itself"
            )
            if lockstep.smooth:
                trial.breakage, trial.steps = (
                    Breakage("drift", text, "update"),
                    free.exceeded_at - 1,
                )
            else:
                trial.notes.append(
                    f"{text}; float32, kinks or saturation can do that to correct code."
                )
        return trial

    def _twin(self, trial: Trial) -> tuple[Twin, tuple[str, dict[str, Any]]]:
        twin, _ = self.problem.pose(trial.draw)
        optimizer = twin.optimizer(twin.model.parameters())
        uniform = len(optimizer.param_groups) == 1
        return twin, (family_of(optimizer), optimizer.param_groups[0] if uniform else {})

    def conventions(self, trial: Trial) -> list[str]:
        twin, (family, hyper) = self._twin(trial)
        layouts = [*LAYOUTS, *["one_hot_targets"] * bool(trial.case.classes)]
        layouts += ["channels_last"] * (trial.case.batches[0][0].ndim == 4)
        if not trial.moments:
            return layouts if not (trial.steps or trial.curves) else []
        if trial.culprit == "loss":
            guards = ["log_guard", "clip", "floor"] * bool(guardable(twin.loss))
            first = trial.moments[0].step == 1
            return guards + ([*layouts, *SCALES, "loss_after_update"]) * first
        guarded = self.accepted.keys() & {"log_guard", "clip", "floor"}
        names = ["guard_only_in_loss", "differentiated_guard"] * bool(guarded)
        if trial.moments[0].answers[trial.culprit or ""].stage == "update":
            names += conventions_of(family, hyper) + ["eps"] * (family not in ("", "SGD"))
        return names

    def _samples(self, trial: Trial, name: str) -> list[Sample]:
        samples = []
        full = len(trial.case.batches[0][0])
        for moment in trial.moments:
            x, y = trial.case.batches[(moment.step or 1) - 1]
            sizes = {
                "the batch size": len(x),
                "the number of outputs": trial.case.classes or y.size / len(y),
                "the number of inputs": x.size / len(x),
                "the number of targets": y.size,
                "this batch's size over a full batch's": len(x) / full,
            }
            suspects = {("size-factor", text): size for text, size in sizes.items()}
            if name in moment.yours:
                samples.append(Sample(moment.yours[name], moment.answers[name], suspects))
        return samples

    def _cause(self, trial: Trial, failures: list[Trial], report: Report) -> Cause | None:
        name, (twin, optimizer) = trial.culprit or "", self._twin(trial)
        draw = trial.draw | {"stop": (trial.moments[0].step or 0) + EVIDENCE_STEPS}
        wrong_steps = sum(bool(moment.wrong) for moment in trial.moments)
        yielded = any(key.startswith("grad ") for key in trial.moments[0].yours)
        slips: list[tuple[str, Any]] = []
        if name != "loss" and (name.startswith("grad ") or not yielded):
            slips += [("backward", slip) for slip in backward_slips(twin.model)]
        if name == "loss":
            text = "a prediction (n, 1) is broadcast against a target (n,)"
            slips += [("forward", ({"crossed": None}, "shape", text))]
        if name.startswith("update "):
            slips += [("update", slip) for slip in slips_of(*optimizer, int(trial.progress[0]) - 1)]
        for stage, (switch, kind, text) in slips if wrong_steps >= ENOUGH else ():
            if not (
                slipped := self.under(self.accepted | switch).trial(draw | {"hasty": True})
            ).failed:
                report.stage = stage
                return Cause(kind, text, slipped.steps)
        batches = trial.case.batches
        if len(batches[int(trial.progress[0]) - 1][0]) < len(batches[0][0]):
            failures = [*failures, self.trial(draw | {"cure": _more_short_ones})]
        samples = [
            sample
            for failure in failures
            if failure.case
            for sample in self._samples(failure, name)
        ]
        buffer = (
            name.startswith("update ") and name.removeprefix("update ") not in trial.case.trained
        )
        if buffer and not any(sample.yours.any() for sample in samples):
            report.stage = "forward"
            return Cause(
                "running-statistics", f"{name.partition(' ')[2]} never changes", len(samples)
            )
        if cause := factor_cause(name, samples) or clipping_cause(name, samples):
            return cause
        cures = [(INTEGERS, self.problem.for_torch), (SHORT, _full_only), (LABELS, _one_label)]
        for (kind, text), cure in cures if name == "loss" else cures[:1]:
            cured = self.trial(draw | {"cure": cure})
            if not (cured.moments or cured.breakage) and cured.steps >= ENOUGH:
                return Cause(kind, text, cured.steps)
        return noise_cause(samples) if self.request.dtype == "float64" else None

    def explain(self, survey: Survey, report: Report) -> None:
        trial = found = survey.telling
        if not self.example and not found.draw.get("free run"):
            trial = self.shrunk(found)
        locate(trial, report)
        yielded = trial.moments and any(key.startswith("grad ") for key in trial.moments[0].yours)
        if report.stage == "update" and not yielded:
            report.stage = "backward or update"
        report.cause = observed_cause(found) if not found.moments else None
        if found.moments:
            report.cause = self._cause(found, survey.failures, report)
            report.fails_on = f"The fault is in the {report.stage}."
            if report.stage == "backward or update":
                report.fails_on += " Yield the gradients too, to tell which."
        case: Case = trial.case
        if (report.step or 0) in range(1, len(case.batches) + 1):
            x, y = case.batches[(report.step or 0) - 1]
            start = case.params if report.step == 1 and len(case.params) <= 4 else {}
            report.example = {
                k: show(v) for k, v in ({"x": x, "y": y} | case.keywords | start).items()
            }
        draw = {key: value for key, value in trial.draw.items() if key not in ("regime", "stop")}
        report.snippet = snippet(self.request, self.accepted, example=draw)

    def _answered(self, draw: Draw, case: Case | None = None) -> dict[str, Any]:
        twin, drawn = self.problem.pose(draw)
        batches = drawn.batches[: RECORDED_STEPS - 1] + drawn.batches[RECORDED_STEPS - 1 :][-1:]
        case = case or replace(drawn, batches=batches)
        lockstep = self._lockstep(twin, case)
        steps = [lockstep.answers(batch, None) for batch in self.problem.for_torch(case.batches)]
        digests = [{name: digest_answer(answer) for name, answer in step.items()} for step in steps]
        return {"draw": draw, "case": case, "steps": digests}

    def record(self) -> list[Any]:
        return [self._answered(next(self.swept()) | {"steps": RECORDED_STEPS})]

    def answers_today(self, recorded: Any) -> Any:
        return self._answered(recorded["draw"], recorded["case"])
