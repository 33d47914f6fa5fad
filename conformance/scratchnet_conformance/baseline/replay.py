"""A check whose examples and reference are recorded ones. It takes the same way as a live one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..core.call import Call
from ..core.candidate import Breakage, Step
from ..core.example import Choices, Example
from ..core.expected import Results
from ..core.layout import LAYOUTS
from ..core.report import Report
from ..core.variant import OF_ANY_CHECK, Variants
from ..engine.attempt import Reference
from ..engine.check import Check
from ..engine.survey import survey
from ..engine.verdict import conclude, locate, seen_cause
from ..explain.snippets import show
from ..ops import candidate as op
from ..optimizers import candidate as optimizer
from ..training import candidate as loop
from .noise import unfolded
from .records import Record, digest


def _digested(results: Results, record: Record) -> Results:
    for key, shape in record.shapes.items():
        if key in results and results[key].shape != shape:
            text = f"{key} has shape {results[key].shape}; expected {shape}"
            raise Breakage("contract", text, key.stage)
    return {key: digest(array, record.blocks) for key, array in results.items()}


def _candidate_of(call: Call) -> tuple[Any, Variants]:
    """How to run it, and the conventions that only that has to know."""
    if call.name == "check_autograd":
        from ..autograd import candidate  # torch code brings its torch

        return candidate.run, candidate.BY_DESIGN
    runs = {"check_op": op.run, "check_optimizer": optimizer.run, "check_training": loop.run}
    return runs[call.name], ()


@dataclass(frozen=True)
class RecordedCheck(Check):
    records: list[Record]

    def example(self, choices: Choices) -> Example:
        example = unfolded(self.records[choices["record"]].example)
        return replace(example, choices={**example.choices, **choices})

    def run(self, example: Example) -> Iterator[Step]:
        record = self.records[example.choices["record"]]
        for step in super().run(example):
            results, repeated = (_digested(r, record) for r in (step.results, step.repeated))
            yield replace(step, results=results, repeated=repeated)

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
        if failure.culprit in records[failure.example.choices["record"]].shapes:
            report.element = None  # a place in a digest is none in the tensor
        inputs = {} if failure.steps else failure.example.inputs
        report.example = {name: show(array) for name, array in inputs.items()}
    return report
