"""The check of one op."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from torch.linalg import LinAlgError  # type: ignore[attr-defined]

from scratchnet.plumbing.errors import InputError

from ..core.call import Call
from ..core.candidate import AdapterError
from ..core.example import Choices, Example, is_ordinary, kind_of
from ..core.keywords import declared, takes_any_keyword, untried
from ..core.layout import ONE_HOT
from ..core.precision import FLOAT32
from ..core.report import Place, Report, Undecidable
from ..core.variant import PROMOTION, Variant, changed, options_of
from ..engine.attempt import Attempt, Reference
from ..engine.check import Plan
from ..engine.cost import candidates_cost
from ..engine.search import sample
from ..engine.sharpness import loose_among
from ..engine.survey import DECISIVE_EXAMPLES, Survey, completed
from ..explain.diagnosis import ENOUGH, Evidence, Explanation
from ..explain.live import LiveCheck
from ..explain.snippets import MOST_SPELT_OUT, show
from ..oracle.reading import torchs_own_miss
from . import candidate, examples, fill, locality
from .causes import Causes
from .features import IGNORED, Feature
from .layers.locating import place_in
from .layers.model import Case, Model
from .long_axes import BLOCKS
from .planning import Planner
from .posing import Posed, pose
from .row import Row
from .rows import OPS
from .rows.loss_conventions import DIFFERENTIATED, HARD_TARGETS
from .torch_op import TorchOp
from .witness import witness

CONVENTIONS = tuple(convention for row in OPS.values() for convention in row.conventions)
AFFORDABLE = 0.01  # the counted seconds of a model's forward, beyond which it gets fewer examples
AVERAGED = (24, 48)  # the fewest and most examples that are there to show a bias
PROBED = DECISIVE_EXAMPLES + 1
MOST_SHOWN_WEIGHTS = 4
PLAIN_KINDS = ("ordinary", *fill.KINKS)


@dataclass(frozen=True)
class OpCheck(LiveCheck):
    posed: Posed
    loose: bool = False  # the worst case may be, so probes stand by

    @classmethod
    def _pose(cls, call: Call) -> Posed:
        return pose(call)

    @classmethod
    def of(cls, call: Call, device: Any) -> Self:
        check = cls._posed(call, device, cls._pose(call))
        posed, forward = check.posed, call.first
        if takes_any_keyword(forward) and posed.name:
            read = tuple(k for k in posed.row.keywords if k not in posed.pinned and check._reads(k))
            posed = replace(posed, varied=read, passed=tuple(dict.fromkeys(read + posed.passed)))
        first = posed.row.inputs[0]
        if first.axes and first.kind == "real" and not (posed.name or check.given):
            logits = check.op.takes_logits(check._at(examples.roomy(posed)))
            posed = replace(posed, row=replace(posed.row, logits=logits))
        check = check if posed is check.posed else cls._posed(call, device, posed)
        if posed.name and not call.precision.half:  # for one op the worst case is near enough
            return check
        return replace(check, loose=True) if check.given else check._for_depth()

    def _for_depth(self) -> Self:
        """Where the worst case is loose, some examples are probed, and dear ones are fewer."""
        roomy = examples.roomy(self.posed)
        try:
            expected = self.op.expected(example := self._at(roomy))
        except (InputError, Undecidable):  # the first attempt reports it
            return self
        half = self.precision.half
        if not loose_among(expected, self.precision.decisive if half else self.precision.sharp):
            return replace(self, loose=half)
        share = min(AFFORDABLE / self.op.cost(example), 1)
        kinds = (
            self.corners if share > 0.2 else [c for c in self.corners if kind_of(c) in PLAIN_KINDS]
        )
        # In half precision, enough elements for some to stand well clear of their noise.
        probed = examples.sizeable(self.posed, PROBED) if half else [roomy] * PROBED
        corners = [*({**choices, "closely": True} for choices in probed), *kinds]
        return replace(self, corners=corners, count=math.ceil(self.count * share), loose=True)

    @classmethod
    def _posed(cls, call: Call, device: Any, posed: Posed) -> Self:
        search = examples.corners(posed), examples.space_of(posed), call.profile.op_examples
        return cls(call, candidate.run, *search, device, posed.row.conventions, posed)

    def _at(self, choices: Choices) -> Example:
        return self.example(*completed(self, [choices]))

    def _reads(self, option: str) -> bool:
        """Whether a forward that takes any keyword does anything with this one."""
        posed, values = self.posed, self.posed.row.keywords[option]
        if option in posed.varied or self.given or not values[1:]:
            return option in (*posed.varied, *(self.given or ()))
        more = replace(posed, varied=(*posed.varied, option), passed=(*posed.passed, option))
        other = self._posed(self.call, self.device, more)
        return other.reacts(other._at(examples.roomy(posed) | {option: values[1]}), option)

    @cached_property
    def row(self) -> Row:
        return changed(self.posed.row, self.variants)

    @cached_property
    def op(self) -> TorchOp:
        return TorchOp(self.row.twin, self.posed.outputs, self.precision, self.device)

    @property
    def plainer(self) -> dict[str, Any]:
        return examples.plainer_space(self.row)

    def example(self, choices: Choices) -> Example:
        constants = options_of(self.variants)
        return examples.build(self.posed, self.row, self.op, constants, choices, self.given)

    def reference(self, example: Example) -> Reference:
        answer = self.row.predict or self.op.expected
        at_kinks = partial(self.op.at_kinks, example)
        plain = Reference(lambda step: answer(example), lambda step: at_kinks(step.results))
        extreme = kind_of(example.choices) in fill.EXTREME
        if not self.loose or self.row.predict or extreme or example.drop_rate is not None:
            return plain
        return plain._replace(
            probes=lambda step, torchs: self.op.probed(example, step.results, torchs),
            closely=lambda step: bool(self.given or example.choices.get("closely")),
        )

    @property
    def features(self) -> list[Feature]:
        # A one-hot row cannot say -100.
        return [f for f in self.posed.features if ONE_HOT not in self.variants or f.name != IGNORED]

    def cost(self, example: Example) -> float:
        return self.op.cost(example) + candidates_cost(self.run(example))

    def plan(self) -> Plan:
        def cost(choices: Choices) -> float:
            try:
                return self.cost(self._at(choices))
            except InputError:  # torch takes no such size
                return 0.0

        averaged = min(max(self.count, AVERAGED[0]), AVERAGED[1]) * self.precision.half
        planner = Planner(
            self.posed, self.features, lambda c: self.tried(*completed(self, [c])), cost, averaged
        )
        return planner.plan(self.space, self.call.profile)

    def attempt(self, example: Example, *more: Any, **keywords: Any) -> Attempt:
        attempt = super().attempt(example, *more, **keywords)
        if PROMOTION in attempt.needs and self.op.promotes(example):
            attempt.needs.remove(PROMOTION)
        return attempt

    def _has_no_answer(self, attempt: Attempt) -> bool:
        """Code may raise where torch gives NaN, or on a matrix that is singular within rounding."""
        if not attempt.breakage or attempt.breakage.kind != "exception" or attempt.failing:
            return False
        expected = self.op.expected(attempt.example).values()
        if "LinAlgError" in attempt.breakage.text:
            return any(np.isinf(e.bound).any() for e in expected)
        return bool(np.isnan(next(iter(expected)).value).all())

    def tried(self, choices: Choices) -> Attempt:
        form, skipped = choices.get("form"), Attempt(Example({}, {}), self.precision)
        try:
            attempt = super().tried(choices)
        except (InputError, Undecidable) as error:
            singular = isinstance(error.__cause__, LinAlgError) and not is_ordinary(choices)
            if isinstance(error, AdapterError) or not (form or choices["stretch"] or singular):
                raise
            return skipped  # it was our idea, and torch does not take it
        if self._has_no_answer(attempt):
            return skipped
        if form and self.posed.forms[form].declined(attempt):
            whole = (f.name for f in self.posed.more_features if form in f.forms)
            return replace(skipped, limits=[next(whole, form)])
        if form and self.posed.forms[form].hidden:
            expected = self.op.expected(attempt.example).items()
            if not all(np.all(e.value < np.inf) for _, e in expected):
                return skipped  # so much is hidden that the function has no value
        if self.device.type == "cuda" and self.precision == FLOAT32:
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
        plain = {name: self.posed.row.keywords[name][0] for name in self.posed.varied}
        plain = {**failure.example.choices, **plain}
        if HARD_TARGETS in self.catalogue and not self.attempt(self.example(plain)).failed:
            fixed.add(HARD_TARGETS.name)  # it handles soft ones, if only in part
        # Code that gives numbers for torch's axes, and a right output, is meant for them.
        culprit = failure.culprit and failure.culprit.stage
        if culprit == "backward" and math.isfinite(failure.distance) and not failure.breakage:
            fixed |= {c.name for c in self.catalogue if c.group == "rank"}
        return [c for c in self.catalogue if c.sought and c.name not in fixed]

    def explanations(self, evidence: Evidence) -> Iterable[Explanation]:
        return Causes(self, self.posed, self.op, evidence)

    def place(self, evidence: Evidence) -> Place | None:
        module, failure = self.posed.module, evidence.failure
        if module is None or not any(module.children()):
            return None
        attempts = [failure]
        if not self.given:  # at one choice of sizes, so that the graph is the same
            again = map(self.attempt, self.reseeded([failure.example.choices], ENOUGH - 1))
            attempts += [attempt for attempt in again if attempt.failing]
        cases = [
            Case(a.example, a.failing[0].step.results, a.failing[0].expected) for a in attempts
        ]
        model = Model(self.call, module, self.op, cases, lambda e: next(self.run(e)).results)
        return place_in(model, {}, {})

    def averaged(self) -> list[Example]:
        return [*map(self.example, completed(self, examples.sizeable(self.posed, AVERAGED[0])))]

    def where(self, evidence: Evidence) -> str:
        return locality.where(self.posed, evidence)

    def spelt(self, example: Example) -> dict[str, Any]:
        upstream = tuple(example.upstream) if example.upstream[1:] else example.upstream[0]
        options = {name: example.options[name] for name in self.posed.varied}
        view = {"view": example.view} if example.view else {}
        return {**example.inputs, **options, "upstream": upstream, **view}

    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        example, found = attempt.example, survey.leading or attempt
        if found.failing and not self.precision.half:
            report.witness = witness(self, found if found.example.ordinary else attempt)
        spelt = self.spelt(example)
        hidden = self.posed.weights if len(self.posed.weights) > MOST_SHOWN_WEIGHTS else ()
        report.example = {name: show(value) for name, value in spelt.items() if name not in hidden}
        return spelt if example.size <= MOST_SPELT_OUT and example.drop_rate is None else None

    def _truncates_integers(self) -> bool:
        first, whole = self.row.inputs[0], examples.roomy(self.posed) | {"kind": "whole numbers"}
        if not self.posed.name or self.given or first.kind != "real" or self.variants:
            return False
        example = self._at(whole)
        attempt = self.attempt(replace(example, integers=[first.name]))
        return bool(attempt.failing) and not attempt.breakage

    def around(self, choices: Choices) -> list[Choices]:
        forms = next((f.forms for f in self.posed.features if choices["form"] in f.forms), [""])
        more = (0, 7, 18, 0, 37) if choices["stretch"] else (0,)
        others = [
            {**choices, "form": form, "stretch": tuple((a, n + by) for a, n in choices["stretch"])}
            for by in more
            for form in dict.fromkeys([choices["form"], *forms])
        ]
        return [other for other in others if self.tried(other).tensors] if others[1:] else []

    def shorter(self, failing: Choices) -> list[Any]:
        long = dict(failing["stretch"])
        edges = [block + 1 for block in BLOCKS if block + 1 < min(long.values(), default=0)]
        singly = [((a, n),) for a in long for n in (*edges, long[a])] if len(long) > 1 else []
        together = [tuple((axis, n) for axis in long) for n in (9, 17, *edges)]
        return [(), *singly, *together] if long else []

    def options(self) -> tuple[list[str], list[str]]:
        posed = self.posed
        fixed = [
            name for name in self.row.keywords if name not in (*posed.varied, "normalized_shape")
        ]
        return [*posed.varied], list(dict.fromkeys([*fixed, *posed.pinned]))

    def notes(self, passed: bool) -> Iterator[str]:
        keywords = declared(self.call.first, len(self.row.inputs))
        inputs = [item.name for item in OPS.get(self.posed.name or "", self.row).inputs]
        if unvaried := untried(keywords, [*self.posed.passed, *inputs], self.posed.spellings):
            yield f"not varied, as torch has no such name: {', '.join(unvaried)}."
        for name in self.posed.varied if passed else ():
            yours = keywords.get(self.posed.spellings.get(name, [name])[0])
            torchs = None if name in self.row.unlike_torch else self.row.keywords[name][0]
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
        some = [self.example({**chosen, "kind": kind, "stretch": ()}) for chosen, kind in drawn]
        return some + (self.averaged() if self.precision.half and not self.given else [])

    def worth_storing(self, planned: Sequence[Choices]) -> Sequence[Choices]:
        """Of the lengths around each block, those that are one over it and one that is on it."""
        skipped = {block - by for block in BLOCKS for by in (0, 1)} - {BLOCKS[2]}
        kept = [c for c in planned if not any(size in skipped for _, size in c["stretch"])]
        return sorted([*kept, *self.corners], key=lambda c: (not c.get("form"), not c["stretch"]))

    def unconstrained(self, example: Example) -> list[str]:
        plain = example.ordinary and not example.choices["form"]
        free = (item.name for item in self.row.inputs if item.kind in (*examples.FREE, "constant"))
        return [name for name in free if plain and name not in self.posed.weights]
