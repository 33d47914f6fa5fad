"""How a sound loss may differ from torch's. Training loops take these too."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.variant import Variant, Variants
from ...oracle.bound import as_one_step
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


def _guarded_log(p: Tensor, guard: Variant | None, differentiated: bool) -> Tensor:
    """Taken as one step, since rounding never gets it past the guard."""
    size, clipping = guard.value if guard else 0.0, guard in (CLIP, FLOOR)

    def guarded(q: Tensor) -> Tensor:
        return q.clamp(size, 1 - size if guard == CLIP else None) if clipping else q.clamp(0) + size

    slope = as_one_step(lambda q: 1 / guarded(q), p)
    if clipping and differentiated:
        p = guarded(p)
    return with_slope(p, as_one_step(lambda q: guarded(q).log(), p), slope)


def _log_of_rest(p: Tensor, guard: Variant | None, differentiated: bool) -> Tensor:
    if guard is None or guard != CLIP:
        return _guarded_log(1 - p, guard, differentiated)
    # Clipping p comes first, and 1 - p is then no more exact than that limit near 1 is.
    clipped = p.clamp(guard.value, 1 - guard.value)
    clipped = clipped if differentiated else with_slope(p, clipped, torch.ones_like(p))
    return _guarded_log(1 - clipped, FLOOR.at(guard.value / 2), False)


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
        log_p, hot = _guarded_log(p, guard, differentiated), target
        if binary:
            losses = -target * log_p - (1 - target) * _log_of_rest(p, guard, differentiated)
        else:
            losses = F.nll_loss(log_p, target, reduction="none")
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
