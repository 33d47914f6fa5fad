"""The check of one optimiser."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from itertools import chain
from typing import Any, Self

from scratchnet.plumbing.errors import InputError, require_known

from ..core.arrays import to_torch
from ..core.call import Call
from ..core.candidate import Breakage, Step
from ..core.example import Choices, Example
from ..core.expected import Expectations, Key
from ..core.keywords import declared, spellings_in, takes_any_keyword, untried
from ..core.report import Report
from ..core.variant import Variant, options_of
from ..engine.attempt import Attempt, Reference
from ..engine.check import Plan
from ..engine.survey import Survey, completed
from ..explain.diagnosis import Evidence, Explanation
from ..explain.live import LiveCheck
from ..explain.snippets import MOST_SPELT_OUT, show
from ..oracle.bound import Bound
from ..oracle.device import torch_side
from ..oracle.reading import read_expected
from . import candidate, causes, examples, variants
from .examples import Hyper
from .stepper import Stepper, family_of

RECORDED_STEPS = 200


@dataclass(frozen=True)
class OptimizerCheck(LiveCheck):
    optimizer: Any  # torch's class
    defaults: Hyper
    varied: list[str]
    passed: list[str]
    spellings: dict[str, list[str]]

    @classmethod
    def of(cls, call: Call, device: Any) -> "OptimizerCheck":
        defaults = examples.defaults_of(like := examples.class_of(call.like))
        make, pinned = call.functions["make"], call.details["hyper"]
        keywords, takes_all = declared(make, 1), takes_any_keyword(make)
        for name in pinned:
            require_known(name, defaults, f"hyperparameter of {like.__name__}:")
        spellings = spellings_in(keywords, defaults)
        known, what = (
            [*defaults, *chain(*spellings.values())],
            f"parameter of make, for {like.__name__}:",
        )
        for name in (k for k, default in keywords.items() if default is Parameter.empty):
            require_known(name, known, what)
        taking, given = (
            partial(cls._taking, call, device, like, spellings),
            call.details.get("example"),
        )
        taken = {*keywords, *spellings, *(["lr", *(given or ())] if takes_all else ())}
        if takes_all and not given:  # it also takes those that it does anything with
            own, every = taking(taken).passed, taking({*defaults})
            busy = {**completed(every, every.corners)[0], "kind": "fading gradients"}
            for name in every.varied:
                example = every.example(busy | {name: examples.DRAWN[name][0]})
                example = replace(example, passed=[*own, name], rates=())
                taken |= {name} if name not in own and every.reacts(example, name) else set()
        return taking(taken)

    @classmethod
    def _taking(cls, call: Call, device: Any, like: Any, spellings: Any, taken: set[str]) -> Self:
        defaults, pinned = examples.defaults_of(like), call.details["hyper"]
        varied = [k for k in examples.drawable(defaults) if k in taken and k not in pinned]
        takes_all = takes_any_keyword(call.functions["make"])
        passed = varied + [name for name in pinned if name in taken or takes_all]
        corners, space = examples.corners(varied), examples.hyper_space(defaults, varied)
        long = {"steps": call.profile.long_run, "shapes": examples.SHAPES[-1], "start": 1e-3}
        corners.append({**corners[0], **long, "lr": defaults["lr"]})
        names = [*examples.drawable(defaults), *["beta1", "beta2"] * ("betas" in defaults)]
        switches = (v for v in variants.switches_of(family_of(like), {}) if not v.cause)
        catalogue = *switches, *(v for v in variants.CONSTANTS if v.name in names)
        search = corners, {**examples.RUN_SPACE, **space}, call.profile.optimizer_runs
        own: Any = like, defaults, varied, passed, spellings
        return cls(call, candidate.run, *search, device, catalogue, *own)

    def example(self, choices: Choices) -> Example:
        hyper, given = options_of(self.variants), dict(self.given or {})
        for key in given:
            require_known(
                key, ["params", "grads", "rates", "view", *self.varied], "part of the example"
            )
        if betas := self.defaults.get("betas"):
            hyper["betas"] = hyper.pop("beta1", betas[0]), hyper.pop("beta2", betas[1])
        hyper |= {name: given.get(name, choices[name]) for name in self.varied}
        hyper = examples.settled(hyper | self.call.details["hyper"], self.varied)
        run = given or examples.drawn_run(choices, self.precision)
        params, grads = examples.arrays_of(run, self.call.dtype)
        example = Example(
            candidate.named(params), hyper, grads, choices, self.passed, spellings=self.spellings
        )
        rates, lr = given.get("rates") or (), (self.defaults | hyper)["lr"]
        with suppress(Breakage):  # the attempt reports it
            if not given and candidate.rate_keyword(candidate.made(self.call, example)[0]):
                turns = (t % 4 * choices["changing rate"] for t in range(len(grads)))
                rates = [lr * (1, 0.5, 2, 0.25)[turn] for turn in turns]
        view = given.get("view", "columns" * (choices["kind"] == examples.TRANSPOSED))
        return replace(example, rates=rates, view=view)

    def plan(self) -> Plan:
        busy, forms = self.corners[0], [*examples.MISSING]
        gate = self.tried(*completed(self, [{**busy, "form": forms[0]}]))
        covered = [f"tensors of up to 4,200 elements; runs of {self.call.profile.long_run:,} steps"]
        corners, name = [{**busy, "shapes": examples.LARGE, "steps": 3}], "gradients of None"
        corners.append({**busy, "kind": examples.TRANSPOSED})
        if gate.breakage or math.isinf(gate.distance):
            return Plan(corners, self.space, covered.copy, [name])
        corners += [{**busy, "form": form} for form in forms]
        return Plan(corners, {**self.space, "form": [""] * 9 + forms}, lambda: [*covered, name])

    def options(self) -> tuple[list[str], list[str]]:
        return self.varied, [
            k for k in examples.DRAWN if k in self.defaults and k not in self.varied
        ]

    def reference(self, example: Example) -> Reference:
        bound, hyper = Bound(self.precision), example.options
        with torch_side(self.device):
            params = {name: to_torch(array, self.device) for name, array in example.inputs.items()}
            try:
                stepper = Stepper(self.optimizer([*params.values()], **hyper), self.variants, bound)
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"torch's {self.call.subject} refuses {hyper}: {error}") from None

        @torch_side(self.device)
        def expected(step: Step) -> Expectations:
            index = stepper.steps
            for (name, p), g in zip(params.items(), example.batches[index]):
                if step.before:  # in lockstep; a recording goes on from torch's own
                    bound.forget(p.copy_(to_torch(step.before[name], self.device)))
                p.grad = to_torch(g, self.device)
            before = {name: p.clone() for name, p in params.items()}
            if example.rates and variants.FIXED_RATE not in self.variants:
                stepper.optimizer.param_groups[0]["lr"] = example.rates[index]
            stepper.step()
            moves = {
                k: bound.track(p - before[k], bound.error(p).clone()) for k, p in params.items()
            }
            return read_expected(bound, {Key("update", k): move for k, move in moves.items()})

        return Reference(expected)

    def conventions(self, failure: Attempt) -> Iterable[Variant]:
        fixed = {*self.passed, *self.call.details["hyper"]}
        fixed |= {"beta1", "beta2"} if "betas" in fixed else set()
        return [c for c in self.catalogue if c.name not in fixed and failure.failing]

    def explanations(self, evidence: Evidence) -> Iterator[Explanation]:
        return causes.explanations(evidence, family_of(self.optimizer), self.passed)

    def spelt(self, example: Example, steps: int | None = None) -> dict[str, Any]:
        spelt = {"params": [*example.inputs.values()], "grads": example.batches[:steps]}
        spelt |= {name: example.options[name] for name in self.varied}
        spelt |= {"view": example.view} if example.view else {}
        return spelt | ({"rates": example.rates[:steps]} if example.rates else {})

    def describe(self, attempt: Attempt, survey: Survey, report: Report) -> dict[str, Any] | None:
        spelt = self.spelt(attempt.example, steps := report.step or 1)
        brief = {k: v for k, v in spelt.items() if steps < 20 or k not in ("grads", "rates")}
        report.example = {name: show(value) for name, value in brief.items()}
        return spelt if steps * attempt.example.size <= MOST_SPELT_OUT else None

    def notes(self, passed: bool) -> Iterator[str]:
        keywords = declared(self.call.functions["make"], 1)
        if unvaried := untried(keywords, self.passed, self.spellings):
            yield f"not varied, as torch has no such name: {', '.join(unvaried)}."
        for name in self.varied if passed else ():
            yours, torchs = (
                keywords.get(
                    self.spellings.get(name, [name])[0] if name != "betas" else name,
                    Parameter.empty,
                ),
                self.defaults[name],
            )
            if yours not in (Parameter.empty, torchs):
                yield f"your default {name} is {yours}, and torch's is {torchs}."

    def recordable(self) -> list[Example]:
        short = ({**c, "shapes": examples.SHAPES[3]} for c in self.corners[:-1] or [{}])
        return list(map(self.example, completed(self, short)))

    def worth_storing(self, planned: Sequence[Choices]) -> Sequence[Choices]:
        alike, long = self.corners[-2:]
        return [alike, *planned, {**long, "shapes": examples.SHAPES[2], "steps": RECORDED_STEPS}]

    def unconstrained(self, example: Example) -> list[str]:
        return [*example.inputs] * example.ordinary
