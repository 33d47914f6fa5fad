"""The torch side of each convention that changes the mathematics rather than the layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..conventions import Accepted
from .shapes import Input
from .table import Twin

GUARD_NAMES = ("log_guard", "log_and_denominator_guard", "clip", "floor")
REDUCERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": lambda losses, x: losses.sum(),
    "mean_over_rows": lambda losses, x: losses.sum() / len(x),
    "mean_over_classes": lambda losses, x: losses.sum() / x.numel(),
    "unreduced": lambda losses, x: losses,
    "row_sums": lambda losses, x: losses.sum(-1),
    "row_means": lambda losses, x: losses.mean(-1),
}
AS_OPTIONS: dict[str, dict[str, Any]] = {
    "gelu_tanh": {"approximate": "tanh"},
    "padding_not_counted": {"count_include_pad": False},
}


class _WithSlope(torch.autograd.Function):
    """`value`, but differentiated with respect to x as if its slope were `slope`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g.reshape(*g.shape, *[1] * (ctx.slope.dim() - g.dim())) * ctx.slope, None, None


def with_slope(x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
    return _WithSlope.apply(x, value.detach(), slope.detach())  # type: ignore[no-any-return]


def _guarded(p: Tensor, accepted: Accepted) -> Tensor:
    name = next((name for name in GUARD_NAMES if name in accepted), None)
    size = accepted[name] or 0.0 if name else 0.0
    if name not in ("clip", "floor"):
        return p + size
    clipped = p.clamp(size, 1 - size if name == "clip" else None)
    if "differentiated_guard" in accepted:
        return clipped
    return with_slope(p, clipped, torch.ones_like(p))


def from_probabilities(name: str, accepted: Accepted) -> Twin:
    """A cross-entropy that takes the logarithm of a probability, guarded or not."""
    binary = name.startswith("binary")
    takes_p = name == "binary_cross_entropy" or {"probabilities", "gradient_for_logits"} & {
        *accepted
    }

    def loss(x: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
        if binary:
            p = x if takes_p else x.sigmoid()
            q = _guarded(p, accepted)
            not_q = 1 - q if "clip" in accepted else _guarded(1 - p, accepted)
            losses = -target * q.log() - (1 - target) * not_q.log()
        else:
            p = x if takes_p else x.softmax(-1)
            losses = F.nll_loss(_guarded(p, accepted).log(), target, reduction="none")
            target = (target[:, None] == torch.arange(x.shape[-1], device=x.device)).to(x.dtype)
        if "gradient_for_logits" in accepted or not (takes_p or "differentiated_guard" in accepted):
            losses = with_slope(x, losses, p - target)
        elif guard := accepted.get("log_and_denominator_guard"):
            losses = with_slope(x, losses, (p - target) / (p * (1 - p) + guard))
        return losses if reduction == "none" else getattr(losses, reduction)()

    return loss


def _reduced(twin: Twin, reducer: Callable[[Tensor, Tensor], Tensor]) -> Twin:
    def loss(x: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Any:
        if reduction != "mean":
            return twin(x, target, reduction=reduction, **options)
        return reducer(twin(x, target, reduction="none", **options), x)

    return loss


def _other_statistics(twin: Twin, accepted: Accepted) -> Twin:
    def batch_norm(x: Tensor, *affine: Tensor, momentum: float = 0.1, **options: Any) -> Any:
        momentum = 1 - momentum if "momentum_complement" in accepted else momentum
        running = options.get("running_var")
        if running is None or not options.get("training", True):
            return twin(x, *affine, momentum=momentum, **options)
        if "biased_running_variance" in accepted:
            options["running_var"] = running.clone()
            latest = x.detach().var([0, *range(2, x.dim())], correction=0)
            running.lerp_(latest, momentum)
        return twin(x, *affine, momentum=momentum, **options)

    return batch_norm


def drop_rate(options: dict[str, Any], accepted: Accepted) -> float:
    p = float(options.get("p", 0.5))
    return 1 - p if "keep_probability" in accepted else p


def _other_dropout(twin: Twin, accepted: Accepted) -> Twin:
    def dropout(x: Tensor, training: bool = True, **options: Any) -> Any:
        p = drop_rate(options, accepted)
        if "scaled_at_test_time" in accepted:
            return x * (1.0 if training else 1 - p)
        return twin(x, p, training)

    return dropout


def _halved(twin: Twin) -> Twin:
    return lambda *args, **options: twin(*args, **options) / 2


def _flipped(twin: Twin) -> Twin:
    return lambda x, weight, *rest, **options: twin(x, weight.flip(-2, -1), *rest, **options)


def variant(name: str, twin: Twin, accepted: Accepted) -> Twin:
    """`accepted` holds only conventions that this op's row lists."""
    if accepted.keys() & {"probabilities", "gradient_for_logits", *GUARD_NAMES}:
        twin = from_probabilities(name, accepted)
    for convention in accepted.keys() & REDUCERS.keys():
        twin = _reduced(twin, REDUCERS[convention])
    if accepted.keys() & {"biased_running_variance", "momentum_complement"}:
        twin = _other_statistics(twin, accepted)
    if accepted.keys() & {"scaled_at_test_time", "keep_probability"}:
        twin = _other_dropout(twin, accepted)
    if "half" in accepted:
        twin = _halved(twin)
    return _flipped(twin) if "flipped_kernel" in accepted else twin


def domain(item: Input, first: bool, accepted: Accepted) -> Input:
    """An input as the accepted conventions need it."""
    if first and item.kind == "real" and accepted.keys() & {"probabilities", "gradient_for_logits"}:
        return replace(item, kind="simplex")
    if item.kind == "target" and "hard_targets" in accepted:
        return replace(item, kind="hard target")
    if "single_sequence" in accepted:
        return replace(item, axes=item.axes[-2:])
    if "head_axis" in accepted and len(item.axes) == 3:
        return replace(item, axes=(item.axes[0], "2", *item.axes[1:]))
    if "square_kernel" in accepted and item.axes[-2:] == ("p", "q"):
        return replace(item, axes=(*item.axes[:-1], "p"))
    return item
