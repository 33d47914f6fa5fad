"""Both sides left to themselves, against how far torch drifts from itself under rounding noise."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from scratchnet.ops import Array

from ..core.arrays import to_torch
from .side import Setting, Side

TWINS = 3
NOISE = 2  # in eps, on every parameter and gradient at every step
MARGIN = 10
CURVE_POINTS = 500


def thinned(curves: dict[str, list[float]]) -> dict[str, list[float]]:
    """Evenly spaced points, the last among them."""
    count = len(curves["step"])
    kept = np.unique(np.linspace(0, count - 1, min(count, CURVE_POINTS)).astype(int))
    return {name: [curve[index] for index in kept] for name, curve in curves.items()}


class FreeRun:
    def __init__(self, setting: Setting, seed: int) -> None:
        self.torch, *self.twins = (Side(setting) for _ in range(TWINS + 1))
        self.due: list[Sequence[Array]] = []  # the batch that torch's loop takes next
        self.losses = self.torch.train(iter(self.due.pop, None), setting.steps)
        self.eps = setting.precision.eps
        self.rng = np.random.default_rng(seed)
        # One long stretch of noise, read from a new place each time, costs nothing to draw.
        self.noise = torch.empty(0)
        names = ("step", "your loss", "torch's loss", "your drift", "torch's own drift")
        self.curves: dict[str, list[float]] = {name: [] for name in names}
        self.allowed = self.seconds = 0.0
        self.exceeded_at: int | None = None
        self.ends_within = True
        for twin in self.twins:
            for module in twin.model.modules():
                module.register_forward_hook(self._jostle_each_example)

    def _jostle_each_example(self, module: object, inputs: object, output: object) -> None:
        """Examples' shares of a gradient can cancel, and then their rounding is what is left."""
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(lambda g: g.addcmul(self._noise_like(g), g))

    def _noise_like(self, tensor: Tensor) -> Tensor:
        if len(self.noise) < 2 * tensor.numel():
            noise = self.rng.standard_normal(2 * tensor.numel() + 1000) * NOISE * self.eps
            self.noise = torch.from_numpy(noise).to(tensor)
        start = int(self.rng.integers(len(self.noise) - tensor.numel()))
        return self.noise[start : start + tensor.numel()].view(tensor.shape)

    def _jostle(self, side: Side, batch: Sequence[Array]) -> None:
        side.backward(batch)
        learning = [p for p in side.trained.values() if p.grad is not None]
        for gradient in side.gradients.values():
            gradient.addcmul_(self._noise_like(gradient), gradient.abs().max())
        groups = side.stepper.optimizer.param_groups
        sensitivity = max(map(side.stepper.sensitivity, groups))
        before = [p.detach().clone() for p in learning]
        side.clip()
        side.update()
        for p, old in zip(learning, before):
            size = old.sub_(p.data).abs_().mul_(sensitivity).add_(p.data.abs())
            p.data.addcmul_(self._noise_like(p), size)

    def advance(self, batch: Sequence[Array]) -> Tensor:
        """One step of torch and of its twins. Returns torch's loss."""
        started = time.perf_counter()
        self.due.append(batch)
        loss = next(self.losses)
        self.seconds += time.perf_counter() - started
        for twin in self.twins:
            self._jostle(twin, batch)
        return loss

    def measure(
        self, step: int, loss: float, torchs_loss: Tensor, params: dict[str, Array]
    ) -> None:
        ours = {name: p.detach() for name, p in self.torch.trained.items()}

        def drift(others: dict[str, Tensor]) -> Tensor:
            return torch.stack(
                [(others[k].detach() - p).abs().max() for k, p in ours.items()]
            ).max()

        mine = drift({name: to_torch(params[name], self.torch.device) for name in ours})
        own = torch.stack([drift(twin.trained) for twin in self.twins]).max()
        numbers = torch.stack([torchs_loss.reshape(()), mine.to(own.dtype), own]).tolist()
        for curve, number in zip(self.curves.values(), (step, loss, *numbers)):
            curve.append(number)
        self.allowed = max(
            self.allowed, MARGIN * numbers[2] if math.isfinite(numbers[2]) else math.inf
        )
        self.ends_within = not numbers[1] > self.allowed
        if self.exceeded_at is None and not self.ends_within:
            self.exceeded_at = step
