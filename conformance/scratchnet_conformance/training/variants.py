"""How a training loop may differ from torch's, by convention or by a bug."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.example import Example
from ..core.layout import CHANNELS_LAST, DENSE_LAYOUTS, ONE_HOT
from ..core.report import CauseKind
from ..core.variant import EPS, Variant, Variants, changed
from ..ops.planter import with_slope
from ..ops.row import Row, wrapping
from ..ops.rows import OPS
from ..ops.rows import loss_conventions as c
from ..ops.rows.activations import FROM_OUTPUT
from ..ops.rows.losses import COLUMNS_HIT, CROSSED, crossed, whole_columns
from ..optimizers.variants import SWITCHES

Loss = Callable[[Tensor, Tensor], Tensor]
GUARDABLE = {
    "binary_cross_entropy": (F.binary_cross_entropy, nn.BCELoss),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss),
    "cross_entropy": (F.cross_entropy, nn.CrossEntropyLoss),
}
GUARDS, GUARD_GRADIENTS = (c.LOG_GUARD, c.CLIP, c.FLOOR), (c.ONLY_IN_LOSS, c.DIFFERENTIATED)
SCALES = (c.SUM, c.MEAN_OVER_ROWS, c.MEAN_OVER_CLASSES, c.HALF)
LOSS_AFTER_UPDATE = Variant("loss_after_update", "the loss is measured after the update")
CONVENTIONS = (
    *(*DENSE_LAYOUTS, ONE_HOT, CHANNELS_LAST, *GUARDS, *GUARD_GRADIENTS, *SCALES),
    *(LOSS_AFTER_UPDATE, *(variant for variant, _ in SWITCHES if not variant.cause), EPS),
)


def guardable(loss: Loss) -> str:
    return next((name for name, forms in GUARDABLE.items() if {loss, type(loss)} & {*forms}), "")


def loss_under(loss: Loss, variants: Variants) -> Loss:
    """The loss becomes a row, so that it takes the same changes as the op does."""
    name = guardable(loss)

    def twin(output: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        if name == "binary_cross_entropy":
            # torch refuses a NaN probability, fatally on a GPU. A diverged run should just say NaN.
            lost = output.isnan()
            value = loss(output.masked_fill(lost, 0.5), target).masked_fill(lost.any(), math.nan)
        else:
            value = loss(output, target)
        return value * target.numel() if reduction == "sum" else value

    row = replace(OPS[name], twin=twin) if name else Row(twin, ())
    return changed(row, tuple(v for v in variants if name or v not in GUARDS)).twin


def _crossing(twin: Loss, output: Tensor, target: Tensor, **options: Any) -> Any:
    column = output.shape == target.shape == (len(target), 1)
    return (partial(crossed, twin) if column else twin)(output, target, **options)


def _bug(cause: CauseKind, text: str, value: Any = None, name: str = "") -> Variant:
    return Variant(name or text, text, cause, value=value, stage="backward")


CROSSING = Variant(CROSSED, CROSSED, "shape", wrapping(_crossing), stage="forward")
STALE_WEIGHTS = _bug("stale-weights", "weights are updated before the gradient passes through them")
UNTRANSPOSED = _bug("transpose", "the backward uses a square weight the wrong way round")
# Its value is how the names of those gradients end.
NEVER_ZEROED = _bug("leftover-state", "the {value} gradients add up from step to step, never reset")
WRONG_SLOPE = _bug("wrong-function", "wrong slope")  # its value is a Bend

EARLY_SCHEDULE, LATE_SCHEDULE = (
    Variant(way, f"the schedule is one step {way}", "schedule", stage="update")
    for way in ("ahead", "behind")
)


def _in_parts(split: Any, shown: bool, twin: Loss, output: Tensor, target: Tensor) -> Tensor:
    means = torch.stack([twin(*part) for part in zip(split(output), split(target))]).mean()
    return means if shown else twin(output, target).detach() + (means - means.detach())


def accumulation_bugs(in_the_loss: bool, example: Example) -> Iterator[Variant]:
    ways = {f"{n} parts": partial(torch.tensor_split, sections=n) for n in (2, 3, 4)}
    ways |= {
        f"parts of {n}": partial(torch.split, split_size_or_sections=n) for n in (2, 3, 4, 5, 8, 16)
    }
    counted = [torch.from_numpy(batch[-1] != -100) for batch in example.batches]
    for how, split in ways.items():
        if all(len({int(part.sum()) for part in split(y)}) == 1 for y in counted):
            continue  # equal counts would make it right
        text = f"means over {how} of a batch are averaged, though their counts differ"
        yield Variant(text, text, "accumulation", wrapping(partial(_in_parts, split, in_the_loss)))


# Each activation's derivative in terms of the output.
SLOPES: dict[type, Callable[[Tensor], Tensor]] = {
    nn.Sigmoid: FROM_OUTPUT["sigmoid"],
    nn.Tanh: FROM_OUTPUT["tanh"],
    nn.ReLU: lambda y: (y > 0).to(y.dtype),
}
# What the code takes for the slope, given the module, its input and its output.
MISTAKES: list[tuple[CauseKind, str, Callable[[Any, Tensor, Tensor], Tensor]]] = [
    ("missing-term", "is left out, or is 1 everywhere", lambda m, x, y: x.new_ones(x.shape)),
    (
        "wrong-argument",
        "is written for the output but given the input",
        lambda m, x, y: SLOPES[type(m)](x),
    ),
    ("wrong-function", "is that of a sigmoid", lambda m, x, y: SLOPES[nn.Sigmoid](y)),
    ("wrong-function", "is that of tanh", lambda m, x, y: SLOPES[nn.Tanh](y)),
    (
        "wrong-argument",
        "is written for the input but given the output",
        lambda m, x, y: SLOPES[type(m)](m.forward(y)),
    ),
]
PLACES = {
    "the hidden activations'": slice(-1),
    "the last activation's": slice(-1, None),
    "each activation's": slice(None),
}


@dataclass(frozen=True)
class Bend:
    slope: Callable[[Any, Tensor, Tensor], Tensor]
    modules: slice

    def apply(self, model: nn.Module) -> None:
        for module in (m for m in list(model.modules())[self.modules] if type(m) in SLOPES):
            module.register_forward_hook(
                lambda m, xs, y: with_slope(xs[0], y, self.slope(m, xs[0], y))
            )


def backward_bugs(model: nn.Module) -> Iterator[Variant]:
    yield STALE_WEIGHTS
    yield Variant(COLUMNS_HIT, COLUMNS_HIT, "wrong-axis", wrapping(whole_columns), stage="backward")
    yield replace(NEVER_ZEROED, value="", text="gradients add up from step to step, never reset")
    yield from (NEVER_ZEROED.at("bias"), NEVER_ZEROED.at("weight"), UNTRANSPOSED)
    masks = any(isinstance(module, nn.ReLU) for module in model.modules())
    for cause, text, slope in MISTAKES * any(type(m) in SLOPES for m in model.modules()):
        for whose, modules in PLACES.items():
            kind = "mask" if masks and cause == "missing-term" and "hidden" in whose else cause
            yield _bug(kind, f"{whose} slope {text}", Bend(slope, modules), WRONG_SLOPE.name)
