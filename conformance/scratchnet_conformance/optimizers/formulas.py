"""torch's update rules written out, with a switch for each convention and each known bug.

These run only when a switch is on. Otherwise the real torch.optim step is the reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.variant import Variants, value_of
from . import variants as v


@dataclass
class Update:
    p: Tensor
    g: Tensor
    state: dict[str, Any]
    hyper: dict[str, Any]
    step: int  # from 1
    place: int  # of this tensor, from 0
    tensors: int
    on: Variants

    def old(self, name: str, start: float = 0.0) -> Tensor:
        every = value_of(v.RESET, self.on)
        fresh = name not in self.state or (every and (self.step - 1) % every == 0)
        return torch.full_like(self.p, start) if fresh else self.state[name]

    def average(self, name: str, value: Tensor, keep: float) -> Tensor:
        if v.EXCHANGED in self.on:
            keep = 1 - keep
        share = 1.0 if v.NO_SHARE in self.on else 1 - keep
        self.state[name] = self.old(name) * keep + value * share
        return self.state[name]  # type: ignore[no-any-return]

    def root(self, square: Tensor) -> Tensor:
        if v.NO_ROOT in self.on:
            return square + self.hyper["eps"]  # type: ignore[no-any-return]
        eps: float = self.hyper["eps"]
        return (square + eps).sqrt() if v.EPS_INSIDE in self.on else square.sqrt() + eps


def _sgd(u: Update) -> Tensor:
    lr, momentum = u.hyper["lr"], u.hyper["momentum"]
    inside = v.RATE_INSIDE in u.on
    g = u.g * lr if inside else u.g
    if momentum:
        first = u.step == 1 and v.DAMPENED_FIRST not in u.on
        share = 1 - momentum if v.MOVING_AVERAGE in u.on else 1 - u.hyper["dampening"] * (not first)
        if v.ON_THE_GRADIENT in u.on:
            momentum, share = 1.0, 1.0 if first and value_of(v.ON_THE_GRADIENT, u.on) else momentum
        elif v.EXCHANGED in u.on:
            momentum, share = 1 - momentum, momentum
        before = u.old("velocity")
        u.state["velocity"] = velocity = before * momentum + g * share
        ahead = before if v.STALE_VELOCITY in u.on else velocity
        g = g + ahead * momentum if u.hyper["nesterov"] else ahead
    return g if inside else g * lr


def _adam(u: Update) -> Tensor:
    beta1, beta2 = u.hyper["betas"][:: -1 if v.BETAS_SWAPPED in u.on else 1]
    mean, square = u.average("mean", u.g, beta1), u.average("square", u.g * u.g, beta2)
    if u.hyper["amsgrad"]:
        u.state["largest"] = square = torch.maximum(u.old("largest"), square)
    counts = {
        v.STEP_PER_TENSOR: (u.step - 1) * u.tensors + u.place + 1,
        v.STEP_STUCK: 1,
        v.STEP_PER_EPOCH: (u.step - 1) // value_of(v.STEP_PER_EPOCH, u.on, 1) + 1,
        v.STEP_AHEAD: u.step + 1,
    }
    step = next((count for bug, count in counts.items() if bug in u.on), u.step)
    first, second = (1.0 if v.UNCORRECTED in u.on else 1 - b**step for b in (beta1, beta2))
    first = 1.0 if v.MEAN_UNCORRECTED in u.on else first
    second = 1.0 if v.SQUARE_UNCORRECTED in u.on else second
    if v.CORRECTIONS_KEPT in u.on:
        u.state.update(mean=mean / first, square=square / second)
    early = v.EPS_EARLY in u.on
    root = u.root(square) / second**0.5 if early else u.root(square / second)
    return mean / root * (u.hyper["lr"] / first)  # type: ignore[no-any-return]


def _rmsprop(u: Update) -> Tensor:
    square = u.average("square", u.g * u.g, u.hyper["alpha"])
    if u.hyper["centered"]:
        mean = u.average("mean", u.g, u.hyper["alpha"])
        square = square - mean * mean
    inside = v.RATE_INSIDE in u.on
    direction = u.g / u.root(square) * (u.hyper["lr"] if inside else 1.0)
    u.state["velocity"] = direction = u.old("velocity") * u.hyper["momentum"] + direction
    return direction if inside else direction * u.hyper["lr"]  # type: ignore[no-any-return]


def _adagrad(u: Update) -> Tensor:
    u.state["sum"] = total = u.old("sum", u.hyper["initial_accumulator_value"]) + u.g * u.g
    steps = u.step - (v.STEP_AHEAD not in u.on)
    return u.g / u.root(total) * (u.hyper["lr"] / (1 + steps * u.hyper["lr_decay"]))  # type: ignore[no-any-return]


def _adadelta(u: Update) -> Tensor:
    rho, eps = u.hyper["rho"], u.hyper["eps"]
    squares = u.old("moves"), u.average("square", u.g * u.g, rho)
    top, bottom = (s.sqrt() + eps if v.EPS_OUTSIDE in u.on else (s + eps).sqrt() for s in squares)
    move = top / bottom * u.g
    u.average("moves", move * move, rho)
    return move * u.hyper["lr"]  # type: ignore[no-any-return]


RULES: dict[str, Callable[[Update], Tensor]] = {
    "SGD": _sgd,
    "Adam": _adam,
    "AdamW": _adam,
    "RMSprop": _rmsprop,
    "Adagrad": _adagrad,
    "Adadelta": _adadelta,
}


def updated(family: str, u: Update) -> Tensor:
    """The parameter after one step."""
    decay = u.hyper["weight_decay"] * (-1 if v.DECAY_NEGATED in u.on else 1)
    shrink = decay * (1 if v.DECAY_UNSCALED in u.on else u.hyper["lr"])
    decoupled = bool(u.hyper.get("decoupled_weight_decay")) != (v.DECAY_MOVED in u.on)
    u.g = -u.g if u.hyper["maximize"] else u.g
    if v.DECAY_LAST in u.on:
        return (u.p - RULES[family](u)) * (1 - shrink)  # type: ignore[no-any-return]
    if decoupled or v.DECAY_UNSCALED in u.on:
        return u.p * (1 - shrink) - RULES[family](u)  # type: ignore[no-any-return]
    u.g = u.g + u.p * decay
    return u.p - RULES[family](u)
