"""Which explanations to try for a failure of an optimiser, the most specific first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..core.candidate import Step
from ..core.example import Example
from ..core.report import Cause
from ..core.variant import options_of
from ..engine.attempt import Attempt
from ..explain import factors, noise
from ..explain.diagnosis import Evidence, Explanation, Symptom
from . import variants
from .examples import SHAPES, Hyper


def _quantities(example: Example, step: Step) -> factors.Quantities:
    lr = 0.0 if example.rates else example.options.get("lr", 0.0)
    return {("option", "lr"): lr, ("size-factor", "the number of tensors"): len(example.inputs)}


def _without_zeros(example: Example) -> Example:
    steps = [[g if g is None else g + (g == 0) for g in grads] for grads in example.batches]
    return replace(example, batches=steps)


def _never_moves(evidence: Evidence) -> Cause | None:
    samples = factors.samples_of(evidence)
    text = "the parameters never change: update them in place, or return the new ones"
    still = samples and not any(sample.yours.any() for sample in samples)
    return Cause("missing-term", text, len(samples)) if still else None


def explanations(evidence: Evidence, family: str, passed: list[str]) -> Iterator[Explanation]:
    def cured_by(change: Hyper, attempt: Attempt) -> bool:
        hyper = attempt.example.options | change
        hyper |= {"nesterov": False} if "momentum" in change and "nesterov" in hyper else {}
        return evidence.cured(replace(attempt.example, options=hyper))

    def without_average(place: int, attempt: Attempt) -> bool:
        betas = [beta * (i != place) for i, beta in enumerate(attempt.example.options["betas"])]
        return cured_by({"betas": tuple(betas)}, attempt)

    def when_small(attempt: Attempt) -> bool:
        small = {**attempt.example.choices, "shapes": SHAPES[4]}
        return evidence.cured(evidence.check.example(small))

    text = "the code assumes C-contiguous gradients: the same numbers pass once copied"
    yield Symptom(
        "memory-order",
        text,
        lambda a: a.example.view and evidence.cured(replace(a.example, view="")),
    )
    yield from variants.bugs_of(family, {}, int(evidence.failure.progress[0]) - 1)
    yield from (_never_moves, partial(factors.factor, quantities=_quantities))
    yield from (factors.clipping, *noise.NARROWER_TYPES)
    text = "gradients that are exactly zero are mishandled: with others there all is right"
    yield Symptom("zeros", text, lambda a: evidence.cured(_without_zeros(a.example)))
    if evidence.smallest.example.size > 100:
        text = "large tensors are mishandled, as at a block's edge: small ones pass"
        yield Symptom("block", text, when_small)
    for off in (v for v in variants.NEVER_APPLIED if v.option in {*passed} - {"eps"}):
        kind = off.cause if off.cause in ("decay", "momentum") else "option"
        text = f"{off.option} is mishandled: every failure passes with {off.option}={off.value}"
        yield Symptom(kind, text, partial(cured_by, options_of([off])))
    if "lr" in passed:
        text = "lr is mishandled: every failure passes with lr=1"
        yield Symptom("option", text, lambda a: not a.example.rates and cured_by({"lr": 1.0}, a))
    for place, what in enumerate(("gradients", "squares") if "betas" in passed else ()):
        text = (
            f"the average of the {what} is mishandled: every failure passes with beta{place + 1}=0"
        )
        yield Symptom("momentum", text, partial(without_average, place))
