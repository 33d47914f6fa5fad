"""Probes of one training step, on a copy of the model of their own."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from scratchnet.ops import Array

from ..core.arrays import to_torch
from ..core.candidate import Step
from ..core.expected import Expectations, Key, Probed, Results
from ..engine.attempt import loose_among
from ..oracle import probes
from ..oracle.bound import Bound
from ..oracle.reading import Tensors, read_expected, read_results
from .side import Setting, Side

# Without the gradients every step must be probed, so the worst case is kept for longer.
PATIENCE = 16


@dataclass(frozen=True)
class Probing:
    setting: Setting

    @cached_property
    def side(self) -> Side:
        return Side(self.setting, Bound(self.setting.precision))

    def plain(self, step: Step, batch: Sequence[Array]) -> Results:
        self.side.load(step.before)
        self.side.tracking = nullcontext()
        return read_results(self.side.found(self.side.backward(batch), Step(None)))

    def probed(
        self,
        step: Step,
        batch: Sequence[Array],
        values: Results,
        guard: float | None,
        yours: Results,
    ) -> Probed:
        """`guard` is that of the clipping, if the gradients are from after it."""
        side = self.side

        def run(probe: probes.Probe) -> Tensors:
            side.load(step.before)
            side.watch(step.outputs)
            side.tracking, before = probe, {k: b.clone() for k, b in side.buffers.items()}
            found = side.found(side.backward(batch), step)
            if guard is not None:
                side.clip(guard)
                found = side.found(side.loss, step)
            return found | {Key("update", k): b - before[k] for k, b in side.buffers.items()}

        return probes.probed(self.setting.precision, run, values, yours)

    def tighten(self, step: Step, batch: Sequence[Array], bound: Bound, found: Tensors) -> Probed:
        """The errors that the optimiser is about to carry on, where it gets torch's gradients."""
        worst: Expectations = read_expected(bound, found)
        if not loose_among(worst, PATIENCE * self.setting.precision.sharp):
            return Probed({}, 0.0)
        probed = self.probed(step, batch, {key: e.value for key, e in worst.items()}, None, {})
        for key, tensor in found.items():
            error = to_torch(np.asarray(probed.expected[key].bound), tensor.device)
            torch.fmin(bound.error(tensor), error, out=bound.error(tensor))
        return probed
