"""Which elements a wrong tensor is made from, found by changing one slice of an array at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from scratchnet.ops import Array

from ..core.expected import Key
from ..core.report import Cause
from ..engine.attempt import Attempt
from ..explain.diagnosis import ENOUGH, Evidence

LONGEST = 12  # an axis that is gone through
EXAMPLES = 6  # a ReLU or a maximum hides an element in one example, but not in them all
MOST_WORK = 300
Slice = tuple[str, int, int]  # an array, an axis and a place along it


def _arrays(attempt: Attempt) -> dict[str, Array]:
    example, backward = attempt.example, attempt.failing[0].wrong[0].stage == "backward"
    upstream = {"upstream": example.upstream[0]} if backward else {}
    return upstream | {name: example.inputs[name] for name in example.learns}


def _slices(attempt: Attempt) -> Iterator[Slice]:
    for name, array in _arrays(attempt).items():
        for axis, length in enumerate(array.shape):
            yield from ((name, axis, place) for place in range(length * (1 < length <= LONGEST)))


def _reaction(evidence: Evidence, attempt: Attempt, piece: Slice) -> Array:
    """By element: 1 where only the candidate's result moves, -1 where only torch's does."""
    (name, axis, place), example, key = piece, attempt.example, attempt.failing[0].wrong[0]
    array = _arrays(attempt)[name].copy()
    np.moveaxis(array, axis, 0)[place] *= 0.37  # stays in every domain
    if name == "upstream":
        example = replace(example, batches=[[array, *example.upstream[1:]]])
    else:
        example = replace(example, inputs=example.inputs | {name: array})
    if (again := evidence.check.attempt(example).last) is None:
        raise ValueError("the code takes no such numbers")
    (yours, expected), (other, moved) = attempt.pair, again.pair(key)
    mine, torchs = np.abs(other - yours), np.abs(moved.value - expected.value)
    clear = 100 * (expected.bound + moved.bound)
    return np.asarray(1 * ((mine > clear) & (torchs == 0)) - ((torchs > clear) & (mine == 0)))


def other_elements(evidence: Evidence) -> Cause | None:
    """The evidence is at one choice of sizes."""
    attempts = evidence.wrong[:EXAMPLES]
    if len(attempts) < ENOUGH or len([*_slices(attempts[0])]) * attempts[0].work > MOST_WORK:
        return None
    found: dict[Slice, Array] = {}
    for piece in _slices(attempts[0]):
        steady = _reaction(evidence, attempts[0], piece)
        for attempt in attempts[1:]:
            steady = steady * (steady.any() and steady == _reaction(evidence, attempt, piece))
        found[piece] = steady
    return _worded(evidence.key, found, len(attempts))


def _worded(key: Key | None, found: dict[Slice, Array], fits: int) -> Cause | None:
    def spelt(piece: Slice) -> str:
        return f"{piece[0]}[{':, ' * piece[1]}{piece[2]}]"

    def first(where: Array) -> str:
        return f"{key}{np.argwhere(where)[0].tolist() or ''}"

    for read, due in product(found, repeat=2):
        if read[:2] == due[:2] and (both := (found[read] > 0) & (found[due] < 0)).any():
            text = f"{first(both)} depends on {spelt(read)}, and torch's on {spelt(due)} instead"
            return Cause("indexing", f"the wrong elements are read: {text}", fits)
    for piece in (piece for piece in found if (found[piece] > 0).any()):
        text = f"{first(found[piece] > 0)} depends on {spelt(piece)}, which has no part in torch's"
        return Cause("wrong-argument", text, fits)
    for piece in (piece for piece in found if found[piece].any()):
        text = f"{first(found[piece] < 0)} takes nothing from {spelt(piece)}, and torch's does"
        return Cause("missing-term", text, fits)
    return None
