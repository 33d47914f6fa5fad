"""A check whose examples and reference are recorded ones. It takes the same way as a live one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.call import Call
from ..core.candidate import Step
from ..core.example import Choices, Example
from ..core.expected import Expected, agrees
from ..core.layout import LAYOUTS
from ..core.report import Report
from ..core.variant import OF_ANY_CHECK, Variants
from ..engine.attempt import Reference
from ..engine.check import Check
from ..engine.sharpness import loose_among, tightened
from ..engine.survey import survey
from ..engine.verdict import conclude, locate, seen_cause
from ..explain.snippets import show
from ..ops import candidate as op
from ..optimizers import candidate as optimizer
from ..training import candidate as loop
from .records import Record, digest, digested


def _digesting(call: Call, variants: Variants, example: Example) -> Iterator[Step]:
    for step in loop.run(call, variants, example):
        yield replace(step, results={key: digest(array) for key, array in step.results.items()})


def _candidate_of(call: Call) -> tuple[Any, Variants]:
    """How to run it, and the conventions that only that has to know."""
    if call.name == "check_autograd":
        from ..autograd import candidate  # torch code brings its torch

        return candidate.run, candidate.BY_DESIGN
    runs = {"check_op": op.run, "check_optimizer": optimizer.run, "check_training": _digesting}
    return runs[call.name], ()


@dataclass(frozen=True)
class RecordedCheck(Check):
    records: list[Record]

    def example(self, choices: Choices) -> Example:
        example = self.records[choices["record"]].example
        return replace(example, choices={**example.choices, **choices})

    def reference(self, example: Example) -> Reference:
        record = self.records[example.choices["record"]]

        return Reference(
            lambda step: record.steps[(step.number or 1) - 1], lambda step: record.at_kinks
        )


def replay(call: Call, records: list[Record], report: Report) -> Report:
    names, (run, own) = records[0].conventions, _candidate_of(call)
    variants = tuple(
        variant for variant in (*LAYOUTS, *OF_ANY_CHECK, *own) if variant.name in names
    )
    corners = [{"record": index} for index in range(len(records))]
    check = RecordedCheck(call, run, corners, {}, 0, records, variants=variants)
    conclude(found := survey(check), report)
    if failure := found.clearest:
        locate(failure, report)
        report.cause = seen_cause(failure)
        inputs = {} if failure.steps else failure.example.inputs
        report.example = {name: show(array) for name, array in inputs.items()}
    return report


def _same(one: Expected, other: Expected) -> bool:
    both = agrees(one.value + one.bound / 2, other) and agrees(other.value + other.bound / 2, one)
    return both and not np.isnan(one.value).any()


def record_of(check: Check, example: Example) -> Record:
    """Torch answers without the candidate, so recording cannot bless a fault."""
    reference = check.reference(example)
    steps = [reference.expected(Step(None)) for _ in example.batches]
    answered = [step or {} for step in steps]
    spans = reference.at_kinks(Step(None))
    if spans and reference.probes and loose_among(spans, check.precision.sharp):
        probed = reference.probes(Step(None), answered[0]).expected
        answered[0] = {key: tightened(e, probed[key]) for key, e in answered[0].items()}
        spans = {key: tightened(e, probed[key]) for key, e in spans.items()}
    spans = {key: e for key, e in spans.items() if not _same(e, answered[0][key])}
    if check.call.name == "check_training":
        answered = [{key: digested(e) for key, e in step.items()} for step in answered]
    return Record(example, [variant.name for variant in check.variants], answered, spans)


def still_holds(old: Record, new: Record) -> bool:
    pairs = [(then.get(k), e) for then, now in zip(old.steps, new.steps) for k, e in now.items()]
    return all(then and agrees(now.value, then) for then, now in pairs)
