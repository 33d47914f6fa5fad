"""Holds a training step's gradients to a real subgradient, where it met a tie or a kink."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch

from scratchnet.ops import Array

from ..core.arrays import to_torch
from ..core.candidate import Step
from ..core.expected import Expectations, Key, agrees, relative_error
from ..oracle.bound import Bound
from ..oracle.reading import read_expected
from ..oracle.subgradients import SURE, Samples, impossible
from .side import Setting, Side


class Ties:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.precision = setting, setting.precision

    @cached_property
    def side(self) -> Side:
        """One of its own, since a forward moves the running statistics."""
        return Side(self.setting, Bound(self.precision))

    def _gradients(self, step: Step, batch: Sequence[Array], bound: Bound) -> Expectations:
        self.side.load(step.before)
        self.side.tracking = bound
        self.side.backward(batch)
        return read_expected(bound, {Key("backward", k): g for k, g in self.side.gradients.items()})

    def tighten(self, side: Side, bound: Bound, step: Step, batch: Sequence[Array]) -> None:
        """Where it makes no difference who wins a tie, the update too is held to rounding."""
        samples = Samples(self.precision, partial(self._gradients, step, batch))
        if samples.spare <= 2 * SURE:
            samples.grow(samples.spare)
            for name, gradient in side.gradients.items():
                fixed, error = samples.fixed(Key("backward", name)), bound.error(gradient)
                centre, reach = (
                    to_torch(np.asarray(a), side.device) for a in (fixed.value, fixed.bound)
                )
                torch.fmin(error, (centre - gradient).abs_().add_(reach), out=error)

    def refuted(self, step: Step, batch: Sequence[Array], expected: Expectations) -> Expectations:
        """Torch's own gradients, for those of the step that no valid choice gives."""
        yours = {k: g for k, g in step.results.items() if k.stage == "backward" and k in expected}
        # A second look costs two more passes, so it is taken only at a gap beyond rounding's.
        errors = (relative_error(key, gradient, expected) for key, gradient in yours.items())
        if all(error < math.sqrt(self.precision.eps) for error in errors):
            return {}
        if not any(np.isfinite(expected[key].bound).all() for key in yours):
            return {}  # that is left to the probes
        run = partial(self._gradients, step, batch)
        spans = run(bound := Bound(self.precision, lenient=True))
        wrong = [key for key, gradient in yours.items() if not agrees(gradient, spans[key])]
        if not wrong and any(bound.ties):
            wrong = impossible(yours, self.precision, run)
        strict = run(Bound(self.precision)) if wrong else {}
        return {key: strict[key] for key in wrong}
