"""Before each step torch takes the candidate's weights, so no drift enters the verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from scratchnet.ops import Array

from ..core.arrays import to_torch
from ..core.candidate import Step
from ..core.expected import Expectations, Expected, Key, Probed, Results
from ..core.precision import FLOAT32, FLOAT64
from ..core.variant import value_of
from ..engine.attempt import Reference
from ..engine.survey import decisive_among
from ..oracle.bound import Bound
from ..oracle.device import torch_side
from ..oracle.reading import read_expected, read_results, torchs_own_miss
from .candidate import LOSS
from .clipping import GUARD, guard_of
from .probing import Probing
from .side import Setting, Side
from .ties import Ties
from .variants import LOSS_AFTER_UPDATE, NEVER_ZEROED, STALE_WEIGHTS, UNTRANSPOSED


def _tight(gradient: Expected) -> bool:
    """Known to two thirds of float64's digits; saturation takes that away."""
    most = FLOAT64.eps ** (2 / 3) * np.abs(gradient.value).max()
    return bool(gradient.bound.max() <= most) and not gradient.probed


class Lockstep:
    def __init__(self, setting: Setting) -> None:
        self.variants, self.precision = setting.variants, setting.precision
        self.bound = Bound(self.precision, lenient=True, centred=False)
        self.side, self.masks = Side(setting, self.bound), setting.masks
        # In float64, and no step so far came near a kink, a tie or saturation.
        self.smooth = self.precision == FLOAT64 and setting.clip is None
        checks_torch = setting.device.type == "cuda" and self.precision == FLOAT32
        self.witness = Side(setting) if checks_torch else None
        self.torch_side_off = ""
        self.ties, self.aliases = Ties(setting), setting.example.aliases
        self.probing, self.planted = Probing(setting), any(v.cause for v in self.variants)
        self.closely = decisive_among(setting.steps) + 1  # one to spare
        self.totals: dict[str, Tensor] = {}
        self.probes: Callable[[Expectations], Probed]  # of the last step

    def reference(self, expected: Callable[[Step], Expectations | None]) -> Reference:
        def probes(step: Step, torchs: Expectations) -> Probed:
            with torch_side(self.side.device):
                return self.probes(torchs)

        return Reference(
            expected,
            probes=None if self.planted else probes,
            closely=lambda step: (step.number or 0) <= self.closely,
        )

    def _backward(self, step: Step, batch: Sequence[Array]) -> Tensor:
        side, swapped = self.side, step.after if STALE_WEIGHTS in self.variants else {}
        if UNTRANSPOSED in self.variants:
            swapped = {k: v.T for k, v in step.before.items() if v.shape == v.shape[::-1]}
        if not swapped:
            return side.backward(batch)
        inputs, target = side.start(batch)
        with self.bound:
            loss = side.twin.loss(side.twin.model(inputs), target)
        side.load({name: array for name, array in swapped.items() if name in side.trained})
        with self.bound:
            loss.backward()
        side.load({name: step.before[name] for name in side.trained})
        return loss.detach()

    def _as_yielded(self, step: Step, found: dict[Key, Tensor]) -> tuple[dict[Key, Tensor], Any]:
        """The gradients from before clipping, or after it with its guard: the nearer ones."""
        side, before = self.side, read_results(found)
        keys = [key for key in found if key.stage == "backward"]
        guard = None
        if all(key in step.results for key in keys) and not self.planted:
            guard = guard_of([step.results[k] for k in keys], [before[k] for k in keys], side.limit)
        side.clip(guard)
        after = side.found(found[LOSS], step)

        def gap(own: Results) -> float:
            return sum(
                float(np.abs(step.results[k] - own[k]).sum()) for k in keys if k in step.results
            )

        if gap(read_results(after)) < gap(before):
            return after, GUARD if guard is None else guard
        for name in side.gradients:
            side.trained[name].grad = found[Key("backward", name)]
        return found if step.before else {LOSS: found[LOSS]}, None  # a recording cannot know

    def _probed(
        self, step: Step, batch: Sequence[Array], guard: Any, torchs: Expectations
    ) -> Probed:
        buffers = self.side.buffers
        values = {k: e.value for k, e in torchs.items() if k.stage != "update" or k.name in buffers}
        late = {LOSS: values.pop(LOSS)} if LOSS_AFTER_UPDATE in self.variants else {}
        probed, work = self.probing.probed(step, batch, values, guard)
        if late:
            probed |= self.probing.probed(replace(step, before=step.after), batch, late).expected
        return Probed(probed, work)

    def _keep_old_gradients(self) -> None:
        """The bug of never zeroing them, if it is planted."""
        ending = value_of(NEVER_ZEROED, self.variants)
        for name, gradient in self.side.gradients.items() if ending is not None else ():
            if name.endswith(ending):
                with self.bound:
                    self.totals[name] = gradient + self.totals.get(name, 0)
                self.side.trained[name].grad = self.totals[name]

    def _update(self, step: Step, clipped: bool) -> None:
        """From the candidate's gradients, so that a wrong gradient is no wrong update too."""
        for name, p in self.side.trained.items():
            if (yours := step.results.get(Key("backward", name))) is not None and p.requires_grad:
                p.grad = to_torch(yours, self.side.device)
        if not clipped:
            self.side.clip()
        self.side.update()

    def _check_torch(self, step: Step, batch: Sequence[Array], expected: Expectations) -> None:
        if (witness := self.witness) and step.before and not self.torch_side_off:
            witness.load(step.before)
            own = read_results(witness.found(witness.backward(batch), step))
            self.torch_side_off = torchs_own_miss(own, expected, witness.dtype, witness.device)

    def expected(self, step: Step, batch: Sequence[Array]) -> Expectations | None:
        """A step that holds nothing is a recording's: torch goes on from its own weights."""
        side, bound = self.side, self.bound
        side.load(step.before)
        side.watch(step.outputs)
        self.masks.begin(step)
        real = {
            name: p
            for name, p in side.state.items()
            if p.is_floating_point() and name not in self.aliases
        }
        before = {name: p.detach().clone() for name, p in real.items()}
        drift = {} if step.before else {name: bound.error(p).clone() for name, p in real.items()}
        loss = self._backward(step, batch)
        self.masks.require_known(partial(self.probing.plain, step, batch))
        self._keep_old_gradients()
        kinked, found = any(bound.ties) or any(bound.kinks), side.found(loss, step)
        if step.before and any(bound.ties) and bound.error(loss).isfinite().all():
            self.ties.tighten(side, bound, step, batch)
        early = Probed({}, 0.0)
        if not (self.planted or all(k in step.results for k in found if k.stage == "backward")):
            weights = step.before or {k: p.cpu().numpy() for k, p in before.items()}
            early = self.probing.tighten(side, replace(step, before=weights), batch, found, drift)
        found, guard = (found, None) if side.limit is None else self._as_yielded(step, found)
        self._update(step, clipped=guard is not None)
        for name, p in real.items():
            move = before[name].neg_().add_(p.detach())
            found[Key("update", name)] = bound.track(move, bound.error(p).clone())
        expected = read_expected(bound, found)
        self.probes = partial(self._probed, step, batch, guard)
        if early.expected:
            expected = {key: replace(e, probed=True) for key, e in expected.items()}
            self.probes = lambda torchs: Probed({}, early.work)
        if kinked and guard is None and not self.planted:
            expected |= self.ties.refuted(step, batch, expected)
        self._check_torch(step, batch, expected)
        if LOSS_AFTER_UPDATE in self.variants:
            side.load(step.after)
            expected |= read_expected(bound, {LOSS: side.backward(batch)})
        gradients = (e for key, e in expected.items() if key.stage == "backward")
        self.smooth = self.smooth and not (kinked or bound.maxima) and all(map(_tight, gradients))
        bound.kinks, bound.ties, bound.maxima, bound.scattered = [], [], [], []
        bound.undecided, bound.spilt = False, 0.0
        # Past the root of the largest float, a product can overflow in any correct code.
        in_range = abs(expected[LOSS].value).max() < math.sqrt(self.precision.largest)
        return expected if in_range else None
