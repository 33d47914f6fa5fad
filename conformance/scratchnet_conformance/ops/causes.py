"""Tries explanations for one wrong tensor, and keeps one only if it fits fresh examples."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from scratchnet.errors import InputError
from scratchnet.ops import Array

from ..answers import Answer, agrees, shares
from ..bound import NoRule
from ..factors import ENOUGH, Sample, clipping_cause, factor_cause, single_precision_cause
from ..report import Cause
from ..search import sweep
from ..trial import Draw, Trial
from ..verdict import ordinary
from . import cases
from .candidate import Candidate, Case
from .chain import chain_slips
from .fill import KINKS
from .slips import Slip, Slips

if TYPE_CHECKING:
    from .exam import Exam

FRESH = 15  # examples of each sort: like the failures, and at large
LARGE = 50_000  # elements; fewer fresh examples are drawn from there on
# A slip that makes no sense for an op shows as one of these, and is passed over.
INAPPLICABLE = (
    InputError,
    NoRule,
    ArithmeticError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _suspects(case: Case, problem_axes: dict[str, int]) -> dict[tuple[str, str], float]:
    first = next(iter(case.inputs.values()))
    sizes: dict[str, float] = {"the batch size": len(first) if first.ndim else 1}
    sizes |= {"the width": first.shape[-1] if first.ndim else 1, "the element count": first.size}
    sizes |= {f"the size {axis}": size for axis, size in problem_axes.items()}
    sizes["the output's element count"] = case.upstream[0].size
    sizes["the output's height × width"] = math.prod(case.upstream[0].shape[-2:])
    if isinstance(kernel := case.options.get("kernel_size"), int):
        sizes |= {"the kernel's side": kernel, "the kernel's area": kernel**2}
    sizes |= {f"√({name})": math.sqrt(size) for name, size in sizes.items()}
    suspects = {("size-factor", name): size for name, size in sizes.items()}
    numbers = {k: v for k, v in case.options.items() if isinstance(v, float)}
    for name, value in numbers.items():
        ratios = {name: value, f"1 - {name}": 1 - value}
        ratios[f"{name} / (1 - {name})"] = value / (1 - value) if value != 1 else 0.0
        suspects |= {("option", text): ratio for text, ratio in ratios.items()}
    return suspects


class Inquiry:
    def __init__(self, exam: "Exam", trial: Trial, failures: list[Trial]) -> None:
        self.exam, self.trial, self.name = exam, trial, trial.culprit or ""
        alike = [t for t in failures if ordinary(t) == ordinary(trial)]
        alike = [t for t in alike if t.culprit == trial.culprit] or [trial]
        seed = exam.request.seed, 2
        self.count = count = FRESH if trial.case.size < LARGE else ENOUGH
        self.near = self._reseeded([t.draw for t in alike], 2 * count)
        at_large = sweep(exam.space, count, seed, regime=trial.draw["regime"], stretch=None)
        self.fresh = self.near + [exam.trial(draw) for draw in at_large]
        self.slips = Slips(exam.problem, exam.oracle, self.name)

    def _reseeded(self, draws: list[Draw], count: int) -> list[Trial]:
        turns = enumerate(islice(cycle(draws), count), 1000)
        return [self.exam.trial(draw | {"seed": draw["seed"] + turn}) for turn, draw in turns]

    def _seen(self, trials: Iterable[Trial]) -> list[tuple[Trial, Sample]]:
        seen = []
        for trial in trials:
            if trial.last and self.name in trial.last.yours:
                axes = cases.sizes_of(self.exam.problem, trial.draw)
                pair = trial.last.yours[self.name], trial.last.answers[self.name]
                seen.append((trial, Sample(*pair, _suspects(trial.case, axes))))
        return seen

    def _pair(self, trial: Trial) -> tuple[Array, Answer]:
        return trial.moments[0].yours[self.name], trial.moments[0].answers[self.name]

    def _wrong(self) -> list[Trial]:
        return [t for t in self.fresh if t.failed and t.culprit == self.trial.culprit]

    def _first_fit(self, slips: Iterable[Slip], trials: Iterable[Trial]) -> Cause | None:
        seen = sorted(self._seen(trials), key=lambda pair: agrees(*pair[1][:2]))

        def fits(slip: Slip) -> int:
            tried = telling = 0
            for trial, sample in seen:
                wrong = not agrees(sample.yours, sample.answer)
                try:
                    predicted = slip.predict(trial.case)
                except INAPPLICABLE:
                    if wrong:
                        return 0
                    continue
                if not agrees(sample.yours, predicted):
                    return 0
                tried += 1
                # A prediction so loose that it also covers the right value tells nothing.
                telling += wrong and not agrees(sample.answer.value, predicted)
            return tried if telling >= ENOUGH else 0

        with suppress(*INAPPLICABLE):
            for slip in slips:
                if count := fits(slip):
                    return Cause(slip.kind, slip.text, count)
        return None

    def _cured(self, kind: str, text: str, cure: Callable[[Trial], bool]) -> Cause | None:
        """An explanation by intervention: one change makes every fresh failure pass."""
        with suppress(*INAPPLICABLE):
            if len(wrong := self._wrong()) >= ENOUGH and all(map(cure, wrong)):
                return Cause(kind, text, len(wrong))
        return None

    def _right(self, trial: Trial) -> bool:
        if not self.name:
            return not trial.breakage
        outcome = trial.last.outcomes.get(self.name) if trial.last else None
        return outcome is not None and not outcome.wrong

    def _passes(self, case: Case) -> bool:
        return self._right(self.exam.judge(case, {}))

    def memory_order(self) -> Cause | None:
        return self._cured(
            "memory-order",
            "the code assumes C-contiguous memory: the same numbers pass once copied",
            lambda t: bool(t.case.view) and self._passes(replace(t.case, view="")),
        )

    def integers(self) -> Cause | None:
        return self._cured(
            "integer",
            "results take the dtype of an integer input: the same numbers pass as floats",
            lambda t: bool(t.case.integers) and self._passes(replace(t.case, integers=[])),
        )

    def squeezed(self) -> Cause | None:
        def same_numbers(trial: Trial) -> bool:
            yours, answer = self._pair(trial)
            alike = yours.squeeze().shape == answer.value.squeeze().shape
            return alike and agrees(yours.reshape(answer.value.shape), answer)

        text = "the numbers are right, but an axis of length 1 is dropped or added"
        return self._cured("shape", text, same_numbers)

    def mask(self) -> Cause | None:
        def passed_or_blocked(trial: Trial) -> bool:
            (yours, answer), g = self._pair(trial), trial.case.upstream[0]
            if g.shape != yours.shape:
                return False
            swapped = ((yours == 0) & (answer.value == g)) | ((yours == g) & (answer.value == 0))
            return bool(swapped[shares(yours, answer) > 1].all())

        text = "a wrong mask: the gradient is passed on or blocked in the wrong places"
        return self._cured("mask", text, passed_or_blocked) if self.slips.backward else None

    def slope(self) -> Cause | None:
        def scales_with_upstream(trial: Trial) -> bool:
            (yours, answer), g = self._pair(trial), trial.case.upstream[0]
            factors = np.resize([2.0, -0.5, 4.0], g.shape).astype(g.dtype)  # exact in binary
            other = self.exam.judge(replace(trial.case, upstream=[g * factors]), {}).last
            expected = replace(answer, value=yours * factors, bound=4 * answer.bound)
            return other is not None and agrees(other.yours[self.name], expected)

        if not (self.exam.problem.row.elementwise and self.slips.backward and ordinary(self.trial)):
            return None
        text = "the chain rule is applied properly, but the formula for the derivative is wrong"
        return self._cured("wrong-function", text, scales_with_upstream)

    def unreduced(self) -> Cause | None:
        def sums_to_it(trial: Trial) -> bool:
            yours, answer = self._pair(trial)
            extra = yours.ndim - answer.value.ndim
            spread = [extra + i for i, size in enumerate(answer.value.shape) if size == 1]
            if extra < 0 or yours.size <= answer.value.size:
                return yours.shape != answer.value.shape and extra >= 0
            total = yours.sum((*range(extra), *spread))
            return total.size == answer.value.size and agrees(
                total.reshape(answer.value.shape), answer
            )

        text = f"{self.name} is not summed over the axis along which its input was shared"
        return self._cured("shape", text, sums_to_it) if self.slips.backward else None

    def transposed_when_square(self) -> Cause | None:
        """With equal sizes a missing transpose runs, and shows what it computes."""
        trials = self._reseeded(
            [self.trial.draw | cases.roomy(self.exam.problem, False)], FRESH // 2
        )
        if not trials[0].culprit or trials[0].breakage:
            return None
        inquiry, case = Inquiry(self.exam, trials[0], trials), trials[0].case
        slips = chain(inquiry.slips.transposes(case), chain_slips(inquiry.slips, case))
        return inquiry._first_fit((s for s in slips if s.kind in ("transpose", "swapped")), trials)

    def known_slip(self) -> Cause | None:
        return self._first_fit(self.slips.specific(self.trial.case), self.fresh)

    def factor(self) -> Cause | None:
        seen = self._seen(self.fresh)
        if cause := factor_cause(self.name, [sample for _, sample in seen]):
            return cause
        # Options such as reduction switch between branches, of which only one may be wrong.
        options = self.trial.case.options
        fixed = {k: options[k] for k in self.exam.problem.varied if type(options[k]) in (str, bool)}
        if not fixed:
            return None
        draws = [t.draw | {k: self.trial.draw[k] for k in fixed} for t in self.fresh]
        cause = factor_cause(self.name, [s for _, s in self._seen(map(self.exam.trial, draws))])
        when = ", ".join(f"{name}={value!r}" for name, value in fixed.items())
        return cause and replace(cause, text=f"with {when}, {cause.text}")

    def clipping(self) -> Cause | None:
        cause = self._first_fit(self.slips.clips(self.trial.case), self.fresh)
        return cause or clipping_cause(self.name, [sample for _, sample in self._seen(self.fresh)])

    def chain_rule(self) -> Cause | None:
        """Tried at one choice of sizes, so that torch's graph is the same each time."""
        roomy, stretch = cases.roomy(self.exam.problem), self.trial.draw["stretch"]
        long = [roomy | {"stretch": stretch}] if stretch else []  # it may show only there
        for choices in (
            roomy,
            cases.roomy(self.exam.problem, False),
            *long,
        ):
            trials = self._reseeded([self.trial.draw | choices], max(self.count // 2, ENOUGH))
            slips = chain_slips(self.slips, trials[0].case) if trials[0].failed else ()
            if cause := self._first_fit(slips, trials):
                return cause
        return None

    def repeated_indices(self) -> Cause | None:
        def one_share_of_several(trial: Trial) -> bool:
            (yours, answer), g = self._pair(trial), trial.case.upstream[0]
            wrong = shares(yours, answer) > 1
            summed = ~np.isin(answer.value[wrong], np.append(g, 0))
            return bool(np.isin(yours[wrong], g).all() and summed.all())

        text = "a place that is used twice gets one share of the gradient: use np.add.at or +="
        cause = self._cured("repeated-indices", text, one_share_of_several)
        return cause if self.slips.backward else None

    def kink(self) -> Cause | None:
        ties: list[bool] = []

        def at_kinks_only(trial: Trial) -> bool:
            wider, tied = self.exam.oracle.lenient(trial.case)
            ties.append(bool(tied))
            yours, strict = self._pair(trial)
            kinked = wider[self.name].bound > 1e3 * strict.bound
            return yours.shape == kinked.shape and bool(kinked[shares(yours, strict) > 1].all())

        if self.trial.draw["regime"] not in KINKS or not self.slips.backward:
            return None
        text = "exactly at the kink the gradient is not between the two slopes"
        cause = self._cured("kink", text, at_kinks_only)
        if cause and all(ties):
            return Cause(
                "ties", "tied maxima do not share the gradient: its total is off", cause.fits
            )
        return cause

    def _in_higher_precision(self, trial: Trial) -> bool:
        wider = "longdouble" if self.exam.request.dtype == "float64" else "float64"

        def widen(array: Any) -> Any:
            real = isinstance(array, np.ndarray) and array.dtype.kind == "f"
            return array.astype(wider) if real else array

        case: Case = trial.case
        case = replace(
            case,
            inputs={name: widen(array) for name, array in case.inputs.items()},
            options={name: widen(value) for name, value in case.options.items()},
            upstream=list(map(widen, case.upstream)),
        )
        candidate: Candidate = self.exam.candidate
        return self._right(candidate.trial(case, trial.moments[0].answers, lambda: None))

    def _not_finite(self, trial: Trial) -> bool:
        yours, answer = self._pair(trial)
        return bool((~np.isfinite(yours) & np.isfinite(answer.value)).any())

    def overflow(self) -> Cause | None:
        if ordinary(self.trial) or not any(map(self._not_finite, self._wrong())):
            return None
        text = f"{self.name} is NaN or infinite at extremes: an overflow, a log of 0 or 0 / 0"
        return self._cured(
            "overflow", text, lambda t: self._not_finite(t) or self._in_higher_precision(t)
        )

    def precision(self) -> Cause | None:
        text = "lost precision, such as cancellation: the same code is right in a wider float type"
        if cause := self._cured("lost-precision", text, self._in_higher_precision):
            return cause
        if not ordinary(self.trial) or self.exam.request.dtype != "float64":
            return None
        return single_precision_cause([sample for _, sample in self._seen(self.fresh)])

    def option(self) -> Cause | None:
        for name in self.exam.problem.varied:
            default = self.exam.space[name][0]

            def by_default(trial: Trial, name: str = name, default: Any = default) -> bool:
                return self._right(self.exam.trial(trial.draw | {name: default}))

            text = f"{name} is mishandled: every failure passes once {name} is at its default"
            if cause := self._cured("option", text, by_default):
                return cause
        return None

    def cause(self) -> Cause | None:
        attempts = [self.memory_order, self.integers]
        first = self.trial.moments[0] if self.trial.moments else None
        if first is None:
            attempts += [self.transposed_when_square]
        elif first.yours[self.name].shape != first.answers[self.name].value.shape:
            attempts += [
                self.squeezed,
                self.unreduced,
                self.known_slip,
                self.transposed_when_square,
            ]
        else:
            attempts += [self.known_slip, self.factor, self.kink, self.repeated_indices]
            attempts += [self.mask, self.overflow, self.clipping, self.chain_rule, self.precision]
        return next(
            filter(None, (attempt() for attempt in [*attempts, self.option, self.slope])), None
        )
