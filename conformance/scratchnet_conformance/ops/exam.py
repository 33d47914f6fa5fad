"""The examination of one op."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..answers import Answer, Answers, agrees
from ..conventions import CONVENTIONS, Accepted
from ..examination import Examination
from ..report import Report
from ..request import declared
from ..search import Space, sweep
from ..trial import Draw, Trial
from ..verdict import Survey
from . import cases, fill, variants
from .candidate import Candidate, Case
from .diagnosis import diagnose
from .oracle import Oracle
from .problem import pose


def _same(one: Answer, other: Answer) -> bool:
    return agrees(one.value + one.bound / 2, other) and agrees(other.value + other.bound / 2, one)


class Exam(Examination):
    def __post_init__(self) -> None:
        self.problem = pose(self.request)
        self.example = self.request.details.get("example")
        self._space = cases.space_of(self.problem)
        self._accept(self.request.accepted)

    def _accept(self, accepted: Accepted) -> None:
        self.accepted, row = accepted, self.problem.row
        self.in_force = {name: value for name, value in accepted.items() if name in row.conventions}
        twin = variants.variant(self.problem.name, row.twin, self.in_force)
        self.oracle = Oracle(twin, self.problem.outputs, self.request.dtype, self.device)
        promotion = {name: None for name in accepted if name == "float64_promotion"}
        self.candidate = Candidate(self.request, self.in_force | promotion)

    def under(self, accepted: Accepted) -> "Exam":
        other = super().under(accepted)
        other._accept(accepted)
        return other

    @property
    def space(self) -> Space:
        return self._space

    @property
    def count(self) -> int:
        return 1 if self.example else self.request.profile.op_examples

    def swept(self) -> Iterator[Draw]:
        yield from super().swept()
        extra = [] if self.example else cases.deliberate_draws(self.problem)
        draws = sweep(self.space, len(extra), (self.request.seed, 1))
        yield from (draw | chosen for draw, chosen in zip(draws, extra))

    def case(self, draw: Draw) -> Case:
        if self.example:
            return cases.given_case(self.problem, self.example, self.in_force, self.request.dtype)
        return cases.drawn_case(self.problem, draw, self.in_force, self.request.dtype)

    def judge(self, case: Case, draw: Draw) -> Trial:
        answers = self.oracle.answers(case)
        trial = self.candidate.trial(case, answers, lambda: self.oracle.lenient(case))
        trial.draw = draw
        if self.device.type == "cuda" and self.request.dtype != "float64":
            trial.torch_side_off = self.oracle.own_error(case, answers)
        return trial

    def trial(self, draw: Draw) -> Trial:
        return self.judge(self.case(draw), draw)

    def clearest(self, survey: Survey) -> Trial:
        # At sizes of 1 or 2 a sum, a mean and a half coincide.
        roomy = self.trial(survey.telling.draw | cases.roomy(self.problem))
        return roomy if roomy.progress <= survey.telling.progress else survey.telling

    def conventions(self, trial: Trial) -> list[str]:
        problem = self.problem
        names = [name for name in problem.row.conventions if name not in problem.passed]
        if self.example:  # one example cannot tell a constant from a fault
            return []
        if not self.accepted.keys() & set(variants.GUARD_NAMES):
            names = [name for name in names if name != "differentiated_guard"]
        return [name for name in names if not (CONVENTIONS[name].span and name in problem.pinned)]

    def explain(self, survey: Survey, report: Report) -> None:
        diagnose(self, survey, report)

    def unvaried(self) -> list[str]:
        keywords = declared(self.request.functions["forward"], len(self.problem.inputs))
        numbers = [name for name, default in keywords.items() if isinstance(default, (int, float))]
        return [name for name in numbers if name not in self.problem.passed]

    def _repeats_its_mask(self) -> bool:
        """Only a note, since an adapter may well fix the seed."""
        draw = next(self.swept()) | cases.roomy(self.problem, False) | {"size n": 60, "size f": 60}
        first, second = (self.trial(draw).last for _ in range(2))
        outputs = [moment.yours["output"] for moment in (first, second) if moment]
        return (
            outputs[0].size > 100
            and not outputs[0].all()
            and np.array_equal(outputs[0], outputs[1])
        )

    def afterthoughts(self) -> list[str]:
        problem, notes = self.problem, []
        keywords = declared(self.request.functions["forward"], len(problem.inputs))
        for name in problem.varied:
            yours, torchs = keywords[name], problem.row.options.get(name, [None])[0]
            if isinstance(yours, float) and isinstance(torchs, float) and yours != torchs:
                notes.append(f"your default {name} is {yours}, and torch's is {torchs}.")
        if problem.name and not self.example and self._truncates_integers():
            notes.append(
                "given an array of integers, your code truncates its results. If it can meet "
                "them, check it with a signature such as shapes='integer(n,f)'."
            )
        if problem.name == "dropout" and not self.example and self._repeats_its_mask():
            notes.append("two calls drew the same mask; in training each must draw a new one.")
        return notes

    def _truncates_integers(self) -> bool:
        """Only a note: keeping the input's dtype is right for the floats that torch demands."""
        draw = next(sweep(self.space, 1, self.request.seed, regime="whole numbers", stretch=None))
        case, first = self.case(draw), self.problem.inputs[0]
        if first.kind != "real" or self.in_force:
            return False
        trial = self.judge(replace(case, integers=[first.name]), draw)
        return bool(trial.moments) and not trial.breakage

    def _answered(self, case: Case) -> dict[str, Any]:
        answers: Answers = self.oracle.answers(case)
        wider, tied = self.oracle.lenient(case)
        kinked = {name: a for name, a in wider.items() if not _same(a, answers[name])}
        kinked |= {k: a for k, a in wider.items() if np.isnan(a.value).any()}
        record = {"case": case, "answers": answers, "lenient": kinked, "tied": tied}
        return record | {"conventions": list(self.candidate.accepted)}

    def record(self) -> list[Any]:
        count = 1 if self.example else len(fill.REGIMES)
        draws = list(sweep(self.space, count, self.request.seed, stretch=None))
        return [self._answered(self.case(draw)) for draw in draws]

    def answers_today(self, recorded: Any) -> Any:
        return self._answered(recorded["case"])
