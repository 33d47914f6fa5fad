"""Causes and conventions that only torch code has."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..core.example import Example
from ..core.expected import agrees, shares
from ..core.variant import APPROXIMATE, TF32, Variant
from ..engine.attempt import Attempt
from ..engine.check import Check
from ..explain.diagnosis import Evidence, Symptom
from .candidate import CLEAN_AROUND, CLEAN_NEW

NUDGE = 2.0**-9  # two steps of TF32, and next to nothing for a wrong formula


def _poisoned(evidence: Evidence, clean: str, attempt: Attempt) -> bool:
    """Its NaN is gone when there are zeros in place of that poison."""
    example, lost = attempt.example, np.isnan(attempt.pair[0]).sum()
    again = evidence.check.attempt(replace(example, manner=(*example.manner, clean))).last
    key = attempt.failing[0].wrong[0]
    return bool(again and np.isnan(again.step.results[key]).sum() < lost)


def of_memory(evidence: Evidence) -> Iterator[Symptom]:
    text = "it reads outside a tensor, or ignores its offset: what lies around the inputs gets in"
    yield Symptom("out-of-bounds", text, partial(_poisoned, evidence, CLEAN_AROUND))
    text = "part of a tensor from torch.empty is never written, or is read before it is"
    yield Symptom("unwritten", text, partial(_poisoned, evidence, CLEAN_NEW))


def _beside_a_factor(attempt: Attempt) -> np.ndarray | None:
    """What is left of the error without its slope, unless a plain factor accounts for it all."""
    yours, expected = attempt.pair
    scaled = (
        expected.value * np.vdot(yours, expected.value) / np.vdot(expected.value, expected.value)
    )
    plain = agrees(yours, replace(expected, value=scaled, bound=2 * expected.bound))
    return None if plain or not np.isfinite(shares(yours, expected)).all() else yours - scaled


def _nudged(example: Example) -> Example:
    rng = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        factors = 1 - NUDGE * rng.random(array.shape)
        return np.asarray(array * factors, array.dtype) if array.dtype.kind == "f" else array

    inputs = {name: nudged(array) for name, array in example.inputs.items()}
    return replace(example, inputs=inputs, batches=[[*map(nudged, example.upstream)]])


def of_hardware(check: Check, failure: Attempt) -> Iterator[Variant]:
    """Each only widens the bound, so the error must first look like the hardware's."""
    if (
        not (failure.failing and failure.distance < 1)
        or (rest := _beside_a_factor(failure)) is None
    ):
        return
    if failure.failing[0].wrong[0].stage == "forward":  # a wrong derivative is no such thing
        yield APPROXIMATE
    other = check.attempt(_nudged(failure.example))
    again = _beside_a_factor(other) if other.culprit == failure.culprit else None
    if again is not None and np.linalg.norm(again - rest) > np.linalg.norm(rest) / 5:
        yield TF32
