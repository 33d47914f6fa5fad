"""Tests a mask that the candidate drew at random, as recovered from its output."""

import math

import numpy as np

from scratchnet.ops import Array

from ..core.candidate import Breakage
from ..core.example import Example
from ..core.expected import OUTPUT, Key, Results

# A sound mask is this surprising, in nats, less than once in 10¹² examples.
SURPRISE = 30.0


def _surprising(hits: float, count: int, chance: float) -> bool:
    """By Chernoff's exponent for a binomial count."""
    pairs = ((hits, chance * count), (count - hits, (1 - chance) * count))
    return bool(sum(n * math.log(n / max(mean, 1e-300)) for n, mean in pairs if n) > SURPRISE)


def completed(kept: Array, unseen: Array, rate: float) -> Array:
    """Where nothing shows the mask any draw will do, and a fresh one keeps its tests fair."""
    draw = np.random.default_rng(int(kept.sum())).random(kept.shape) >= rate
    return np.where(unseen, draw, kept)


def too_alike(one: Array, other: Array, rate: float) -> bool:
    return _surprising(int((one == other).sum()), one.size, rate**2 + (1 - rate) ** 2)


def recovered(example: Example, results: Results, second: Array) -> tuple[Array, bool]:
    """The mask, and whether a second output has the same. At a 0 only the gradient shows it."""
    (name, x), g, rate = next(iter(example.inputs.items())), example.upstream[0], example.drop_rate
    gradient = results.get(Key("backward", name), np.zeros(0))
    telling = gradient.shape == g.shape
    shown = np.where(x == 0, gradient if telling else 0, results[OUTPUT])
    assert rate is not None
    kept = completed(shown != 0, (x == 0) & (g * telling == 0), rate)
    return kept, too_alike(kept[x != 0], np.resize(second, x.shape)[x != 0] != 0, rate)


def flaw_of(kept: Array, rate: float) -> Breakage | None:
    """Repeats come first, since the other tests count on independent elements."""
    for axis, length in enumerate(kept.shape):
        for period in (2**n for n in range(max(length - 1, 0).bit_length())):
            places = np.arange(length - period)
            places = places[places // period % 2 == 0]  # so that no place is in two pairs
            if too_alike(kept.take(places, axis), kept.take(places + period, axis), rate):
                every = f", every {period:,} places" * (period > 1)
                return Breakage("mask", f"the mask repeats along axis {axis}{every}", "forward")
    if _surprising(kept.size - kept.sum(), kept.size, rate):
        text = f"{1 - kept.mean():.0%} of {kept.size:,} elements were dropped; expected {rate:.0%}"
        return Breakage("mask", text, "forward")
    return None
