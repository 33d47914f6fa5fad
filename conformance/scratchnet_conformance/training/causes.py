"""Which explanations to try for a failure of a training loop, the most specific first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from scratchnet.ops import Array

from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Expected, agrees, distance
from ..core.report import Cause
from ..engine.attempt import EVIDENCE_STEPS, Attempt
from ..explain import factors, noise
from ..explain.diagnosis import ENOUGH, Evidence, Explanation, Symptom
from ..optimizers.variants import bugs_of
from . import clipping, variants
from .candidate import LOSS
from .examples import Batches
from .variants import CROSSING, NEVER_ZEROED, STALE_WEIGHTS, backward_bugs


def _first_for_all(rows: Array) -> Array:
    return np.repeat(rows[:1], len(rows), axis=0)


def _one_label(batches: Batches) -> Batches:
    return [(*xs, _first_for_all(y)) for *xs, y in batches]


def _one_input(batches: Batches) -> Batches:
    return [(*map(_first_for_all, xs), y) for *xs, y in batches]


def _shaken(batches: Batches) -> Batches:
    rng = np.random.default_rng(0)
    return [((x + 0.01 * rng.standard_normal(x.shape)).astype(x.dtype), *r) for x, *r in batches]


def _full_only(batches: Batches) -> Batches:
    return [batch for batch in batches if len(batch[0]) == len(batches[0][0])]


def more_short_ones(batches: Batches) -> Batches:
    sizes = [max(len(batches[0][0]) * sixths // 6, 1) for sixths in range(6, 0, -1)]
    return [[array[-size:] for array in batches[0]] for size in sizes]


def has_gradients(attempt: Attempt) -> bool:
    return any(key.stage == "backward" for c in attempt.failing[:1] for key in c.step.results)


def loss_is_off(attempt: Attempt) -> bool:
    """By more than rounding is likely to do, though not by more than it could."""
    return bool(distance(*attempt.failing[0].pair(LOSS)) > attempt.precision.eps**0.7)


def quantities(example: Example, step: Step) -> factors.Quantities:
    x, *_, y = example.batches[(step.number or 1) - 1]
    sizes = {
        "the batch size": len(x),
        "the number of outputs": example.classes or y.size / len(y),
        "the number of inputs": x.size / len(x),
        "the number of targets": y.size,
        "the targets that count / all targets": np.mean(y != -100),
        "this batch's size over a full batch's": len(x) / len(example.batches[0][0]),
    }
    return {("size-factor", text): size for text, size in sizes.items()}


def _wrong_buffer(frozen: list[str], evidence: Evidence) -> Cause | None:
    key, learns = evidence.key, evidence.failure.example.learns
    if not (key and key.stage == "update" and key.name not in learns):
        return None
    samples = factors.samples_of(evidence)
    moves = any(sample.yours.any() for sample in samples) or not samples
    if key.name in frozen:
        return Cause("wrong-argument", f"{key.name} is frozen, and yet it moves", len(samples))
    hidden = "or its layer's input is off by a scale or shift, which a norm hides"
    text = f"{key.name} " + (
        f"is not updated as torch does it, {hidden}" if moves else "never changes"
    )
    return Cause("running-statistics", text, len(samples), "forward")


def _other_rate(evidence: Evidence) -> Cause | None:
    """In each step every update or gradient is torch's times one factor, which changes."""
    found, stage = [], evidence.key and evidence.key.stage
    for comparison in evidence.failure.failing:
        pairs = [comparison.pair(key) for key in comparison.outcomes if key.stage == stage]
        along = sum(np.vdot(yours, e.value) for yours, e in pairs)
        ratio = along / sum(np.vdot(e.value, e.value) for _, e in pairs)
        scaled = ((y, Expected(e.value * ratio, 2 * max(ratio, 1) * e.bound)) for y, e in pairs)
        if not all(agrees(*pair) for pair in scaled):
            return None
        found += [f"{ratio:.4g} at step {comparison.step.number}"] * bool(comparison.wrong)
    details, what = evidence.check.call.details, "update" if stage == "update" else "gradient"
    text = f"the {what} is torch's times {', '.join(found[:ENOUGH])}"
    if "clip" in details and "scheduler" in details and stage == "update":
        text = f"either the clipping or the schedule is off, so try one alone: {text}"
    else:
        text = f"the {'clipping' if 'clip' in details else 'schedule'} is not torch's: {text}"
    kind: Any = "clipping" if "clip" in details else "schedule"
    return Cause(kind, text, len(found)) if found else None


