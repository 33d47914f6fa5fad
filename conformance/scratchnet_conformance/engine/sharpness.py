"""Whether a bound is sharp enough to decide anything, and the better of two bounds."""

from dataclasses import replace

import numpy as np

from scratchnet.ops import Array

from ..core.expected import Expectations, Expected, Key, compare, distance, largest_of, scale_of


def surely_zero(key: Key, expected: Expectations, limit: float) -> bool:
    """Some gradients are zero by symmetry. They are judged against the others of their stage."""
    scale, zero = scale_of(key, expected)
    if key.stage == "update":
        gradient = Key("backward", key.name)
        if gradient in expected and scale_of(gradient, expected)[1]:
            largest = largest_of("update", expected)
            scale, zero = largest, zero or scale <= limit * largest  # it moves by that noise alone
        if not scale:
            return False  # a step in which nothing moved checks nothing
    return bool(zero and expected[key].bound.max(initial=0) <= limit * (scale or 1.0))


def cancelled(worst: Expected) -> bool:
    """Where torch's formula cancels to exactly 0 its noise does too, and another's need not."""
    return not worst.value.any() and bool(np.isfinite(worst.bound).all())


def is_loose(key: Key, expected: Expectations, resolution: float, limit: float) -> bool:
    """It is nowhere as sharp as `limit`, or far from that somewhere."""
    if resolution > limit:
        return not surely_zero(key, expected, limit)
    return bool(expected[key].bound.max() > 500 * limit * scale_of(key, expected)[0])


def loose_among(expected: Expectations, limit: float) -> list[Key]:
    sharpest = {key: compare(e.value, e).resolution for key, e in expected.items()}
    return [
        k for k in expected if k.stage != "update" and is_loose(k, expected, sharpest[k], limit)
    ]


def tightened(worst: Expected, probed: Expected) -> Expected:
    """Either bound holds, so each element takes the smaller."""
    if probed.probed and not np.isfinite(worst.bound).any():
        return probed
    bound = np.fmin(probed.bound, worst.bound + np.abs(worst.value - probed.value))
    return replace(probed, bound=bound) if (probed.bound < worst.bound).any() else worst


def decides(key: Key, yours: Array, every: Expectations, resolution: float, limit: float) -> bool:
    """The bound is tight somewhere, and useless nowhere that matters. Nor is a gap plain to see."""
    if resolution > limit:
        return surely_zero(key, every, limit)
    expected = every[key]
    size = np.abs(expected.value)
    largest = np.fmax.reduce(size, axis=None)
    if expected.bound.max() <= limit * largest:
        return True
    bounded = np.nansum(size, where=expected.bound < size / 2) >= np.nansum(size) / 2
    return bool(bounded and distance(yours, expected) <= limit) or surely_zero(key, every, limit)
