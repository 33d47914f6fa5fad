"""Before each step torch takes the candidate's weights, so no drift enters the verdict."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from scratchnet.ops import Array

from ..core.arrays import to_torch
from ..core.candidate import Step
from ..core.expected import Expectations, Expected, Key
from ..core.precision import FLOAT64
from ..core.variant import value_of
from ..oracle.bound import Bound
from ..oracle.reading import read_expected, read_results, torchs_own_miss
from .candidate import LOSS
from .side import Setting, Side
from .variants import LOSS_AFTER_UPDATE, NEVER_ZEROED, STALE_WEIGHTS, UNTRANSPOSED


def _tight(gradient: Expected) -> bool:
    """Known to two thirds of float64's digits; saturation takes that away."""
    return bool(gradient.bound.max() <= FLOAT64.eps ** (2 / 3) * np.abs(gradient.value).max())


class Lockstep:
    def __init__(self, setting: Setting) -> None:
        self.variants, self.precision = setting.variants, setting.precision
        self.bound = Bound(self.precision, lenient=True, centred=False)
        self.side = Side(setting, self.bound)
        # In float64, and no step so far came near a kink, a tie or saturation.
        self.smooth = self.precision == FLOAT64
        self.witness = Side(setting) if setting.device.type == "cuda" and not self.smooth else None
        self.torch_side_off = ""
        self.totals: dict[str, Tensor] = {}

    def _backward(self, step: Step, batch: Sequence[Array]) -> Tensor:
        side, swapped = self.side, step.after if STALE_WEIGHTS in self.variants else {}
        if UNTRANSPOSED in self.variants:
            swapped = {k: v.T for k, v in step.before.items() if v.shape == v.shape[::-1]}
        if not swapped:
            return side.backward(batch)
        side.model.zero_grad()
        x, target = side.tensors(batch)
        with self.bound:
            loss = side.twin.loss(side.model(x), target)
        side.load({name: array for name, array in swapped.items() if name in side.trained})
        with self.bound:
            loss.backward()
        side.load({name: step.before[name] for name in side.trained})
        return loss.detach()

    def _found(self, side: Side, loss: Tensor) -> dict[Key, Tensor]:
        return {LOSS: loss} | {Key("backward", name): g for name, g in side.gradients.items()}

    def expected(self, step: Step, batch: Sequence[Array]) -> Expectations | None:
        """A step that holds nothing is a recording's: torch goes on from its own weights."""
        side, bound, ending = self.side, self.bound, value_of(NEVER_ZEROED, self.variants)
        side.load(step.before)
        real = {name: p for name, p in side.state.items() if p.is_floating_point()}
        before = {name: p.detach().clone() for name, p in real.items()}
        loss = self._backward(step, batch)
        for name, gradient in side.gradients.items() if ending is not None else ():
            if name.endswith(ending):
                with bound:
                    self.totals[name] = gradient + self.totals.get(name, 0)
                side.trained[name].grad = self.totals[name]
        found = self._found(side, loss)
        for name, p in side.trained.items():  # so that a wrong gradient is no wrong update too
            if (yours := step.results.get(Key("backward", name))) is not None and p.requires_grad:
                p.grad = to_torch(yours, side.device)
        side.update()
        for name, p in real.items():
            if name in side.trained or not step.before or name in step.after:
                move = before[name].neg_().add_(p.detach())
                found[Key("update", name)] = bound.track(move, bound.error(p).clone())
        expected = read_expected(bound, found)
        if self.witness and step.before and not self.torch_side_off:
            self.witness.load(step.before)
            own = read_results(self._found(self.witness, self.witness.backward(batch)))
            self.torch_side_off = torchs_own_miss(own, expected, self.witness.dtype, side.device)
        if LOSS_AFTER_UPDATE in self.variants:
            side.load(step.after)
            expected |= read_expected(bound, {LOSS: side.backward(batch)})
        gradients = (e for key, e in expected.items() if key.stage == "backward")
        kinked = bound.maxima or any(bound.kinks)
        self.smooth = self.smooth and not kinked and all(map(_tight, gradients))
        bound.kinks.clear()
        bound.maxima.clear()
        # Past the root of the largest float, a product can overflow in any correct code.
        in_range = abs(expected[LOSS].value).max() < math.sqrt(self.precision.largest)
        return expected if in_range else None
