"""One torch copy of the model with its optimiser, bounded or plain."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from scratchnet.ops import Array
from scratchnet_reference import Twin

from ..core.arrays import to_torch
from ..core.example import Example
from ..core.precision import Precision
from ..core.variant import Variants, options_of, value_of
from ..optimizers.stepper import Stepper
from ..optimizers.variants import FIXED_RATE
from ..oracle.bound import Bound
from .variants import WRONG_SLOPE, loss_under


@dataclass(frozen=True)
class Setting:
    """What every copy of one run starts from."""

    twin: Twin
    example: Example
    variants: Variants
    device: torch.device
    precision: Precision
    steps: int  # over which a schedule runs


class Side:
    def __init__(self, setting: Setting, bound: Bound | None = None) -> None:
        twin, variants, self.device = setting.twin, setting.variants, setting.device
        self.bound, self.dtype = bound, "float64" if bound else setting.precision.name
        self.model = copy.deepcopy(twin.model).to(self.device, getattr(torch, self.dtype))
        if bend := value_of(WRONG_SLOPE, variants):
            bend.apply(self.model)
        self.twin = replace(twin, model=self.model, loss=loss_under(twin.loss, variants))
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self.trained = {name: self.state[name] for name in setting.example.learns}
        self.load(setting.example.inputs)
        optimizer = twin.optimizer(self.model.parameters())
        for group in optimizer.param_groups:
            group.update(options_of(variants))
        scheduled = FIXED_RATE not in variants
        self.scheduler = twin.scheduler(optimizer, setting.steps) if scheduled else None
        self.stepper = Stepper(optimizer, variants, bound)
        self.tracking: Any = bound or nullcontext()

    def load(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            self.state[name].data.copy_(torch.from_numpy(array))
            if self.bound:
                self.bound.forget(self.state[name])

    def tensors(self, batch: Sequence[Array]) -> list[Tensor]:
        return [to_torch(array, self.device, self.dtype) for array in batch]

    def backward(self, batch: Sequence[Array]) -> Tensor:
        self.model.zero_grad()
        x, target = self.tensors(batch)
        with self.tracking:
            return self.twin.backward(x, target)

    @property
    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.trained.items() if p.grad is not None}

    def update(self) -> None:
        self.stepper.step()
        if self.scheduler:
            self.scheduler.step()
