"""Looks for the conventions under which failing code passes, or at least gets further."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, pairwise, product

import numpy as np

from scratchnet.plumbing.errors import InputError

from ..core.expected import agrees, shares
from ..core.precision import FULL, PRECISIONS
from ..core.variant import Variant, compatible
from ..engine.attempt import Attempt
from ..engine.survey import Survey, survey
from .live import LiveCheck

MOST_AT_ONCE = 4
BEAM = 3
ROUNDS = 4
TELLING = 8  # failures, of which a convention must account for one
DECAYS = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
MACHINE_EPS = [PRECISIONS[name].eps for name in FULL]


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
            guesses = [eps for eps in MACHINE_EPS if abs(eps / low - 1) < 0.1]
            guesses += [float(f"{low:.{digits}g}")]
            yield from (g for g in guesses if g not in tried and span[0] <= g <= span[1])
            tried.update(guesses)


def _retried(check: LiveCheck, failure: Attempt, beyond: int = 2) -> Attempt:
    """The same choices, stopped soon after the point where they failed."""
    step = int(failure.progress[0])
    example = check.example(failure.example.choices)
    return check.attempt(example, stop=step and step + beyond, evidence=0)


def _far_closer(again: Attempt, failure: Attempt) -> bool:
    """What is left may be down to another constant, with a far smaller effect."""
    return again.progress == failure.progress and again.distance < failure.distance / 1000


def _both(check: LiveCheck, failure: Attempt, conventions: list[Variant]) -> Iterator[LiveCheck]:
    """Two rates of decay that first show in the same step, at their usual values."""
    rates = [c for c in conventions if c.span and c.span[0] < 0.5 < DECAYS[-1] <= c.span[1] < 1]
    for pair in combinations(rates, 2) if math.isfinite(failure.distance) else ():
        for values in product(DECAYS, repeat=2):
            other = check.under(*map(Variant.at, pair, values))
            again = _retried(other, failure, 0)
            if again.progress > failure.progress or _far_closer(again, failure):
                yield other


def _fitted(check: LiveCheck, failure: Attempt, convention: Variant) -> LiveCheck | None:
    """Under the number that makes the first wrong tensor right."""
    if not (convention.span and (key := failure.culprit) and math.isfinite(failure.distance)):
        return None
    index, step = shares(*failure.pair).argmax(), failure.failing[0].step.number

    def residual(value: float) -> float:
        other = check.under(convention.at(value))
        try:
            last = other.attempt(other.example(failure.example.choices), stop=step).last
        except InputError:  # torch takes no such number
            return math.nan
        if last is None or key not in last.outcomes:
            return math.nan
        return float((last.step.results[key] - last.expected[key].value).flat[index])

    value = None
    for guess in solve(residual, convention.span):
        again = _retried(check.under(convention.at(guess)), failure)
        if again.progress > failure.progress:
            value = guess
            break
        if not value and guess == float(f"{guess:.3g}") and _far_closer(again, failure):
            value = guess
    # If a far smaller one does as well, the numbers do not show that there is any.
    shown = value and not abs(residual(value / 1000)) <= failure.pair[1].bound.flat[index]
    return check.under(convention.at(value)) if shown else None


def _advances(check: LiveCheck, failure: Attempt) -> Iterator[LiveCheck]:
    """Each way of accepting more that takes this attempt past its point of failure."""
    if not failure.failing and not failure.breakage:
        yield check.under(*failure.needs)
        return
    conventions = [] if check.literal else list(check.conventions(failure))
    conventions = [c for c in conventions if compatible([*check.variants, c])]
    flags, tried = [c for c in conventions if not c.span], [(check, failure)]
    for size in range(1, MOST_AT_ONCE + 1):
        for combination in filter(compatible, combinations(flags, size)):
            tried.append((other := check.under(*combination), _retried(other, failure)))
        if not all(attempt.failed for _, attempt in tried):
            break
    tried.sort(key=lambda pair: ([-p for p in pair[1].progress], round(pair[1].distance, 12)))
    yield from (other for other, attempt in tried[:BEAM] if attempt.progress > failure.progress)
    for other, attempt in [(check, failure), *(p for p in tried[:BEAM] if p[0] is not check)]:
        if attempt.progress == failure.progress or not math.isfinite(failure.distance):
            usable = (c for c in conventions if compatible([*other.variants, c]))
            yield from filter(None, (_fitted(other, attempt, c) for c in usable))
    yield from _both(check, failure, conventions)


def _flaws(found: Survey) -> tuple[int, int, int]:
    """Smaller is better: wrong outputs on ordinary inputs, then anything else, then anything."""
    plain = [failure for failure in found.failures if failure.ordinary]
    forward = any(failure.progress[1] <= 0 and failure.progress[0] <= 1 for failure in plain)
    wrong = {key for failure in plain for key in failure.wrong}
    return forward, len(wrong) + 99 * any(f.broke for f in plain), bool(found.failures)


def _explains(check: LiveCheck, other: LiveCheck, found: Survey) -> bool:
    """A number must change what torch gives where the code failed, not just loosen the bound."""
    for failure in sorted(found.failures, key=lambda failure: -failure.distance)[:TELLING]:
        step = int(failure.progress[0]) or None
        then, now = (c.attempt(c.example(failure.choices), stop=step).last for c in (check, other))
        if not (then and now and then.wrong):
            return True
        for key in then.wrong:
            same = np.array_equal(then.step.results[key], now.step.results.get(key, ()), True)
            if not (same and agrees(then.expected[key].value, now.expected[key])):
                return True
    return False


def best_reading(check: LiveCheck, found: Survey) -> tuple[LiveCheck, Survey]:
    """The conventions under which the code passes, else those under which its forward is right."""
    best, seen = (check, found), set()

    def explore(current: LiveCheck, failure: Attempt, rounds: int) -> bool:
        nonlocal best
        for other in _advances(current, current.roomy(failure)):
            if (names := frozenset(map(str, other.variants))) in seen:
                continue
            seen.add(names)
            if len(seen) > 3 * BEAM:
                return False
            result = survey(other)
            if not _flaws(result)[0] and _flaws(result) < _flaws(best[1]):
                best = other, result
            if not result.clearest or (rounds > 1 and explore(other, result.clearest, rounds - 1)):
                return True
        return False

    # No convention shows on long axes alone, though one may hide a fault there.
    short = any(not failure.choices.get("stretch") for failure in found.failures)
    if found.clearest and short and explore(check, found.clearest, ROUNDS):
        added = [variant for variant in best[0].variants if variant not in check.variants]
        for spare in added if added[1:] else ():
            fewer = replace(check, variants=tuple(v for v in best[0].variants if v != spare))
            if not (result := survey(fewer, widely=False)).failures:
                best = fewer, result
    numbers = any(v.span and v not in check.variants for v in best[0].variants)
    return (check, found) if numbers and not _explains(check, best[0], found) else best
