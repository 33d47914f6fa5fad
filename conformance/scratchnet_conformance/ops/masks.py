"""Tests a mask that the candidate drew at random, as recovered from its output."""

import math

from scratchnet.ops import Array

from ..core.candidate import Breakage

# A sound mask is this surprising, in nats, less than once in 10¹² examples.
SURPRISE = 30.0


def _surprising(hits: float, count: int, chance: float) -> bool:
    """By Chernoff's exponent for a binomial count."""
    pairs = ((hits, chance * count), (count - hits, (1 - chance) * count))
    return bool(sum(n * math.log(n / max(mean, 1e-300)) for n, mean in pairs if n) > SURPRISE)


def too_alike(one: Array, other: Array, rate: float) -> bool:
    return _surprising((one == other).sum(), one.size, rate**2 + (1 - rate) ** 2)


def flaw_of(kept: Array, rate: float) -> Breakage | None:
    if _surprising(kept.size - kept.sum(), kept.size, rate):
        text = f"{1 - kept.mean():.0%} of {kept.size:,} elements were dropped; expected {rate:.0%}"
        return Breakage("mask", text, "forward")
    for axis, length in enumerate(kept.shape):
        even, odd = kept.take(range(0, length - 1, 2), axis), kept.take(range(1, length, 2), axis)
        if too_alike(even, odd, rate):
            return Breakage("mask", f"the mask repeats along axis {axis}", "forward")
    return None
