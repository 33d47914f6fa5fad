"""The check of one op."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ..core.call import Call, declared
from ..core.example import Choices, Example
from ..core.precision import FLOAT64
from ..core.report import Report
from ..core.variant import Variant, changed, options_of
from ..engine.attempt import Attempt, Reference
from ..engine.search import sample
from ..engine.survey import Survey, completed
from ..explain.diagnosis import Evidence, Explanation
from ..explain.live import LiveCheck
from ..explain.snippets import MOST_SPELT_OUT, show
from ..oracle.reading import torchs_own_miss
from . import candidate, examples, fill
from .causes import Causes
from .posing import Posed, pose
from .row import Row
from .rows import OPS
from .rows.loss_conventions import DIFFERENTIATED
from .torch_op import TorchOp
from .witness import witness

CONVENTIONS = tuple(convention for row in OPS.values() for convention in row.conventions)


@dataclass(frozen=True)
class OpCheck(LiveCheck):
    posed: Posed

    @classmethod
    def of(cls, call: Call, device: Any) -> "OpCheck":
        posed, count = pose(call), call.profile.op_examples
        corners, space = examples.corners(posed), examples.space_of(posed)
        return cls(call, candidate.run, corners, space, count, device, posed.row.conventions, posed)

    @cached_property
    def row(self) -> Row:
        return changed(self.posed.row, self.variants)

    @cached_property
    def op(self) -> TorchOp:
        return TorchOp(self.row.twin, self.posed.outputs, self.call.precision, self.device)

    @property
    def plainer(self) -> dict[str, Any]:
        return examples.plainer_space(self.row)

    def example(self, choices: Choices) -> Example:
        constants = options_of(self.variants)
        return examples.build(self.posed, self.row, self.op, constants, choices, self.given)

    def reference(self, example: Example) -> Reference:
        answer = self.row.predict or self.op.expected
        return Reference(lambda step: answer(example), lambda step: self.op.at_kinks(example))

    def tried(self, choices: Choices) -> Attempt:
        attempt = super().tried(choices)
        if self.device.type == "cuda" and self.call.precision != FLOAT64:
            own, example = self.op.plain(attempt.example), attempt.example
            miss = partial(torchs_own_miss, own, dtype=self.call.dtype, device=self.device)
            if miss(self.op.expected(example)):
                attempt.torch_side_off = miss(self.op.at_kinks(example))
        return attempt

    def roomy(self, failure: Attempt) -> Attempt:
        # At sizes of 1 or 2 a sum, a mean and a half coincide.
        other = self.tried({**failure.example.choices, **examples.roomy(self.posed)})
        return other if other.progress <= failure.progress else failure

    def conventions(self, failure: Attempt) -> Iterable[Variant]:
        fixed = {*self.posed.passed, *self.posed.pinned}
        if not any(variant.group == "guard" for variant in self.variants):
            fixed.add(DIFFERENTIATED.name)
        return [convention for convention in self.catalogue if convention.name not in fixed]

    def explanations(self, evidence: Evidence) -> Iterable[Explanation]:
        return Causes(self, self.posed, self.op, evidence)

    def spelt(self, example: Example) -> dict[str, Any]:
        upstream = tuple(example.upstream) if example.upstream[1:] else example.upstream[0]
        options = {name: example.options[name] for name in self.posed.varied}
        view = {"view": example.view} if example.view else {}
        return {**example.inputs, **options, "upstream": upstream, **view}

    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        example, found = attempt.example, survey.clearest or attempt
        if found.failing:
            report.witness = witness(self, found if found.example.ordinary else attempt)
        spelt = self.spelt(example)
        report.example = {name: show(value) for name, value in (spelt | example.keywords).items()}
        return spelt if example.size <= MOST_SPELT_OUT and example.drop_rate is None else None

    def _truncates_integers(self) -> bool:
        first, whole = self.row.inputs[0], examples.roomy(self.posed) | {"kind": "whole numbers"}
        if not self.posed.name or self.given or first.kind != "real" or self.variants:
            return False
        example = self.example(*completed(self, [whole]))
        attempt = self.attempt(replace(example, integers=[first.name]))
        return bool(attempt.failing) and not attempt.breakage

    def notes(self, passed: bool) -> Iterator[str]:
        keywords = declared(self.call.functions["forward"], len(self.row.inputs))
        numbers = [name for name, default in keywords.items() if isinstance(default, (int, float))]
        if unvaried := [name for name in numbers if name not in self.posed.passed]:
            yield f"not varied, as torch has no such name: {', '.join(unvaried)}."
        for name in self.posed.varied if passed else ():
            yours, torchs = keywords[name], self.row.keywords[name][0]
            if isinstance(yours, float) and isinstance(torchs, float) and yours != torchs:
                yield f"your default {name} is {yours}, and torch's is {torchs}."
        # Only a note: keeping the input's dtype is right for the floats that torch demands.
        if passed and self._truncates_integers():
            yield (
                "given an array of integers, your code truncates its results. If it can meet "
                "them, check it with a signature such as shapes='integer(n,f)'."
            )

    def recordable(self) -> list[Example]:
        kinds = ["ordinary"] if self.given else [*fill.KINDS, *["ordinary"] * 3]
        drawn = zip(sample(self.space, self.call.seed, len(kinds)), kinds)
        return [self.example({**chosen, "kind": kind, "stretch": None}) for chosen, kind in drawn]
