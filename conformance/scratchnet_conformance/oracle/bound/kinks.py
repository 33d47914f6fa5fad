"""The lenient rules. Within rounding of a kink or tie, the answer spans every valid subgradient.

A centred bound moves the value to the middle of that span, so that what lies outside still fails.
Otherwise torch's value stays, and the error is twice the jump. A bound with a `pick` takes one
valid subgradient at random instead, and its error stays that of rounding.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .rules import choose, extreme
from .stability import backward_stable
from .sums import accumulate
from .tracker import LENIENT_RULES, RULES, Bound, is_real, name_of, rule

lenient = partial(rule, table=LENIENT_RULES)


class Pick:
    """The random choices of one run. Seed 0 shares ties evenly, and takes torch's side of kinks."""

    def __init__(self, seed: int) -> None:
        self.even, self.generator = not seed, torch.Generator().manual_seed(seed)
        self.sides: dict[Any, Tensor] = {}
        self.odds = 1  # against meeting any one path, where a choice is all or nothing

    def shares(self, like: Tensor) -> Tensor:
        drawn = torch.rand(like.shape, dtype=torch.float64, generator=self.generator)
        return (drawn.fill_(1) if self.even else drawn).to(like.device)

    def side(self, a: Tensor, b: Any, near: Tensor) -> Tensor:
        """-1, 0 or 1, and the same whenever these two are compared."""
        key = a.data_ptr(), b.data_ptr() if isinstance(b, Tensor) else b, near.shape
        if key not in self.sides:
            self.odds *= 3 if near.any() else 1
            self.sides[key] = (3 * self.shares(near)).floor().remainder(3).sub(1) * (not self.even)
        return self.sides[key]


def _near(bound: Bound, distance: Tensor, error: Any) -> Tensor:
    near: Tensor = ~(distance.abs() > error)
    bound.kinks.append(near.any())
    return near


def _spanning(bound: Bound, torchs: Tensor, middle: Tensor, error: Tensor) -> Tensor:
    if bound.centred:
        return bound.rounded(middle, error)
    return bound.rounded(torchs, error.add_((torchs - middle).abs_(), alpha=3))


def _span(bound: Bound, result: Tensor, near: Tensor, one: Tensor, other: Tensor) -> Tensor:
    if bound.pick:
        picked = result if bound.pick.even else torch.lerp(other, one, bound.pick.shares(result))
        return bound.rounded(torch.where(near, picked, result), bound.error(result))
    radius = torch.where(near, (one - other).abs() / 2, 0.0).add_(bound.error(result))
    return _spanning(bound, result, torch.where(near, (one + other) / 2, result), radius)


@rule("elu_backward")
def elu_backward(bound: Bound, op: Any, g: Tensor, *args: Any) -> Tensor:
    alpha, scale, input_scale, is_result, x = args
    result = op(g, *args)
    with bound:
        # Written from the output, y + alpha, the slope is good to eps only in absolute terms.
        below = x.clamp(max=0)
        below = below if is_result else (below * input_scale).expm1() * (alpha * scale)
        left, right = g * (below + alpha * scale) * input_scale, g * scale
    bound.track(result, torch.where(x > 0, bound.error(right), bound.error(left)))
    if not bound.lenient:
        return result  # type: ignore[no-any-return]
    return _span(bound, result, _near(bound, x, bound.error(x)), left, right)


@lenient("threshold_backward")
def relu_backward(bound: Bound, op: Any, g: Tensor, x: Tensor, threshold: float) -> Tensor:
    error = bound.error(x)
    near = _near(bound, (x - threshold).masked_fill_(error == 0, math.inf), error)
    result = RULES["threshold_backward"](bound, op, g, x, threshold)
    bound.error(result).add_(torch.where(near, bound.error(g), 0.0))
    return _span(bound, result, near, g, torch.zeros_like(g))


