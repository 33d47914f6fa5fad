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
from .ties import Ties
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
        self.smooth = self.precision == FLOAT64 and setting.clip is None
        checks_torch = setting.device.type == "cuda" and self.precision.name != "float64"
        self.witness = Side(setting) if checks_torch else None
        self.torch_side_off = ""
        self.ties, self.aliases = Ties(setting), setting.example.aliases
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

    def _as_yielded(self, step: Step, found: dict[Key, Tensor]) -> tuple[dict[Key, Tensor], bool]:
        """The gradients from before or after clipping, whichever the candidate's are nearer to."""
        side = self.side
        side.clip()
        after = self._found(side, found[LOSS])

        def gap(tensors: dict[Key, Tensor]) -> float:
            own = read_results(tensors)
            return sum(
                float(np.abs(step.results[k] - own[k]).sum()) for k in own if k in step.results
            )

        if gap(after) < gap(found):
            return after, True
        for name in side.gradients:
            side.trained[name].grad = found[Key("backward", name)]
        return found if step.before else {LOSS: found[LOSS]}, False  # a recording cannot know

    def expected(self, step: Step, batch: Sequence[Array]) -> Expectations | None:
        """A step that holds nothing is a recording's: torch goes on from its own weights."""
        side, bound, ending = self.side, self.bound, value_of(NEVER_ZEROED, self.variants)
        side.load(step.before)
        real = {
            name: p
            for name, p in side.state.items()
            if p.is_floating_point() and name not in self.aliases
        }
        before = {name: p.detach().clone() for name, p in real.items()}
        loss = self._backward(step, batch)
        for name, gradient in side.gradients.items() if ending is not None else ():
            if name.endswith(ending):
                with bound:
                    self.totals[name] = gradient + self.totals.get(name, 0)
                side.trained[name].grad = self.totals[name]
        kinked = any(bound.ties) or any(bound.kinks)
        if step.before and any(bound.ties):
            self.ties.tighten(side, bound, step, batch)
        found, clipped = self._found(side, loss), False
        if side.limit is not None:
            found, clipped = self._as_yielded(step, found)
        for name, p in side.trained.items():  # so that a wrong gradient is no wrong update too
            if (yours := step.results.get(Key("backward", name))) is not None and p.requires_grad:
                p.grad = to_torch(yours, side.device)
        if not clipped:
            side.clip()
        side.update()
        for name, p in real.items():
            move = before[name].neg_().add_(p.detach())
            found[Key("update", name)] = bound.track(move, bound.error(p).clone())
        expected = read_expected(bound, found)
        if kinked and not clipped and not any(variant.cause for variant in self.variants):
            expected |= self.ties.refuted(step, batch, expected)
        if self.witness and step.before and not self.torch_side_off:
            self.witness.load(step.before)
            own = read_results(self._found(self.witness, self.witness.backward(batch)))
            self.torch_side_off = torchs_own_miss(own, expected, self.witness.dtype, side.device)
        if LOSS_AFTER_UPDATE in self.variants:
            side.load(step.after)
            expected |= read_expected(bound, {LOSS: side.backward(batch)})
        gradients = (e for key, e in expected.items() if key.stage == "backward")
        self.smooth = self.smooth and not (kinked or bound.maxima) and all(map(_tight, gradients))
        bound.kinks, bound.ties, bound.maxima = [], [], []
        # Past the root of the largest float, a product can overflow in any correct code.
        in_range = abs(expected[LOSS].value).max() < math.sqrt(self.precision.largest)
        return expected if in_range else None
