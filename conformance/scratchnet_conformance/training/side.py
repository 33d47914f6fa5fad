"""One torch copy of the model with its optimiser, bounded or plain."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scratchnet.data.examples import Batch
from scratchnet.ops import Array
from scratchnet_reference import Twin

from ..bound import Bound
from ..conventions import Accepted
from ..device import to_torch
from ..ops.variants import GUARD_NAMES, from_probabilities
from ..optimizers.stepper import FIXED_RATE, Stepper
from .candidate import Case

Loss = Callable[[Tensor, Tensor], Tensor]
# By convention: how many times torch's mean the loss is.
SCALES: dict[str, Callable[[Tensor, Tensor], float]] = {
    "sum": lambda output, target: target.numel(),
    "mean_over_rows": lambda output, target: target.numel() / len(target),
    "mean_over_classes": lambda output, target: target.numel() / output.numel(),
    "half": lambda output, target: 0.5,
}
GUARDABLE = {
    "binary_cross_entropy": (F.binary_cross_entropy, nn.BCELoss),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    "cross_entropy": (F.cross_entropy, nn.CrossEntropyLoss),
}


def guardable(loss: Loss) -> str:
    return next((name for name, forms in GUARDABLE.items() if {loss, type(loss)} & {*forms}), "")


def _letting_nan_through(loss: Loss) -> Loss:
    """torch refuses a NaN probability, fatally on a GPU. A diverged run should just say NaN."""

    def tolerant(p: Tensor, target: Tensor) -> Tensor:
        lost = p.isnan()
        return loss(p.masked_fill(lost, 0.5), target).masked_fill(lost.any(), math.nan)

    return tolerant


def _under(loss: Loss, accepted: Accepted) -> Loss:
    name, scales = guardable(loss), [SCALES[key] for key in SCALES if key in accepted]
    loss = _letting_nan_through(loss) if name == "binary_cross_entropy" else loss
    guarded = name and accepted.keys() & set(GUARD_NAMES) and from_probabilities(name, accepted)

    def conventional(output: Tensor, target: Tensor) -> Tensor:
        if "crossed" in accepted and output.shape == target.shape == (len(target), 1):
            output, target = torch.broadcast_tensors(output, target.flatten())
        value: Tensor = (guarded or loss)(output, target)
        if guarded and "guard_only_in_loss" in accepted:
            plain = loss(output, target)
            value = value.detach() + (plain - plain.detach())
        for scale in scales:
            value = value * scale(output, target)
        return value

    return conventional if guarded or scales or "crossed" in accepted else loss


class Side:
    def __init__(
        self,
        twin: Twin,
        case: Case,
        accepted: Accepted,
        device: torch.device,
        dtype: str,
        bound: Bound | None = None,
        steps: int = 0,
    ) -> None:
        self.device, self.dtype, self.bound = device, dtype, bound
        self.model = copy.deepcopy(twin.model).to(device, getattr(torch, dtype))
        self.twin = replace(twin, model=self.model, loss=_under(twin.loss, accepted))
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self.trained = {name: self.state[name] for name in case.trained}
        self.load(case.params)
        optimizer = twin.optimizer(self.model.parameters())
        for group in optimizer.param_groups if "eps" in accepted else ():
            group["eps"] = accepted["eps"]
        steps = steps or len(case.batches)
        self.scheduler = None if FIXED_RATE in accepted else twin.scheduler(optimizer, steps)
        self.stepper = Stepper(optimizer, accepted, bound)
        self.tracking: Any = bound or nullcontext()

    def load(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            self.state[name].data.copy_(torch.from_numpy(array))
            if self.bound:
                self.bound.forget(self.state[name])

    def tensors(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, target = (to_torch(array, self.device, self.dtype) for array in batch)
        return x, target

    def backward(self, batch: Batch) -> Tensor:
        self.model.zero_grad()
        x, target = self.tensors(batch)
        with self.tracking:
            return self.twin.backward(x, target)

    def update(self, grads: dict[str, Array] | None = None) -> None:
        for name, gradient in (grads or {}).items():
            if name in self.trained and self.trained[name].requires_grad:
                self.trained[name].grad = to_torch(gradient, self.device, self.dtype)
        self.stepper.step()
        if self.scheduler:
            self.scheduler.step()
