"""Tensors that show what a kernel does to memory: each lies amid poison, with real strides."""

import math
from typing import Any

import torch
from torch import Tensor

from ..oracle.bound.tracker import Watcher

MARGINS = (1024, 32768)  # elements on each side: what a tile of 128 rows overshoots, within these
FENCE = 96  # behind a new tensor. Unlike a NaN, it shows when something is added to it
UNWRITTEN = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
ZEROED = {"zeros", "zeros_like", "new_zeros"}
# Each way to lie in memory, with the fewest axes at which it differs from the plain one.
LAYOUTS = {"transposed": 2, "permuted": 3, "padded": 1, "sliced": 3, "strided": 1}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _margin(tensor: Tensor) -> int:
    return min(max(128 * (tensor.shape or [1])[-1], MARGINS[0]), MARGINS[1])


def _span(shape: Any, strides: Any) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def _placed(buffer: Tensor, start: int, shape: Any, strides: Any) -> Tensor:
    """Autograd does not take it for a view, and so lets it be edited in place."""
    return buffer.new_empty(0).set_(buffer.untyped_storage(), start, shape, strides)


def _strides(values: Tensor, layout: str) -> list[int]:
    order, lengths, stride = [*range(values.dim())], [*values.shape], 1 + (layout == "strided")
    if layout in ("transposed", "permuted") and len(order) >= (depth := LAYOUTS[layout]):
        order[-depth], order[1 - depth] = order[1 - depth], order[-depth]
    if layout == "padded" and lengths:  # as in one part of a fused projection
        lengths[-1] += 3
    if layout == "sliced":  # as in the filled part of a cache
        lengths[1:-1] = [length + 1 for length in lengths[1:-1]]
    strides = [0] * len(order)
    for axis in reversed(order):
        if layout != "expanded" or not values.eq(values.narrow(axis, 0, 1)).all():
            strides[axis], stride = stride, stride * lengths[axis]
    return strides


class Loan:
    """A tensor that is handed to the candidate, and what its memory held at the time."""

    def __init__(self, name: str, values: Tensor, layout: str, poisoned: bool) -> None:
        strides, margin = _strides(values, layout), _margin(values)
        # A wild index would crash the device, so the poison is only for real numbers.
        poison = math.nan if poisoned and values.is_floating_point() else 0
        self.name, self.form = name, (values.shape, strides, margin + (layout == "padded"))
        self.buffer = values.new_full((_span(values.shape, strides) + 2 * margin,), poison)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        self.buffer.as_strided(*self.form)[distinct] = values[distinct]
        self.tensor = _placed(self.buffer, self.form[2], values.shape, strides)
        self.held = self._bits().clone()

    def _bits(self) -> Tensor:
        return self.buffer.view(_BITS[self.buffer.element_size()])

    def damage(self) -> tuple[bool, bool]:
        """Whether it was edited, and whether the memory around it was."""
        if torch.equal(self._bits(), self.held):
            return False, False
        changed = self._bits() != self.held
        edited = bool(changed.as_strided(*self.form).any())
        changed.as_strided(*self.form).fill_(False)
        return edited, bool(changed.any())


class Allocations(Watcher):
    """Fills what `torch.empty` and its kin give, and puts a fence behind each new tensor."""

    def __init__(self, poisoned: bool) -> None:
        super().__init__()
        self.blank = math.nan if poisoned else 0.0
        self.fenced: list[tuple[Tensor, torch.Size, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if (name := func.__name__.partition(".")[0]) not in UNWRITTEN and name not in ZEROED:
            return made
        plain = type(made) is Tensor and made.layout == torch.strided and not made.is_meta
        if not (plain and made.is_floating_point() and made.numel()) or "out" in (kwargs or ()):
            return made
        span = _span(made.shape, made.stride())
        buffer = made.new_full((span + _margin(made),), FENCE)
        buffer[:span] = self.blank if name in UNWRITTEN else 0.0
        tensor = _placed(buffer, 0, made.shape, made.stride())
        self.fenced.append((tensor, made.shape, buffer[span:]))
        return tensor

    def overrun(self) -> torch.Size | None:
        """The shape of a tensor whose fence is broken. One that was resized may take it over."""
        kept = (entry for entry in self.fenced if entry[0].numel() == entry[1].numel())
        return next((shape for _, shape, fence in kept if fence.ne(FENCE).any()), None)
