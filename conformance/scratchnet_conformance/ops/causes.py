"""Which explanations to try for a failure of an op, the most specific first."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from scratchnet.plumbing.errors import InputError

from ..core.candidate import Step
from ..core.example import Choices, Example, kind_of
from ..core.report import Cause
from ..engine.attempt import Attempt
from ..explain import factors, noise
from ..explain.diagnosis import ENOUGH, Evidence, Explanation, Symptom, diagnose
from ..explain.live import LiveCheck, fresh_count
from . import bugs, chain, dependence, graph_faults, half_causes, last_resorts, locality, symptoms
from .examples import lengths_in, roomy
from .planter import Planter
from .posing import Posed
from .torch_op import TorchOp


@dataclass(frozen=True)
class Causes:
    check: LiveCheck
    posed: Posed
    op: TorchOp
    evidence: Evidence

    def _planter(self, evidence: Evidence) -> Planter:
        # A bug may leave an op's domain, and on a GPU that failed assertion would be fatal.
        op = replace(self.op, device=torch.device("cpu")) if self.posed.name else self.op
        assert evidence.key is not None
        return Planter(
            op, evidence.key, evidence.failure.example, evidence.failure.failing[0].wrong
        )

    def _quantities(self, example: Example, step: Step) -> factors.Quantities:
        first, output = next(iter(example.inputs.values())), example.upstream[0]
        sizes: dict[str, float] = {"the batch size": len(first) if first.ndim else 1}
        sizes |= {"the width": (first.shape or [1])[-1], "the element count": first.size}
        sizes |= {f"the size {axis}": n for axis, n in lengths_in(self.posed, example).items()}
        sizes["the output's element count"] = output.size
        sizes["the output's height × width"] = math.prod(output.shape[-2:])
        if isinstance(kernel := example.options.get("kernel_size"), int):
            sizes |= {"the kernel's side": kernel, "the kernel's area": kernel**2}
        own = {name: size for name, size in sizes.items() if name.startswith("the size ")}
        ratios = {f"{a} / {b}": own[a] / own[b] for a, b in itertools.permutations(own, 2)}
        ratios |= {f"{name} / ({name} - 1)": n / (n - 1 or 1) for name, n in own.items()}
        ratios["the count averaged over / the output's size"] = first.size / output.size**2
        for labels in (x for x in example.inputs.values() if x.dtype.kind == "i"):
            counted = labels != example.options.get("ignore_index", -100)
            ratios["the targets that count / all targets"] = counted.mean()
            if (weight := example.options.get("weight")) is not None and counted.any():
                ratios["the targets' weight / their count"] = weight[labels[counted]].mean()
        sizes |= ratios | {f"√({name})": math.sqrt(size) for name, size in sizes.items()}
        ratios = {}
        for name, value in ((k, v) for k, v in example.options.items() if isinstance(v, float)):
            ratios |= {name: value, f"1 - {name}": 1 - value}
            ratios[f"{name} / (1 - {name})"] = value / (1 - value) if value != 1 else 0.0
        quantities: Any = {("size-factor", name): size for name, size in sizes.items()}
        return {**quantities, **{("option", name): ratio for name, ratio in ratios.items()}}

    def _factor(self, evidence: Evidence) -> Cause | None:
        if cause := factors.factor(evidence, self._quantities):
            return cause
        # Options such as reduction switch between branches, of which only one may be wrong.
        choices = evidence.failure.example.choices
        fixed = {k: choices[k] for k in self.posed.varied if type(choices[k]) in (str, bool)}
        examples = (self.check.example({**a.example.choices, **fixed}) for a in evidence.attempts)
        narrowed = Evidence(self.check, evidence.failure, examples if fixed else ())
        if cause := factors.factor(narrowed, self._quantities):
            when = ", ".join(f"{name}={value!r}" for name, value in fixed.items())
            return replace(cause, text=f"with {when}, {cause.text}")
        return None

    def _at(self, choices: Choices) -> Evidence | None:
        """Fresh failures at one choice of sizes, so that torch's graph is the same each time."""
        failure = self.evidence.failure
        count = max(fresh_count(failure) // 2, ENOUGH)
        examples = list(self.check.reseeded([{**failure.example.choices, **choices}], count))
        first = self.check.attempt(examples[0])
        usable = first.failing and not first.breakage
        return Evidence(self.check, first, examples) if usable else None

    def _in_the_chain(self, choices: Choices, _: Evidence) -> Cause | None:
        if (evidence := self._at(choices)) is None or evidence.key != self.evidence.key:
            return None
        return diagnose(evidence, chain.bugs(self.posed.row, self._planter(evidence)))

    def _at_one_size(
        self, explain: Callable[[Evidence], Cause | None], _: Evidence
    ) -> Cause | None:
        """Explanations that go through the elements or the graph need few of them."""
        smallest = self.evidence.smallest.example.choices
        for choices in (roomy(self.posed), {**smallest, **dict.fromkeys(self.check.plainer)}):
            evidence = self._at({**choices, "kind": "ordinary", "stretch": ()})
            if evidence and evidence.key == self.evidence.key:
                return explain(evidence)
        return None

    def _in_the_graph(self, evidence: Evidence) -> Cause | None:
        plant = self._planter(evidence)
        misread = graph_faults.wrong_saved_values(plant, evidence.failure)
        return diagnose(evidence, [*misread, partial(graph_faults.wrong_slope, plant.op)])

    def _when_square(self, _: Evidence) -> Cause | None:
        """With equal sizes a missing transpose runs, and shows what it computes."""
        if (evidence := self._at(roomy(self.posed, False))) is None:
            return None
        plant = self._planter(evidence)
        both = itertools.chain(bugs.transposes(plant), chain.bugs(self.posed.row, plant))
        return diagnose(evidence, (bug for bug in both if bug.cause in ("transpose", "swapped")))

    def _cured_by(self, choices: Choices, attempt: Attempt) -> bool:
        return self.evidence.cured(self.check.example({**attempt.example.choices, **choices}))

    def _by_default(self, name: str) -> Symptom:
        default = {name: self.posed.row.keywords[name][0]}

        def cured(attempt: Attempt) -> bool:
            # On the same arrays where that can be, since an option may bring other sizes with it.
            same = self.posed.row.complete(
                replace(attempt.example, options=attempt.example.options | default)
            )
            with suppress(InputError):
                if self.op.shapes(same) == [g.shape for g in same.upstream]:
                    return self.evidence.cured(same)
            return self._cured_by(default, attempt)

        text = f"{name} is mishandled: every failure passes once {name} is at its default"
        return Symptom("option", text, cured)

    def _when_given(self, name: str) -> Symptom:
        def cured(attempt: Attempt) -> bool:
            given = {name: self.posed.row.options[name][1]}
            return attempt.example.choices[name] is None and self._cured_by(given, attempt)

        return Symptom("option", f"the default for {name} is wrong: given one, all is right", cured)

    def _of_numbers(self, plant: Planter, choices: Choices, masked: bool) -> Iterator[Explanation]:
        evidence, kind = self.evidence, kind_of(choices)
        yield from bugs.known(self.posed, plant)
        yield from (self._factor, symptoms.one_number)
        yield from symptoms.of_kinks(self.op, evidence) if plant.backward else ()
        yield from symptoms.OF_ROUTING if plant.backward else ()
        yield from symptoms.of_repeats(evidence) if plant.backward else ()
        yield from [*symptoms.of_masks(evidence)][:1] if masked else ()
        yield from symptoms.overflow(evidence) if kind != "ordinary" else ()
        yield from bugs.clips(plant)
        yield factors.clipping
        if choices["stretch"]:  # there are too many paths to try at such a size
            yield from chain.rows_left_out(plant) if plant.backward else ()
        else:
            yield from (partial(self._in_the_chain, roomy(self.posed, d)) for d in (True, False))
        yield from [symptoms.not_reduced(evidence)] * plant.backward
        if "stride" in self.posed.row.options and plant.key == ("backward", "x"):
            yield symptoms.of_overlaps(self.op)
        if any(item.kind == "label" for item in self.posed.row.inputs):
            yield symptoms.of_ignored_labels(evidence)
        yield symptoms.lost_precision(evidence)
        yield from noise.NARROWER_TYPES * (kind == "ordinary")

    def __iter__(self) -> Iterator[Explanation]:
        evidence, failure = self.evidence, self.evidence.failure
        values = (failure.example.inputs | failure.example.options).values()
        masked = any(getattr(value, "dtype", "") == "bool" for value in values)
        if evidence.check.precision.half and evidence.key:
            yield from (
                partial(half_causes.long_sum, self.check),
                half_causes.lost_digits(evidence),
            )
        if failure.deep and evidence.key:  # its layers have had their turn
            yield from (self._factor, *noise.NARROWER_TYPES[:1])
            return
        yield from symptoms.of_storage(evidence)
        if evidence.key is None:
            yield self._when_square
        elif failure.pair[0].shape != failure.pair[1].value.shape:
            yield from symptoms.of_shapes(evidence)
            yield from bugs.known(self.posed, self._planter(evidence))
            yield from (symptoms.not_reduced(evidence), self._when_square)
        else:
            yield from self._of_numbers(self._planter(evidence), failure.example.choices, masked)
        form = evidence.smallest.example.choices.get("form")
        for feature in (f for f in self.posed.features if form in f.forms and not f.text):
            text = f"the code takes {feature.name}, but only in part: it is wrong with {form}"
            yield Symptom(feature.cause, text, partial(self._cured_by, {"form": ""}))
        yield from [*symptoms.of_masks(evidence)][1:] if masked else ()
        yield partial(locality.blocks, self.check, self.posed)
        yield from map(self._by_default, self.posed.varied)
        yield from (self._when_given(k) for k in self.posed.varied if k in self.posed.row.options)
        backward = evidence.key and evidence.key.stage == "backward"
        if self.posed.row.elementwise and backward and failure.example.ordinary:
            yield symptoms.wrong_slope(evidence)
        if evidence.key and failure.pair[0].shape == failure.pair[1].value.shape:
            yield from last_resorts.specific(evidence)
            yield from (partial(locality.mixed_sizes, self.check, self.posed), factors.counts)
            yield from [partial(self._at_one_size, self._in_the_graph)] * bool(backward)
            yield partial(self._at_one_size, dependence.other_elements)
            yield from last_resorts.vague(evidence)
        elif evidence.key:
            yield symptoms.CUT_SHORT  # of an output, an option says more
