"""The check of one differentiable torch callable: that of an op, called in more ways."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from scratchnet.plumbing.errors import require

from ..core.call import Call
from ..core.candidate import Breakage
from ..core.example import Choices, Example, kind_of
from ..core.precision import FLOAT32
from ..core.report import Place, Report
from ..core.variant import TF32, Variant
from ..engine.attempt import Attempt, Reference
from ..engine.survey import Survey, completed
from ..explain.diagnosis import Evidence, Explanation, Symptom
from ..ops import examples
from ..ops.check import OpCheck
from ..ops.features import Feature, Form
from ..ops.posing import Posed, pose
from . import candidate, causes
from .calling import parameters_by_name, require_fitting
from .candidate import BY_DESIGN, FIRST_ALONE, LAST_ALONE, OVERWRITES, STOCK_WIDENED, TWICE
from .features import (
    CONTIGUOUS,
    EXPANDED,
    ONE_BACKWARD,
    PENDING,
    SECOND_BACKWARD,
    STRIDES,
    features_of,
)
from .layers import first_that_differs

CONVENTIONS = (*BY_DESIGN, CONTIGUOUS, ONE_BACKWARD)
# What is not tried once one of these is accepted.
WAIVED = {CONTIGUOUS: STRIDES} | dict.fromkeys(
    (*OVERWRITES.values(), ONE_BACKWARD), SECOND_BACKWARD
)
WHOLE_IN_TF32 = 2048


def _narrowed(example: Example, name: str) -> Sequence[np.ndarray]:
    """The upstream gradients that this form leaves."""
    upstream = example.upstream
    if name in EXPANDED:
        firsts = (g[..., :1] if EXPANDED[name] and g.ndim else g.flat[0] for g in upstream)
        return [np.full(g.shape, first, g.dtype) for g, first in zip(upstream, firsts)]
    if {FIRST_ALONE, LAST_ALONE} & {*example.manner}:
        require(upstream[1:], "there is only one output")
        used = 0 if FIRST_ALONE in example.manner else len(upstream) - 1
        return [np.asarray(g * (place == used)) for place, g in enumerate(upstream)]
    return upstream


@dataclass(frozen=True)
class AutogradCheck(OpCheck):
    @classmethod
    def _pose(cls, call: Call) -> Posed:
        posed, own = pose(call), parameters_by_name(call.first)
        require_fitting(call, posed)
        frozen = {name for name, parameter in own.items() if not parameter.requires_grad}
        inputs = (replace(i, learns=i.learns and i.name not in frozen) for i in posed.row.inputs)
        posed = replace(posed, row=replace(posed.row, inputs=tuple(inputs)))
        return replace(posed, more_features=tuple(features_of(posed, own)))

    @classmethod
    def _posed(cls, call: Call, device: Any, posed: Posed) -> Self:
        check = super()._posed(call, device, posed)
        return replace(check, candidate=candidate.run, catalogue=(*check.catalogue, *CONVENTIONS))

    @property
    def features(self) -> list[Feature]:
        """Autograd sums a gradient down to its input's shape, so other ranks are never guessed."""
        waived = {name for convention, name in WAIVED.items() if convention in self.variants}
        guessed = [f for f in super().features if f.gates and f.cause in ("rank", "broadcasting")]
        return [f for f in super().features if f not in guessed and f.name not in waived]

    @cached_property
    def _output_dtypes(self) -> list[str]:
        """Empty where it is that of the inputs."""
        example = super().example(*completed(self, [examples.roomy(self.posed)]))
        return ["float32" * (dtype == torch.float32) for dtype in self.op.dtypes(example)]

    def _another(self, example: Example, resized: bool) -> Example:
        """Of other numbers, on the same options."""
        choices = {**example.choices, "form": "", "kind": "ordinary"}
        choices["seed"] += 10
        if resized:
            choices |= {f"size {axis}": choices[f"size {axis}"] + 1 for axis in self.posed.free}
        return examples.build(self.posed, self.row, self.op, example.options, choices, None)

    def example(self, choices: Choices) -> Example:
        name = (self.given or choices).get("form", "")
        form, example = self.posed.forms.get(name, Form()), super().example(choices)
        example = replace(
            example, view=form.view, manner=form.manner, output_dtypes=self._output_dtypes
        )
        others = [self._another(example, name != PENDING[0])] if name in PENDING else []
        return replace(example, batches=[_narrowed(example, name)], meanwhile=others)

    def reference(self, example: Example) -> Reference:
        whole = kind_of(example.choices) == "whole numbers" and "all awkward" in example.choices
        if TF32 in self.variants and whole and not self.row.predict:
            # Nothing but sums and products of small whole numbers: TF32 has no digit to drop.
            strict = replace(self, variants=tuple(v for v in self.variants if v != TF32))
            values = np.concatenate([e.value.ravel() for e in strict.op.expected(example).values()])
            if (values % 1 == 0).all() and np.abs(values).max() <= WHOLE_IN_TF32:
                return strict.reference(example)
        return super().reference(example)

    def attempt(self, example: Example, *more: Any, **keywords: Any) -> Attempt:
        attempt = super().attempt(example, *more, **keywords)
        if not (self.precision.half and attempt.culprit and attempt.culprit.stage == "backward"):
            return attempt
        widened = replace(example, manner=(*example.manner, STOCK_WIDENED))
        with suppress(Breakage):
            if next(self.run(widened)).notes:  # it calls such a kernel
                again = super().attempt(widened, *more, **keywords)
                note, again.notes = " ".join(again.notes), []
                return replace(again, torch_side_off="" if again.failed else note)
        return attempt

    def cost(self, example: Example) -> float:
        with suppress(Breakage):
            list(self.run(example))  # a first call may compile a kernel, or tune it
        return super().cost(example)

    def tried(self, choices: Choices) -> Attempt:
        attempt = super().tried(choices)
        if not (breakage := attempt.breakage) or breakage.kind != "exception":
            return attempt
        blank = Attempt(Example({}, {}), self.precision)
        if TWICE in attempt.example.manner and attempt.last and not attempt.failing:
            first_gave = any(key.stage == "backward" for key in attempt.last.outcomes)
            return replace(blank, limits=[SECOND_BACKWARD]) if first_gave else attempt
        if breakage.refusal and breakage.stage == "forward" and choices["stretch"]:
            axes = " and ".join(axis for axis, _ in choices["stretch"])
            return replace(blank, limits=[f"some lengths of {axes}"])
        return attempt

    def conventions(self, failure: Attempt) -> Iterable[Variant]:
        single = self.call.precision == FLOAT32
        return [
            *super().conventions(failure),
            *(causes.of_hardware(self, failure) if single else ()),
        ]

    def explanations(self, evidence: Evidence) -> Iterator[Explanation]:
        def cured(attempt: Attempt) -> bool:
            plain = self.example({**attempt.example.choices, "form": ""})
            return evidence.cured(replace(plain, batches=attempt.example.batches))

        form = evidence.smallest.example.choices.get("form")
        for feature in (f for f in self.posed.more_features if form in f.forms):
            yield Symptom(feature.cause, feature.text, cured)
        yield from causes.of_memory(evidence)
        yield from super().explanations(evidence)

    def layer_in(self, some: Sequence[Example]) -> Place | None:
        both = isinstance(self.call.first, nn.Module) and isinstance(self.call.like, nn.Module)
        if not both or some[0].choices.get("form"):
            return None
        return first_that_differs(
            self, some, lambda call: replace(self.of(call, self.device), variants=self.variants)
        )

    def place(self, evidence: Evidence) -> Place | None:
        if evidence.failure.example.choices.get("form"):
            return None  # the gradients would not tell a way of calling from a layer
        hooked, inferred = self.layer_in([evidence.failure.example]), super().place(evidence)
        if hooked and inferred and inferred.stage == hooked.stage:
            inside = (f"{name}.".startswith(f"{hooked.layers[0]}.") for name in inferred.layers)
            return replace(hooked, cause=inferred.cause if any(inside) else None)
        return hooked or inferred

    def spelt(self, example: Example) -> dict[str, Any]:
        name, spelt = (self.given or example.choices).get("form"), super().spelt(example)
        spelt.pop("view", None)
        own = any(name in feature.forms for feature in self.posed.more_features)
        return spelt | ({"form": name} if own else {})

    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        spelt = super().describe(attempt, survey, report)
        if attempt.breakage and attempt.breakage.refusal and not attempt.example.choices["form"]:
            report.notes.append("if your code is not meant for such sizes, name its own in sizes=.")
        return None if attempt.example.meanwhile else spelt  # the other call has to be drawn

    def recordable(self) -> list[Example]:
        forms = [] if self.given else [form for f in self.features if f.text for form in f.forms]
        corners = completed(self, [examples.roomy(self.posed) | {"form": form} for form in forms])
        ran = [corner for corner in corners if self.tried(corner).tensors]
        return [*super().recordable(), *map(self.example, ran)]

    def _truncates_integers(self) -> bool:
        return False  # autograd takes none
