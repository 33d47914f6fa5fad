"""The loop draws its own dropout masks. Torch's side takes them from the outputs that it yields."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from scratchnet.ops import Array

from ..core.arrays import from_torch, to_torch
from ..core.candidate import Breakage, Step
from ..core.report import Undecidable
from ..ops.masks import completed, flaw_of, too_alike

# With the number of axes of an image, whose places are all dropped together.
KINDS: dict[type, int] = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}
Use = tuple[str, int]  # a module, and which of its calls in one forward


def dropouts(model: nn.Module) -> dict[str, Any]:
    layers = (pair for pair in model.named_modules() if type(pair[1]) in KINDS)
    return {name: layer for name, layer in layers if layer.training and layer.p}


class Masks:
    """Those of the present step, for every copy of the model."""

    def __init__(self, may_repeat: bool) -> None:
        self.may_repeat, self.calls = may_repeat, Counter[str]()
        self.outputs: dict[str, list[Array]] = {}
        self.kept: dict[Use, Array] = {}
        self.last: dict[Use, Array] = {}
        self.unseen: dict[Use, Array] = {}  # where the input is zero, and so the output is anyway

    def install(self, model: nn.Module) -> None:
        for name, layer in (found := dropouts(model)).items():
            layer.forward = partial(self._forward, name, layer)
        if found:
            model.register_forward_pre_hook(lambda *_: self.calls.clear())

    def begin(self, step: Step, afresh: bool = False) -> None:
        self.last = {} if afresh else self.kept
        self.outputs, self.kept, self.unseen = step.outputs, {}, {}

    def _read(self, use: Use, layer: Any, x: Array) -> Array:
        name, call = use
        if call >= len(given := self.outputs.get(name, ())):
            what = f"a list of the outputs of {name}" if call else f"the output of {name}"
            raise Undecidable(f"its dropout mask is unknown: yield {what} in a fourth item")
        if given[call].shape != x.shape:
            text = f"the output of {name} has shape {given[call].shape}; expected {x.shape}"
            raise Breakage("contract", text, "forward")
        image = tuple(range(x.ndim - KINDS[type(layer)], x.ndim))
        kept = (given[call] != 0).any(image, keepdims=True)
        unseen = (x == 0).all(image, keepdims=True) & ~kept & (given[call].dtype.kind != "b")
        self.unseen |= {use: unseen} if unseen.any() else {}
        kept = completed(kept, unseen, layer.p)
        if flaw := flaw_of(kept, layer.p):
            raise Breakage("mask", f"in {name}, {flaw.text}", "forward")
        last = self.last.get(use, kept[:0])
        if last.shape == kept.shape and not self.may_repeat and too_alike(kept, last, layer.p):
            raise Breakage("mask", f"{name} draws the same mask as in the last step", "forward")
        return np.asarray(kept)

    def _forward(self, name: str, layer: Any, x: Tensor) -> Tensor:
        use = name, self.calls[name]
        self.calls[name] += 1
        if use not in self.kept:
            self.kept[use] = self._read(use, layer, from_torch([x])[0])
        kept: Tensor = to_torch(self.kept[use], x.device)
        return x * kept / float((1 - layer.p) or 1)

    def require_known(self, gradients: Any) -> None:
        """After a ReLU it makes no difference what a mask does to a zero. Elsewhere it may."""
        if not self.unseen:
            return
        kept, usual = self.kept, gradients()
        self.kept = kept | {use: kept[use] ^ unseen for use, unseen in self.unseen.items()}
        other, self.kept = gradients(), kept
        if not all(np.array_equal(usual[key], other[key], equal_nan=True) for key in usual):
            names = ", ".join(dict.fromkeys(name for name, _ in self.unseen))
            raise Undecidable(f"zeros hide the mask of {names}: yield the mask itself, as booleans")
