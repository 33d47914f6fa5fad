"""Decisions that rounding could turn, such as a ReLU at its kink, and whether the code's did.

One turned unit moves gradients far more than rounding does, so allowing for every such unit would
hide real faults. Code is held to torch's decisions first. If it misses them, the few units that
account for the gap are solved for, and it is held as strictly to the gradients that follow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
import torch

from scratchnet.ops import Array

from ...core.expected import Expectations, Expected, Key, Probed, Results, agrees
from ...core.precision import FLOAT64, Precision
from ..reading import read_results
from .probe import Course, Decision, Probe, magnification
from .spread import Run, Spread, spread_of, spreads_allowed

# Shares of an operand's reach. The first at which a decision turns says how doubtful it is.
NEARNESS = (0.0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1.0)
WITHIN_REACH = 100  # units that get a share of the false-alarm rate; the others are far off
TRIES, EXACT_TRIES = 3, 12  # random shakes of rivals. Each of several exact ones has to come up
SOLVED_FOR = (4, 16, 48, 128, 256)  # the nearest so many, in turn
SAMPLES, MARGIN = 5, 3  # random ways of turning, and the room beyond the largest effect seen
SKETCH = 512  # elements of each tensor that enter the solving
EXHAUSTIVE = 16  # up to so many, every choice of them is weighed
LIKELY = 3  # the last index of nearness at which decisions do turn in practice
# One row for each doubt: the index of its nearness, the decision, the flat place, the other way,
# and its mark.
Doubts = Array


def _doubts_of(decision: Decision, reach: torch.Tensor) -> Iterator[Array]:
    operand, generator = decision.operand, torch.Generator().manual_seed(0)
    size = operand.abs().nan_to_num_(0.0, 0.0)
    exactly = (size * (16 * FLOAT64.eps) + FLOAT64.underflow) * ((reach > 0) | decision.at_kink)
    ways = [torch.ones_like(operand)]
    if decision.ranks:
        shape = (EXACT_TRIES, *operand.shape)
        ways = [*(2 * torch.rand(shape, generator=generator) - 1).to(operand)]
    for rank, share in enumerate(NEARNESS):
        some = ways[: TRIES if share else None]
        for way in (*some, *(-way for way in some)):
            other = decision.decide(operand + way * (exactly + share * reach)).flatten()
            places = (other != decision.taken.flatten()).nonzero().flatten()
            columns = places, other[places], decision.marks.flatten()[places].float()
            found = torch.stack([column.double() for column in columns], 1).cpu().numpy()
            yield np.insert(found, 0, rank, axis=1)


def _turning(doubts: Doubts, course: Course) -> Course:
    turned = {}
    for number in np.unique(doubts[:, 1]).astype(int).tolist():
        rows = torch.from_numpy(doubts[doubts[:, 1] == number])
        rows = rows.to(course.decisions[number].operand.device)
        turned[number] = rows[:, 2].long(), rows[:, 3]
    return Course(turned)


def _copies(doubts: Doubts) -> list[Doubts]:
    """Equal numbers round alike, and so turn together. The nearest come first."""
    groups: dict[tuple[float, float], list[int]] = {}
    for row, (number, mark) in enumerate(doubts[:, [1, 4]].tolist()):
        groups.setdefault((number, mark), []).append(row)
    return [doubts[rows] for rows in groups.values()]


def _best_choice(effects: Array, gap: Array) -> Array:
    """Which columns add up nearest to the gap. Least squares cannot choose among parallel ones."""
    if (count := effects.shape[1]) > EXHAUSTIVE:
        return np.asarray(np.linalg.lstsq(effects, gap, rcond=1e-6)[0] > 0.5)
    choices = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
    basis, upper = np.linalg.qr(effects)
    return np.asarray(choices[np.linalg.norm(choices @ upper.T - gap @ basis, axis=1).argmin()] > 0)


def _fits(yours: Results, expected: Expectations) -> bool:
    return all(agrees(yours[key], expected[key]) for key in yours)


def _widened(expected: Expectations, room: dict[Key, float]) -> Expectations:
    return {k: replace(e, bound=e.bound + room[k]) if room[k] else e for k, e in expected.items()}


@dataclass(frozen=True)
class _Doubting:
    precision: Precision
    run: Run
    spread: Spread

    @cached_property
    def doubts(self) -> Doubts:
        """The nearest first."""
        probes, rows = self.spread.probes, [np.zeros((0, 5))]
        factor = spreads_allowed(probes, WITHIN_REACH) / magnification(self.precision)
        for number, decision in enumerate(self.spread.course.decisions):
            found = np.concatenate(
                [*_doubts_of(decision, (decision.squares / probes).sqrt() * factor)]
            )
            first = np.unique(found[:, 1] + 1j * found[:, 2], return_index=True)[1]
            rows.append(np.insert(found[first], 1, number, axis=1))
        doubts = np.concatenate(rows)
        return doubts[np.argsort(doubts[:, 0], kind="stable")]

    def _after(self, doubts: Doubts) -> tuple[Results, Course]:
        course = _turning(doubts, self.spread.course)
        found = read_results(self.run(Probe(self.precision, course)))
        return {key: found[key] for key in self.spread.expected}, course

    def room(self, doubts: Doubts) -> dict[Key, float]:
        """For each tensor that turning any of these could move, more than how far."""
        rng, strict = np.random.default_rng(0), self.spread.expected
        room: dict[Key, float] = dict.fromkeys(strict, 0.0)
        for share in (1, *[0.5] * min(SAMPLES, len(doubts) - 1)) if len(doubts) else ():
            for key, value in self._after(doubts[rng.random(len(doubts)) < share])[0].items():
                if not agrees(value, replace(strict[key], bound=strict[key].bound / MARGIN)):
                    moved = np.nan_to_num(np.abs(value - strict[key].value), nan=np.inf).max()
                    room[key] = max(room[key], MARGIN * float(moved))
        return room

    def _ways(self, yours: Results, groups: list[Doubts], strict: Expectations) -> Iterator[Doubts]:
        """Sets of doubts whose effects, added up, come nearest to the gap."""
        places = {
            k: np.linspace(0, y.size - 1, min(y.size, SKETCH), dtype=int) for k, y in yours.items()
        }
        sizes = {key: np.maximum(e.bound, np.median(e.bound)) for key, e in strict.items()}

        def sketch(results: Results) -> Array:
            gaps = ((results[k] - strict[k].value) / sizes[k] for k in yours)
            flat = np.concatenate([gap.take(at) for gap, at in zip(gaps, places.values())])
            return np.where(np.isfinite(flat), flat, 0.0)

        gap, exact = sketch(yours), self.doubts[self.doubts[:, 0] == 0]
        yield exact  # code may take the other side of every exact kink
        singly = [row[None] for group in groups for row in group][:EXHAUSTIVE]
        for parts in (groups, singly)[: 1 + any(len(group) > 1 for group in groups)]:
            effects: list[Array] = []
            for count in dict.fromkeys(min(count, len(parts)) for count in SOLVED_FOR if parts):
                effects += [sketch(self._after(part)[0]) for part in parts[len(effects) : count]]
                chosen = list(compress(parts, _best_choice(np.stack(effects, 1), gap)))
                yield np.concatenate([exact[:0], *chosen])
                yield np.concatenate([exact, *chosen])

    def settled(self, yours: Results) -> Expectations:
        strict, doubts = self.spread.expected, self.doubts
        if not (len(doubts) and _fits(yours, _widened(strict, self.room(doubts)))):
            return strict
        # Exact ties come by the thousand and seldom matter, so they are never solved for singly.
        groups = _copies(doubts[doubts[:, 0] > 0])
        groups, beyond = groups[: SOLVED_FOR[-1]], groups[SOLVED_FOR[-1] :]
        # Nor are copies, of which a BLAS may round only some the other way.
        split = [group for group in groups if len(group) > 1 and group[0, 0] <= LIKELY]
        room = self.room(np.concatenate([doubts[doubts[:, 0] == 0], *beyond, *split]))
        wide, fallback, seen = _widened(strict, room), None, {b""}
        for turned in self._ways(yours, groups, strict):
            if turned.tobytes() in seen:
                continue
            seen.add(turned.tobytes())
            centre, course = self._after(turned)
            # A unit that was off had no noise at all, so at first only the largest bound counts.
            rough = {k: Expected(centre[k], np.asarray(2 * e.bound.max())) for k, e in wide.items()}
            if _fits(yours, rough):
                again = spread_of(self.precision, self.run, centre, course).expected
                if _fits(yours, again):
                    return {key: replace(e, turned=True) for key, e in again.items()}
                fallback = again if _fits(yours, _widened(again, room)) else fallback
        fallback = fallback or (strict if _fits(yours, wide) else None)
        if fallback is None:
            return strict
        # What only the room lets through is neither right nor wrong.
        unsettled = {key: np.inf for key, y in yours.items() if not agrees(y, fallback[key])}
        return _widened(fallback, dict.fromkeys(fallback, 0.0) | unsettled)


def probed(precision: Precision, run: Run, torchs: Results, results: Results) -> Probed:
    """What `results` should be, under the valid decisions that suit them best.

    Without results there is room for all of those.
    """
    run(first := Probe(precision, course := Course()))
    work = first.operators / 20 + sum(value.size for value in torchs.values()) / 2000
    try:
        doubting = _Doubting(precision, run, spread_of(precision, run, torchs, course))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError:  # noise took an operand out of its domain, so the worst case stands
        return Probed({k: Expected(v, np.full(v.shape, np.inf)) for k, v in torchs.items()}, work)
    strict = doubting.spread.expected
    if not results:
        return Probed(_widened(strict, doubting.room(doubting.doubts)), work)
    yours = {k: a for k, a in results.items() if k in torchs and a.shape == torchs[k].shape}
    return Probed(strict if _fits(yours, strict) else doubting.settled(yours), work)
