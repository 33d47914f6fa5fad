"""Where an error lies: among the sizes, in the tensor and among the options."""

from collections.abc import Iterator
from itertools import combinations, product, takewhile

import numpy as np

from ..core.example import Example
from ..core.expected import shares
from ..core.report import Cause
from ..engine.attempt import Attempt
from ..explain.diagnosis import ENOUGH, Evidence
from ..explain.live import LiveCheck
from .examples import lengths_in, roomy, sizes_of
from .posing import Posed

TILES = (4, 8, 16, 32, 64, 128)
TRIES = 6  # on each side of a boundary


def _options_needed(posed: Posed, evidence: Evidence) -> list[str]:
    example, defaults, needs = evidence.smallest.example, roomy(posed, False), []
    for name in (name for name in posed.varied if example.choices[name] != defaults[name]):
        value = example.options[name]
        needs.append(name if isinstance(value, np.ndarray) else f"{name}={value!r}")
    return needs + [example.choices["form"]] * bool(example.choices["form"])


def _lengths(posed: Posed, example: Example) -> dict[str, int]:
    """A form may move the axes, and then the sizes that were chosen stand."""
    found = {} if example.choices["form"] else lengths_in(posed, example)
    return {axis: found.get(axis, size) for axis, size in sizes_of(example.choices).items()}


def blocks(check: LiveCheck, posed: Posed, evidence: Evidence) -> Cause | None:
    """Right on whole blocks and wrong on others, or right up to one block and wrong beyond."""
    sizes = sizes_of(evidence.smallest.example.choices)
    choices = {**evidence.smallest.example.choices, **dict.fromkeys(check.plainer)}
    choices |= {f"size {axis}": max(sizes[axis], 3) for axis in posed.free}

    def cures(axes: list[str], *lengths: int) -> Iterator[bool]:
        stretched = [{**choices, "stretch": tuple((a, n) for a in axes)} for n in lengths]
        return map(evidence.cured, check.reseeded(stretched, TRIES))

    def length(axis: str, chosen: int) -> int:
        return _lengths(posed, check.example({**choices, "stretch": ((axis, chosen),)}))[axis]

    # Lost digits grow with the size too, and have nothing to do with blocks.
    if (
        max(a.distance for a in (evidence.failure, *evidence.wrong))
        < evidence.failure.precision.eps**0.5
    ):
        return None
    counts = range(1, len(posed.free) + 1 if len(posed.free) < 4 else 2)
    groups = [[*group] for count in counts for group in combinations(posed.free, count)]
    for group, tile in product(groups, TILES) if not choices["stretch"] else ():
        affordable = (4 * tile) ** len(group) <= 2**15
        if (
            affordable
            and all(cures(group, tile, 2 * tile, 4 * tile))
            and not any(cures(group, tile + tile // 2, 2 * tile - 1))
        ):
            size = f"a multiple of {tile}" if all(cures(group, 3 * tile)) else "a power of two"
            added = {axis: length(axis, tile) - tile for axis in group}
            names = " and ".join(f"{axis} - {n}" if n else axis for axis, n in added.items())
            text = (
                f"it is right only where {names} {'is' if len(group) == 1 else 'are each'} {size}"
            )
            text += ", as when a last block or an uneven split is mishandled"
            return Cause("block", text, 2 * TRIES)
    for axis in sorted((*posed.free, *posed.sizes), key=lambda axis: -sizes[axis]):
        allowed = posed.sizes.get(axis, range(4 * sizes[axis]))
        powers = (2**n for n in range(2, (sizes[axis] - 1).bit_length()))
        powers = (n for n in powers if n in allowed and n - 1 in allowed)
        right = [*takewhile(lambda n, axis=axis: all(cures([axis], n, n - 1)), powers)]  # type: ignore[misc]
        beyond = [n for last in right[-1:] for n in (2 * last - 1, 3 * last - 1) if n in allowed]
        if right and sum(cures([axis], *beyond, sizes[axis])) <= TRIES * 2 // 3:
            # Only what was seen: the block may be any size between the two.
            good, bad = length(axis, right[-1]), _lengths(posed, evidence.smallest.example)[axis]
            text = f"it passes at {axis} = {good:,} and fails at {axis} = {bad:,}"
            text += "".join(f", with {option}" for option in _options_needed(posed, evidence))
            return Cause(
                "block", f"it goes wrong past some size, as at a block's edge: {text}", 2 * TRIES
            )
    return None


def mixed_sizes(check: LiveCheck, posed: Posed, evidence: Evidence) -> Cause | None:
    """Right whenever two sizes are equal, and wrong whenever they differ."""
    choices = {**evidence.failure.example.choices, **roomy(posed), "stretch": ()}

    def cures(axes: tuple[str, str], *pairs: tuple[int, int]) -> Iterator[bool]:
        stretched = [{**choices, "stretch": tuple(zip(axes, pair))} for pair in pairs]
        return map(evidence.cured, check.reseeded(stretched, TRIES))

    for axes in combinations(posed.free, 2):
        if all(cures(axes, (3, 3), (5, 5), (6, 6))) and not any(cures(axes, (4, 7), (7, 5))):
            text = f"it is right only where {' = '.join(axes)}, as when one stands for the other"
            return Cause("wrong-axis", text, 2 * TRIES)
    return None


def _places(attempt: Attempt) -> Iterator[str]:
    yours, expected = attempt.pair
    wrong = shares(yours, expected) > 1 if yours.shape == expected.value.shape else np.array(True)
    for axis, length in enumerate(wrong.shape):
        places = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(length, -1).any(1))
        if 0 < (count := len(places)) < length and np.ptp(places) == count - 1:
            if places[0] == 0:
                yield f"in the first {count} along axis {axis}"
                yield f"in all but the last {length - count} along axis {axis}"
            elif places[-1] == length - 1:
                yield f"in the last {count} along axis {axis}"
                yield f"from index {places[0]} on along axis {axis}"


def where(posed: Posed, evidence: Evidence) -> str:
    """What all the fresh failures have in common, and what the smallest cannot do without."""
    choices, facts = evidence.smallest.example.choices, []
    large = [a for a in evidence.wrong if a.failing and a.pair[1].value.size > 2]
    if len(large) >= ENOUGH:
        common = [p for p in _places(large[0]) if all(p in _places(a) for a in large[1:])]
        facts += [f"{evidence.key} is wrong only {common[0]}"] if common else []
    least = {axis: min(posed.sizes.get(axis, posed.row.short)) for axis in sizes_of(choices)}
    lengths = _lengths(posed, evidence.smallest.example)
    needs = [
        f"{axis} = {lengths[axis]:,}" for axis, n in sizes_of(choices).items() if n > least[axis]
    ]
    needs += _options_needed(posed, evidence)
    facts += [f"the simplest failure found needs {', '.join(needs)}"] if needs else []
    return f"Where: {'; '.join(facts)}." if facts else ""