@lenient("leaky_relu_backward", "hardtanh_backward", "hardswish_backward", "hardsigmoid_backward")
@lenient("softshrink_backward", "hardshrink_backward")
def piecewise(bound: Bound, op: Any, g: Tensor, x: Tensor, *args: Any) -> Tensor:
    result = RULES.get(name_of(op), RULES["pointwise"])(bound, op, g, x, *args)
    reach = bound.error(x) + (bound.tiny + max(map(bound.precision.slack, (0, *args))))
    left, right = op(g, x - reach, *args), op(g, x + reach, *args)
    near = left != right
    bound.kinks.append(near.any())
    bound.error(result).add_(torch.where(near, bound.error(g), 0.0))
    return _span(bound, result, near, left, right)


@lenient("sign", "sgn")
def sign(bound: Bound, op: Any, x: Tensor) -> Tensor:
    near = _near(bound, x, bound.error(x))
    ones = torch.ones_like(x)
    return _span(bound, bound.track(op(x), torch.zeros_like(x)), near, ones, -ones)


def _shake(bound: Bound, x: Tensor) -> Any:
    return (bound.error(x) + 2**20 * bound.tiny) * (2 * bound.pick.shares(x) - 1)


@lenient("scatter_reduce", "index_reduce")
def reduce_by_index(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    bound.scattered += (searched := [args[0], args[3]] * (args[4] in ("amax", "amin")))
    if searched and (pick := bound.pick) and not pick.even:
        # Its backward looks for the maxima again, so the ties are broken where the rivals lie.
        values = torch.cat([x.flatten() for x in searched])
        pick.odds *= int(values.unique(return_counts=True)[1].max())
        for x in (x for x in searched if 0 not in x.stride()):
            x.data.add_(_shake(bound, x))
    return backward_stable(bound, op, *args, **kwargs)


def _stands_alone(among: list[Tensor], x: Tensor, error: Tensor) -> Tensor:
    """Where an element of those that were searched has no rival in any group."""
    pool = torch.cat([tensor.detach().flatten() for tensor in among]).sort().values
    low, high = (x + side * error for side in (-1, 1))
    return torch.searchsorted(pool, high, right=True) - torch.searchsorted(pool, low) == 1


@lenient("gt", "ge", "lt", "le", "eq", "ne")
def comparison(bound: Bound, op: Any, a: Tensor, b: Any) -> Tensor:
    """A flag's error is 1 where rounding could flip it."""
    result: Tensor = op(a, b)
    if not is_real(a):
        return result
    zero: Any = torch.zeros_like if isinstance(b, Tensor) else lambda _: 0
    distance, error = a - b, bound.error(a) + bound.error(b) + bound.precision.slack(b)
    if name_of(op) == "eq" and isinstance(b, Tensor) and bound.maxima and a.shape != b.shape:
        # Looking for the maximum again: that is in doubt only where it has a rival.
        near = distance.abs() <= error
        groups = min(a.shape, b.shape, key=math.prod)
        near &= near.sum_to_size(groups) > 1
        bound.ties.append(near.any())
        if bound.pick:  # some of the rivals, or all where that would be none
            bound.pick.odds *= 2 if near.any() else 1
            some = near & (bound.pick.shares(near) > 0.5)
            return torch.where(near, some | (some.sum_to_size(groups) == 0), result)
    else:
        if name_of(op) == "eq" and bound.scattered and isinstance(b, Tensor):
            if bound.pick:
                return result
            error = torch.where(_stands_alone(bound.scattered, a, error), -1.0, error)
        near = _near(bound, distance, error)
        bound.ties += [near.any()] * isinstance(b, Tensor)
        if bound.pick:
            return torch.where(near, op(side := bound.pick.side(a, b, near), zero(side)), result)
    return bound.track(result, near.double())


@lenient(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")))
def logic(bound: Bound, op: Any, *flags: Any) -> Tensor:
    result: Tensor = op(*flags)
    doubts = [bound.error(flag) for flag in flags]
    if result.dtype is not torch.bool or not any(isinstance(d, Tensor) for d in doubts):
        return result
    low = op(*(flag.bool() & (doubt == 0) for flag, doubt in zip(flags, doubts)))
    high = op(*(flag.bool() | (doubt != 0) for flag, doubt in zip(flags, doubts)))
    return bound.track(result, (low != high).double())


@lenient("where")
def either(bound: Bound, op: Any, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    result: Tensor = choose(bound, op, condition, a, b)
    doubt = bound.error(condition)
    if not is_real(result) or not isinstance(doubt, Tensor):
        return result
    # A guard against a pole, as in std's backward at zero spread, leaves the answer open.
    finite = (a - b).isfinite()
    bound.error(result).masked_fill_((doubt > 0) & ~finite, math.inf)
    near = (doubt > 0) & finite
    bound.error(result).add_(torch.where(near, bound.error(a) + bound.error(b), 0.0))
    return _span(bound, result, near, a, b)


@lenient("max", "min", "sort", "topk")
def position(bound: Bound, op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An index is in doubt where another element could have taken its place."""
    result = extreme(bound, op, x, *args, **kwargs)
    if isinstance(result, tuple) and is_real(x) and x.dim():
        rest = args[name_of(op) == "topk" :]
        dim = rest[0] if rest else kwargs.get("dim", -1)
        top, index = (part if part.dim() == x.dim() else part.unsqueeze(dim) for part in result)
        here, there = (t.movedim(dim, -1) for t in (top, x))
        reach = bound.error(here).unsqueeze(-1) + bound.error(there).unsqueeze(-2)
        rivals = ((here.unsqueeze(-1) - there.unsqueeze(-2)).abs() <= reach).sum(-1)
        bound.ties.append((rivals > 1).any())
        if bound.pick:
            bound.pick.odds *= int(rivals.max())
            result[1].copy_(op(x + _shake(bound, x), *args, **kwargs)[1])
        else:
            bound.track(index, (rivals > 1).double().movedim(-1, dim))
    return result


@lenient("max_pool2d_with_indices_backward")
def max_pool_backward(bound: Bound, op: Any, g: Tensor, x: Tensor, *form: Any) -> Tensor:
    """Each tied maximum may take any share of its window's gradient."""
    kernel, stride, padding, dilation = ((side * 2)[:2] for side in map(tuple, form[:4]))
    stride = stride or kernel
    (height, width), planes = x.shape[-2:], x.numel() // math.prod(x.shape[-2:])
    # Pad far enough for the last window, which ceil_mode lets hang over the edge.
    full = tuple((g.shape[i] - 1) * stride[i] + dilation[i] * (kernel[i] - 1) + 1 for i in (-2, -1))
    pads = (padding[1], full[1] - width - padding[1], padding[0], full[0] - height - padding[0])

    def windows(values: Tensor, fill: float) -> Tensor:
        padded = F.pad(values.reshape(planes, 1, height, width), pads, value=fill)
        return F.unfold(padded, kernel, dilation, 0, stride)

    def folded(shares: Tensor) -> Tensor:
        image = F.fold(shares, full, kernel, dilation, 0, stride)
        return F.pad(image, [-side for side in pads]).reshape(x.shape)

    values, errors = windows(x, -math.inf), windows(bound.error(x), 0.0)
    rivals = ~(values + errors < (values - errors).amax(1, keepdim=True))
    tied = rivals & (rivals.sum(1, keepdim=True) > 1)
    per_window, error = g.reshape(planes, 1, -1), bound.error(g).reshape(planes, 1, -1)
    bound.ties.append((tied & (per_window != 0)).any())
    if bound.pick:
        weights = rivals * (bound.pick.shares(values) + bound.eps)
        rounding = error + per_window.abs() * (2 * math.prod(kernel) * bound.eps)
        picked = folded(weights / weights.sum(1, keepdim=True) * per_window)
        return bound.rounded(picked, folded(rivals * rounding))
    middle = folded(torch.where(tied, 0.5, rivals.double()) * per_window)
    radius = folded(tied * (per_window.abs() * (0.5 + math.prod(kernel) * bound.eps) + error))
    torchs = accumulate(bound, op, g, x, *form)
    return _spanning(bound, torchs, middle, radius + bound.error(torchs))
