"""Looks for the conventions under which failing code passes, or at least gets further."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations, pairwise

import numpy as np

from .answers import shares
from .conventions import CONVENTIONS, Accepted, compatible
from .examination import Examination
from .trial import Trial
from .verdict import Survey, ordinary

MOST_AT_ONCE = 4
BEAM = 3
ROUNDS = 4
MACHINE_EPS = [float(np.finfo(dtype).eps) for dtype in ("float32", "float64")]


def solve(residual: Callable[[float], float], span: tuple[float, float]) -> Iterator[float]:
    """Numbers at which `residual` crosses zero, the shortest spellings first."""
    decades = math.log10(span[1] / span[0])
    grid = np.geomspace(*span, min(max(math.ceil(decades), 4), 10)).tolist()
    grid = sorted({*grid, *(x for x in (0.9, 0.99, 0.999999) if span[0] < x < span[1])})
    for (low, at_low), (high, at_high) in pairwise((x, residual(x)) for x in grid):
        if not at_low * np.sign(at_high) <= 0:
            continue
        tried = set()
        for digits in range(1, 9):
            for _ in range(4 if digits > 1 else 9):
                middle = math.sqrt(low * high)
                if np.sign(residual(middle)) == np.sign(at_low):
                    low = middle
                else:
                    high = middle
            guesses = [float(f"{low:.{digits}g}")]
            guesses += [eps for eps in MACHINE_EPS if digits == 2 and abs(eps / low - 1) < 0.1]
            yield from (g for g in guesses if g not in tried and span[0] <= g <= span[1])
            tried.update(guesses)


def _fit(exam: Examination, trial: Trial, name: str) -> Accepted | None:
    """The number that makes the first wrong tensor right."""
    first, tensor = trial.moments[0], trial.moments[0].wrong[0]
    index = shares(first.yours[tensor], first.answers[tensor]).argmax()
    span = CONVENTIONS[name].span
    assert span is not None

    def residual(value: float) -> float:
        other = exam.under(exam.accepted | {name: value})
        last = other.trial(trial.draw | {"stop": first.step}).last
        if last is None or tensor not in last.yours:
            return math.nan
        return float((last.yours[tensor] - last.answers[tensor].value).flat[index])

    if math.isfinite(trial.distance):
        for value in solve(residual, span):
            accepted = exam.accepted | {name: value}
            if exam.under(accepted).retry(trial).progress > trial.progress:
                return accepted
    return None


def _advances(exam: Examination, trial: Trial) -> Iterator[Accepted]:
    """Each way of accepting more that takes this trial past its point of failure."""
    if not trial.moments and not trial.breakage:
        yield exam.accepted | {"float64_promotion": None}
        return
    names = [name for name in exam.conventions(trial) if compatible([*exam.accepted, name])]
    flags = [name for name in names if CONVENTIONS[name].span is None]
    tried = [(exam.accepted, trial)]
    for size in range(1, MOST_AT_ONCE + 1):
        for combination in filter(compatible, combinations(flags, size)):
            accepted = exam.accepted | dict.fromkeys(combination)
            tried.append((accepted, exam.under(accepted).retry(trial)))
        if not all(result.failed for _, result in tried):
            break
    tried.sort(key=lambda pair: ([-part for part in pair[1].progress], round(pair[1].distance, 12)))
    yield from (accepted for accepted, result in tried[:BEAM] if result.progress > trial.progress)
    nearest = [pair for pair in tried[:BEAM] if pair[0] is not exam.accepted]
    for accepted, result in [(exam.accepted, trial), *nearest]:
        if result.progress != trial.progress and math.isfinite(trial.distance):
            continue
        for name in names:
            usable = name not in flags and result.moments and compatible([*accepted, name])
            if usable and (fitted := _fit(exam.under(accepted), result, name)):
                yield fitted


def _flaws(survey: Survey) -> tuple[int, int, int]:
    """Smaller is better: wrong outputs on ordinary inputs, then anything else, then anything."""
    plain = [trial for trial in survey.failures if ordinary(trial)]
    forward = sum(trial.progress[1] <= 0 and trial.progress[0] <= 1 for trial in plain)
    wrong = {name for trial in plain for moment in trial.moments[:1] for name in moment.wrong}
    return bool(forward), len(wrong) + 99 * any(t.breakage for t in plain), bool(survey.failures)


def negotiate(exam: Examination, survey: Survey) -> tuple[Examination, Survey]:
    """The best reading of the code: one that passes, else one under which the forward is right."""
    best, seen = (exam, survey), {frozenset(exam.accepted.items())}
    budget = 3 * BEAM

    def explore(current: Examination, found: Survey, rounds: int) -> bool:
        nonlocal best, budget
        for accepted in _advances(current, current.clearest(found)):
            if (key := frozenset(accepted.items())) in seen:
                continue
            seen.add(key)
            if (budget := budget - 1) < 0:
                return False
            other = current.under(accepted)
            result = other.survey()
            if not result.failures or (not _flaws(result)[0] and _flaws(result) < _flaws(best[1])):
                best = other, result
            if not result.failures or (rounds > 1 and explore(other, result, rounds - 1)):
                return True
        return False

    if explore(exam, survey, ROUNDS):
        for name in [name for name in best[0].accepted if name not in exam.accepted][:-1]:
            fewer = exam.under({k: v for k, v in best[0].accepted.items() if k != name})
            if not fewer.first_failure() and not (result := fewer.survey()).failures:
                best = fewer, result
    return best
