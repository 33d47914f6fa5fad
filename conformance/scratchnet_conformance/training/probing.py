"""Probes of one training step, on a copy of the model of their own."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scratchnet.ops import Array

from ..core.arrays import from_torch, to_torch
from ..core.candidate import Step
from ..core.expected import Key, Probed, Results
from ..engine.sharpness import loose_among
from ..oracle import probes
from ..oracle.bound import Bound
from ..oracle.reading import Tensors, read_expected, read_results
from .side import Setting, Side

# Without the gradients every step must be probed, so the worst case is kept for longer.
PATIENCE = 16
DRIFT_SPREADS = 8  # the bound on a weight's drift, in units of twice the noise that stands for it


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
        guard: float | None = None,
        drift: Mapping[str, Tensor] | None = None,
        spanning: bool = False,
    ) -> Probed:
        """`guard` is the clipping's, if the gradients are from after it.

        `drift` bounds how far the candidate's weights may be from those of the step.
        """
        side, precision = self.side, self.setting.precision

        def run(probe: probes.Probe) -> Tensors:
            side.load(step.before)
            side.watch(step.outputs)
            side.tracking, before = probe, {k: b.clone() for k, b in side.buffers.items()}
            for name, error in (drift or {}).items():
                probe.moved(side.state[name].data, error / (DRIFT_SPREADS * precision.eps))
            found = side.found(side.backward(batch), step)
            if guard is not None:
                side.clip(guard)
                found = side.found(side.loss, step)
            return found | {Key("update", k): b - before[k] for k, b in side.buffers.items()}

        expected, work = probes.probed(precision, run, values, {} if spanning else step.results)
        # A statistic is rounded where it lies, however small its move.
        for key in (key for key in expected if key.stage == "update"):
            rounding = precision.rounding * np.abs(step.before[key.name])
            expected[key] = replace(expected[key], bound=expected[key].bound + rounding)
        return Probed(expected, work)

    def tighten(
        self, side: Side, step: Step, batch: Sequence[Array], found: Tensors, drift: Any
    ) -> Probed:
        """The errors that the optimiser is about to carry on, where it gets torch's gradients."""
        assert side.bound
        worst = read_expected(side.bound, found)
        if not loose_among(worst, PATIENCE * self.setting.precision.sharp):
            return Probed({}, 0.0)
        buffers = {Key("update", name): buffer for name, buffer in side.buffers.items()}
        moves = {k: from_torch([b])[0] - step.before[k.name] for k, b in buffers.items()}
        values = {key: expected.value for key, expected in worst.items()} | moves
        probed = self.probed(step, batch, values, drift=drift, spanning=True)
        for key, tensor in {**found, **buffers}.items():
            error = to_torch(np.asarray(probed.expected[key].bound), tensor.device)
            torch.fmin(side.bound.error(tensor), error, out=side.bound.error(tensor))
        return probed
