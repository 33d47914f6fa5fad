"""One torch copy of the model with its optimiser, bounded or plain."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require, require_known
from scratchnet_reference import Twin

from ..core.arrays import to_torch
from ..core.candidate import Step
from ..core.example import Example
from ..core.expected import Key
from ..core.precision import Precision
from ..core.variant import FIXED_MASK, Variants, options_of, value_of
from ..ops.torch_op import flattened
from ..optimizers.stepper import Stepper
from ..optimizers.variants import FIXED_RATE
from ..oracle.bound import Bound
from . import clipping
from .candidate import LOSS
from .dropout import Masks
from .variants import EARLY_SCHEDULE, LATE_SCHEDULE, WRONG_SLOPE, loss_under


@dataclass(frozen=True)
class Setting:
    """What every copy of one run starts from."""

    twin: Twin
    example: Example
    variants: Variants
    device: torch.device
    precision: Precision
    steps: int  # over which a schedule runs
    scheduler: Any = None  # the caller's, as check_training takes them
    clip: Any = None

    @cached_property
    def masks(self) -> Masks:
        return Masks(FIXED_MASK in self.variants)


def applied(model: Any, packing: Sequence[str], inputs: Sequence[Tensor]) -> Any:
    return model(**dict(zip(packing, inputs))) if packing and packing[0] else model(*inputs)


def _optimizer_of(twin: Twin, model: torch.nn.Module) -> Optimizer:
    """It steps the copy, even if it was built from the caller's module."""
    optimizer = twin.optimizer(model.parameters())
    require(isinstance(optimizer, Optimizer), "optimizer= must return an optimiser of torch.optim")
    ours = {id(p): p for p in model.parameters()}
    ours |= {id(theirs): p for theirs, p in zip(twin.model.parameters(), model.parameters())}
    if any(ours.get(id(p)) is not p for group in optimizer.param_groups for p in group["params"]):
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            known = all(id(p) in ours for p in group["params"])
            require(known, "optimizer= steps parameters that are not those of like=")
            group["params"] = [ours[id(p)] for p in group["params"]]
        optimizer.load_state_dict(state)
    return optimizer


class Side:
    def __init__(self, setting: Setting, bound: Bound | None = None) -> None:
        twin, variants, self.device = setting.twin, setting.variants, setting.device
        self.bound, self.dtype = bound, "float64" if bound else setting.precision.held
        self.model = copy.deepcopy(twin.model).to(self.device, getattr(torch, self.dtype))
        if bend := value_of(WRONG_SLOPE, variants):
            bend.apply(self.model)
        setting.masks.install(self.model)
        self.several = any(setting.example.packing) or any(b[2:] for b in setting.example.batches)
        apply: Any = partial(applied, self.model, setting.example.packing)
        apply = apply if self.several else self.model
        self.twin = replace(twin, model=apply, loss=loss_under(twin.loss, variants))
        self.state: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self.trained = {name: self.state[name] for name in setting.example.learns}
        real = (name for name, buffer in self.model.named_buffers() if buffer.is_floating_point())
        self.buffers = {name: self.state[name] for name in real if name in self.state}
        self.watched: dict[str, list[Tensor]] = {}  # by layer, the output of each of its calls
        self.load(setting.example.inputs)
        optimizer = _optimizer_of(twin, self.model)
        for group in optimizer.param_groups:
            group.update(options_of(variants))
        schedule = setting.scheduler or partial(twin.scheduler, steps=setting.steps)
        self.scheduler = None if FIXED_RATE in variants else schedule(optimizer)
        self.plain = not (variants or setting.scheduler or setting.clip or self.several)
        self.limit, self.variants, self.loss = setting.clip, variants, torch.zeros(())
        if self.scheduler and EARLY_SCHEDULE in variants:
            self.scheduler.step()
        self.stepper = Stepper(optimizer, variants, bound)
        self.tracking: Any = bound or nullcontext()

    def load(self, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            self.state[name].data.copy_(torch.from_numpy(array))
            if self.bound:
                self.bound.forget(self.state[name])

    def tensors(self, batch: Sequence[Array]) -> list[Tensor]:
        return [to_torch(array, self.device, self.dtype) for array in batch]

    def _keep(self, name: str, layer: Any, inputs: Any, output: Any) -> None:
        # Moved to the end, so that the layers come in the order in which they finish.
        self.watched[name] = self.watched.pop(name)
        self.watched[name] += [y.detach().clone() for y in flattened(output)][:1]

    def watch(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name not in self.watched):
            require_known(name, layers := dict(self.model.named_modules()), "layer")
            layers[name].register_forward_hook(partial(self._keep, name))
            self.watched[name] = []

    def start(self, batch: Sequence[Array]) -> tuple[Any, Tensor]:
        self.model.zero_grad()
        self.watched = {name: [] for name in self.watched}
        *inputs, target = self.tensors(batch)
        return inputs if self.several else inputs[0], target

    def backward(self, batch: Sequence[Array]) -> Tensor:
        inputs, target = self.start(batch)
        with self.tracking:
            self.loss = self.twin.backward(inputs, target)
        return self.loss

    def found(self, loss: Tensor, step: Step) -> dict[Key, Tensor]:
        """The outputs that the step has too, the loss and the gradients."""
        found = {}
        for name, calls in self.watched.items():
            if calls and (key := Key.output_of(name)) in step.results:
                with self.tracking:
                    found[key] = torch.cat([y.flatten() for y in calls]) if calls[1:] else calls[0]
        return found | {LOSS: loss} | {Key("backward", k): g for k, g in self.gradients.items()}

    @property
    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad for name, p in self.trained.items() if p.grad is not None}

    def clip(self, guard: float | None = None) -> None:
        learning = [self.trained[name] for name in self.gradients]
        clipping.clip(learning, self.limit, self.variants, self.tracking, guard)

    def update(self) -> None:
        self.stepper.step()
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(self.loss)
        elif self.scheduler and not (self.stepper.steps == 1 and LATE_SCHEDULE in self.variants):
            self.scheduler.step()

    def train(self, batches: Iterable[Sequence[Array]], steps: int) -> Iterator[Tensor]:
        """The twin's own loop, unless the check asks for something that it does not do."""
        if self.plain and self.stepper.family:
            twin = replace(self.twin, optimizer=lambda _: self.stepper.optimizer)
            yield from twin.train(map(self.start, batches), steps)
            return
        for batch in batches:
            loss = self.backward(batch)
            self.clip()
            self.update()
            yield loss
