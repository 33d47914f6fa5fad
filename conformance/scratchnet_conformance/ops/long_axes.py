"""Examples in which one axis crosses a usual block size, or two are long together."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import combinations

from ..core.example import Choices
from ..core.profile import Profile
from ..engine.attempt import Attempt
from ..engine.cost import PROBED, foretold
from .examples import alone, tiny
from .posing import Posed

BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
EDGES = 2 * len(BLOCKS) + 2
TOGETHER = ((33, 35), (129, 131))
# In seconds: up to the first, a block is met one under, on and one over; then only one over.
CHEAP, AFFORDABLE = 0.008, 0.08
SELDOM = 0.6  # for a few examples of torch code, or of any code in half precision
# Work inside one NumPy call is not counted. The clock stops what would take this long after all.
HOPELESS = 2.0


class LongAxes:
    def __init__(self, posed: Posed, profile: Profile, cost: Callable[[Choices], float]) -> None:
        self.posed, self.quick = posed, profile.name == "quick"
        self.scale = 20 if profile.deep else 0.25 if self.quick else 1
        base = cost(tiny(posed)) if posed.free else 0.0
        self.costs: dict[str, Callable[[int], float]] = {}
        for axis in posed.free:
            costs = [base]
            for size in PROBED[1:]:
                slow = costs[-1] - base > AFFORDABLE * self.scale
                costs.append(4 * costs[-1] if slow else cost(tiny(posed, (axis, size))))
            self.costs[axis] = foretold(costs)
        self.took: dict[tuple[str, ...], tuple[int, float]] = {}  # the last size, and its seconds
        self.reached: dict[str, int] = {}

    def affords(self, axis: str, size: int, budget: float = AFFORDABLE) -> bool:
        return self.costs[axis](size) <= budget * self.scale

    def longest(self, axis: str, limit: float = math.inf, budget: float = AFFORDABLE) -> int:
        """The first block is always crossed."""
        sizes = (
            block + 1 for block in BLOCKS if block < limit and self.affords(axis, block, budget)
        )
        return max(sizes, default=BLOCKS[0] + 1)

    def _pairs(self) -> Iterator[tuple[Choices, ...]]:
        for axes in combinations(self.posed.free, 2):
            # At worst the cheaper axis's cost is paid for each place along the other.
            least = {pair: min(self.costs[axis](pair[0]) for axis in axes) for pair in TOGETHER}
            pairs = [p for p in TOGETHER if least[p] * p[0] / 2 <= 2 * AFFORDABLE * self.scale]
            yield tuple(tiny(self.posed, *zip(axes, pair)) for pair in pairs)

    def corners(self) -> Iterator[Choices]:
        posed, pairs = self.posed, list(self._pairs())
        for block in BLOCKS:
            for axis in (axis for axis in posed.free if block < self.longest(axis)):
                cheap = self.affords(axis, block, CHEAP) and not self.quick
                for size in (block - 1, block, block + 1)[0 if cheap else 2 :]:
                    yield tiny(posed, (axis, size))
        # Just past a power of two, a window or a split can line up with the blocks after all.
        for axis in posed.free:
            yield tiny(posed, (axis, self.longest(axis, 1100) * 3 // 4 + 11))
        yield from (choices for ladder in pairs for choices in ladder)
        # Enough indices to meet every edge of the long axis that they point into.
        for item in (item for item in posed.row.inputs if item.limit in posed.free):
            length = self.longest(item.limit, budget=AFFORDABLE / 2)
            for axis in [axis for axis in item.axes if axis in posed.free][:1]:
                yield tiny(posed, (item.limit, length)) | {f"size {axis}": EDGES}
        # Each option with a long axis, and those that mask with two. An option may square the cost.
        for option in alone(posed):
            masking = option.keys() & {"mask", *posed.row.masking}
            yield from ({**ladder[-1], **option} for ladder in pairs if masking and ladder)
            for axis in posed.free if not self.quick else ():
                yield tiny(posed, (axis, self.longest(axis, 300 if masking else 1100))) | option

    def tried(self, attempt: Callable[[Choices], Attempt], choices: Choices) -> Attempt | None:
        axes, size = tuple(dict(choices["stretch"])), math.prod(dict(choices["stretch"]).values())
        before, seconds = self.took.get(axes, (size, 0.0))
        if seconds * min(size / before, 16) ** 2 > HOPELESS * max(self.scale, 1):
            return None
        started, result = time.process_time(), attempt(choices)
        if axes and size >= before and not result.probing:
            self.took[axes] = size, time.process_time() - started
        for axis, length in choices["stretch"] if result.answered else ():
            self.reached[axis] = max(self.reached.get(axis, 0), length)
        return result
