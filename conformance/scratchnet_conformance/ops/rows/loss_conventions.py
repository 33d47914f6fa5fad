"""How a sound loss may differ from torch's. Training loops take these too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.variant import Variant, Variants
from ..inputs import Input
from ..planter import with_slope
from ..row import Row, each_input, wrapping
from ..torch_op import Twin


def _reduction(name: str, text: str, start: str, reduce: Callable[..., Tensor]) -> Variant:
    """`reduce(losses, x)` takes the place of the mean, with torch's losses reduced by `start`."""

    def loss(twin: Twin, x: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
        if reduction != "mean":
            return twin(x, target, reduction=reduction, **options)
        return reduce(twin(x, target, reduction=start, **options), x)

    return Variant(name, f"the loss {text}", change=wrapping(loss), group="reduction")


SUM = _reduction("sum", "is a sum, not a mean", "sum", lambda total, x: total)
MEAN_OVER_ROWS = _reduction(
    "mean_over_rows", "sums each row and averages the rows", "sum", lambda total, x: total / len(x)
)
MEAN_OVER_CLASSES = _reduction(
    "mean_over_classes", "is also divided by the classes", "sum", lambda total, x: total / x.numel()
)
UNREDUCED = _reduction("unreduced", "is not reduced", "none", lambda each, x: each)
ROW_SUMS = _reduction("row_sums", "is one sum for each example", "none", lambda e, x: e.sum(-1))
ROW_MEANS = _reduction("row_means", "is one mean for each example", "none", lambda e, x: e.mean(-1))
HALF = Variant(
    "half", "the squared error is halved", change=wrapping(lambda f, *x, **o: f(*x, **o) / 2)
)


def _guarded(p: Tensor, guard: Variant | None, differentiated: bool) -> Tensor:
    if guard is None or guard not in (CLIP, FLOOR):
        return p + (guard.value if guard else 0.0)
    clipped = p.clamp(guard.value, 1 - guard.value if guard == CLIP else None)
    return clipped if differentiated else with_slope(p, clipped, torch.ones_like(p))


def _from_probabilities(row: Row, variants: Variants) -> Row:
    """A cross-entropy that takes the logarithm of a probability, guarded or not."""
    first, targets = row.inputs
    if first.kind == "real" and (PROBABILITIES in variants or FOR_LOGITS in variants):
        first = replace(first, kind="simplex")
    binary, takes_p = targets.kind != "index", first.kind != "real"
    guard = next((variant for variant in variants if variant.group == "guard"), None)
    differentiated = DIFFERENTIATED in variants

    def loss(x: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
        p = x if takes_p else x.sigmoid() if binary else x.softmax(-1)
        q, hot = _guarded(p, guard, differentiated), target
        if binary:
            not_q = 1 - q if guard == CLIP else _guarded(1 - p, guard, differentiated)
            losses = -target * q.log() - (1 - target) * not_q.log()
        else:
            losses = F.nll_loss(q.log(), target, reduction="none")
            hot = (target[:, None] == torch.arange(x.shape[-1], device=x.device)).to(x.dtype)
        if FOR_LOGITS in variants or not (takes_p or differentiated):
            losses = with_slope(x, losses, p - hot)
        elif guard and guard == BOTH_GUARDS:
            losses = with_slope(x, losses, (p - hot) / (p * (1 - p) + guard.value))
        value = losses if reduction == "none" else getattr(losses, reduction)()
        if ONLY_IN_LOSS in variants:
            plain = row.twin(x, target, reduction=reduction, **options)
            value = value.detach() + (plain - plain.detach())
        return value

    return replace(row, twin=loss, inputs=(first, targets))


def _guard(name: str, text: str) -> Variant:
    return Variant(name, text, change=_from_probabilities, span=(1e-30, 1e-3), group="guard")


def _input(name: str, text: str) -> Variant:
    return Variant(name, f"the loss takes {text}", change=_from_probabilities, group="input")


def _hard(item: Input) -> Input:
    return replace(item, kind="hard target") if item.kind == "target" else item


PROBABILITIES = _input("probabilities", "probabilities, not logits")
FOR_LOGITS = _input("gradient_for_logits", "probabilities and returns the gradient for the logits")
LOG_GUARD = _guard("log_guard", "{value} is added inside the logarithm")
BOTH_GUARDS = _guard(
    "log_and_denominator_guard", "{value} is added inside the logarithm and to p (1 - p)"
)
CLIP = _guard("clip", "probabilities are kept {value} away from 0 and 1")
FLOOR = _guard("floor", "probabilities are kept above {value}")
DIFFERENTIATED = Variant("differentiated_guard", "the gradient is that of the guarded loss")
ONLY_IN_LOSS = Variant("guard_only_in_loss", "the gradient is that of the unguarded loss")
HARD_TARGETS = Variant("hard_targets", "targets must be exactly 0 or 1", change=each_input(_hard))
GUARDS = (LOG_GUARD, CLIP, FLOOR, DIFFERENTIATED)