def explanations(
    evidence: Evidence, model: nn.Module, family: str, hyper: Any, as_floats: Any, in_the_chain: Any
) -> Iterator[Explanation]:
    def cured(change: Callable[[Batches], Batches], attempt: Attempt) -> bool:
        example = replace(attempt.example, batches=change(attempt.example.batches))
        again = evidence.check.attempt(example, stop=attempt.steps + EVIDENCE_STEPS, evidence=0)
        followed = again.steps >= ENOUGH or attempt.example is not evidence.failure.example
        return followed and not (again.failing or again.breakage)

    def right_when_first(attempt: Attempt) -> bool:
        example = attempt.example
        for step, *_ in (comparison for comparison in attempt.failing if key in comparison.wrong):
            batches = example.batches[(step.number or 1) - 1 :]
            first = replace(example, inputs=example.inputs | step.before, batches=batches)
            if evidence.check.attempt(first, stop=1).failed:
                return False
        return True

    pools = any("MaxPool" in type(module).__name__ for module in model.modules())
    if (key := evidence.key) is None:
        return
    deep, first = evidence.failure.deep, evidence.failure.failing[0]
    text = "tied maxima do not share the gradient: with the inputs shaken a little, all is right"
    ties = Symptom("ties", text, lambda attempt: pools and cured(_shaken, attempt))
    # A bug of the whole loop reaches every tensor of the last layer too.
    last = [key for key in first.outcomes if key.stage == "backward"][-2:]
    if deep and key.stage == "backward" and not {*last} <= {*first.wrong}:
        yield from (partial(factors.factor, quantities=quantities), ties, STALE_WEIGHTS)
        yield from [NEVER_ZEROED.at(end) for end in ("bias", "weight")] * (first.step.number != 1)
        return
    if key.stage == "forward" and key != LOSS:
        return
    if key == LOSS:
        yield from (CROSSING, *variants.accumulation_bugs(True, evidence.failure.example))
    elif key.stage == "backward" or not has_gradients(evidence.failure):
        yield from (
            *backward_bugs(model),
            *variants.accumulation_bugs(False, evidence.failure.example),
        )
    if key != LOSS and "clip" in evidence.check.call.details:
        yield from clipping.BUGS
    if key.stage == "update":
        yield from (variants.EARLY_SCHEDULE, variants.LATE_SCHEDULE)
        yield from bugs_of(family, hyper, int(evidence.failure.progress[0]) - 1)
    yield partial(_wrong_buffer, [k for k, p in model.named_parameters() if not p.requires_grad])
    yield from (partial(factors.factor, quantities=quantities), factors.clipping)
    text = "integer arrays are truncated: the same numbers pass as floats"
    yield Symptom("integer", text, partial(cured, as_floats))
    if key == LOSS:
        text = "short batches are skipped or mishandled: full ones pass"
        yield Symptom("dropped-batch", text, partial(cured, _full_only))
        text = "inputs meet the wrong labels: with one label per batch all is right"
        yield Symptom("labels", text, lambda a: cured(_one_label, a) and cured(_one_input, a))
    elif key.stage == "backward" or not has_gradients(evidence.failure):
        yield ties
    clipped = key.stage == "backward" and "clip" in evidence.check.call.details
    if clipped or (key.stage == "update" and has_gradients(evidence.failure)):
        yield _other_rate
    yield from [in_the_chain] * (key.stage == "backward" and not deep)
    yield from noise.NARROWER_TYPES[: 1 if deep else None]
    if key.stage != "update" and evidence.failure.progress[0] > 1:
        text = "state left over from earlier steps: each wrong step is right when it comes first"
        yield Symptom("leftover-state", text, right_when_first)
