"""torch's update rules written out, with a switch for each convention and each known slip.

These run only when a switch is on. Otherwise the real torch.optim step is the reference.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class Update:
    p: Tensor
    g: Tensor
    state: dict[str, Any]
    hyper: dict[str, Any]
    step: int  # from 1
    place: int  # of this tensor, from 0
    tensors: int
    on: Mapping[str, Any]  # the switches; an epoch's length is the value of those about epochs

    def old(self, name: str, start: float = 0.0) -> Tensor:
        every = self.on.get("state reset")
        fresh = name not in self.state or (every and (self.step - 1) % every == 0)
        return torch.full_like(self.p, start) if fresh else self.state[name]

    def average(self, name: str, value: Tensor, keep: float) -> Tensor:
        if "coefficients exchanged" in self.on:
            keep = 1 - keep
        share = 1.0 if "average without its share" in self.on else 1 - keep
        self.state[name] = self.old(name) * keep + value * share
        return self.state[name]  # type: ignore[no-any-return]

    def root(self, square: Tensor) -> Tensor:
        if "root missing" in self.on:
            return square + self.hyper["eps"]  # type: ignore[no-any-return]
        eps: float = self.hyper["eps"]
        return (square + eps).sqrt() if "eps_inside_root" in self.on else square.sqrt() + eps


def _sgd(u: Update) -> Tensor:
    lr, momentum = u.hyper["lr"], u.hyper["momentum"]
    inside = "rate_in_velocity" in u.on
    g = u.g * lr if inside else u.g
    if momentum:
        first = u.step == 1 and "dampened_first_step" not in u.on
        share = (
            1 - momentum if "momentum_average" in u.on else 1 - u.hyper["dampening"] * (not first)
        )
        if "momentum on the gradient" in u.on:
            momentum, share = 1.0, 1.0 if first and u.on["momentum on the gradient"] else momentum
        elif "coefficients exchanged" in u.on:
            momentum, share = 1 - momentum, momentum
        before = u.old("velocity")
        u.state["velocity"] = velocity = before * momentum + g * share
        ahead = before if "stale velocity" in u.on else velocity
        g = g + ahead * momentum if u.hyper["nesterov"] else ahead
    return g if inside else g * lr


def _adam(u: Update) -> Tensor:
    beta1, beta2 = u.hyper["betas"][:: -1 if "betas swapped" in u.on else 1]
    mean, square = u.average("mean", u.g, beta1), u.average("square", u.g * u.g, beta2)
    if u.hyper["amsgrad"]:
        u.state["largest"] = square = torch.maximum(u.old("largest"), square)
    counts = {
        "step per tensor": (u.step - 1) * u.tensors + u.place + 1,
        "step stuck": 1,
        "step per epoch": (u.step - 1) // u.on.get("step per epoch", 1) + 1,
        "step ahead": u.step + 1,
    }
    step = next((count for slip, count in counts.items() if slip in u.on), u.step)
    first, second = (1.0 if "no_bias_correction" in u.on else 1 - b**step for b in (beta1, beta2))
    first = 1.0 if "mean uncorrected" in u.on else first
    second = 1.0 if "square uncorrected" in u.on else second
    if "corrections stored" in u.on:
        u.state.update(mean=mean / first, square=square / second)
    early = "eps_before_correction" in u.on
    root = u.root(square) / second**0.5 if early else u.root(square / second)
    return mean / root * (u.hyper["lr"] / first)  # type: ignore[no-any-return]


def _rmsprop(u: Update) -> Tensor:
    square = u.average("square", u.g * u.g, u.hyper["alpha"])
    if u.hyper["centered"]:
        mean = u.average("mean", u.g, u.hyper["alpha"])
        square = square - mean * mean
    inside = "rate_in_velocity" in u.on
    direction = u.g / u.root(square) * (u.hyper["lr"] if inside else 1.0)
    u.state["velocity"] = direction = u.old("velocity") * u.hyper["momentum"] + direction
    return direction if inside else direction * u.hyper["lr"]  # type: ignore[no-any-return]


def _adagrad(u: Update) -> Tensor:
    u.state["sum"] = total = u.old("sum", u.hyper["initial_accumulator_value"]) + u.g * u.g
    steps = u.step - ("step ahead" not in u.on)
    return u.g / u.root(total) * (u.hyper["lr"] / (1 + steps * u.hyper["lr_decay"]))  # type: ignore[no-any-return]


def _adadelta(u: Update) -> Tensor:
    rho, eps = u.hyper["rho"], u.hyper["eps"]
    squares = u.old("moves"), u.average("square", u.g * u.g, rho)
    top, bottom = (s.sqrt() + eps if "eps outside" in u.on else (s + eps).sqrt() for s in squares)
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
ADAMS = ("Adam", "AdamW")
AVERAGING = (*ADAMS, "RMSprop", "Adadelta")
CONVENTIONS = {
    "momentum_average": ("SGD",),
    "rate_in_velocity": ("SGD", "RMSprop"),
    "dampened_first_step": ("SGD",),
    "eps_inside_root": (*ADAMS, "RMSprop", "Adagrad"),
    "eps_before_correction": ADAMS,
    "no_bias_correction": ADAMS,
}


class Slip(NamedTuple):
    switch: str
    kind: str
    text: str
    families: Collection[str] = tuple(RULES)
    values: Sequence[int] = (1,)


EPOCHS = range(2, 17)
ROOTED = (*ADAMS, "RMSprop", "Adagrad")
MOMENTUM, SQUARES = ("SGD", *ADAMS), ("RMSprop", "Adagrad", "Adadelta")
SLIPS = (
    Slip("decay moved", "decay", "weight decay is AdamW's where Adam's belongs, or the reverse"),
    Slip("decay negated", "decay", "weight decay has the wrong sign"),
    Slip("decay without rate", "decay", "weight decay is not multiplied by the rate"),
    Slip("decay last", "decay", "weight decay is applied after the update, not before"),
    Slip("state reset", "momentum", "the momentum is reset at each step", MOMENTUM),
    Slip("state reset", "missing-term", "earlier gradients are forgotten at each step", SQUARES),
    Slip("state shared", "leftover-state", "tensors share one running state"),
    Slip(
        "momentum on the gradient", "momentum", "μ multiplies g, not the velocity", ["SGD"], (0, 1)
    ),
    Slip("stale velocity", "momentum", "the step uses the velocity from before g", ["SGD"]),
    Slip("coefficients exchanged", "momentum", "β and 1 - β are exchanged", MOMENTUM),
    Slip("coefficients exchanged", "misused-option", "β and 1 - β are exchanged", SQUARES),
    Slip("average without its share", "missing-term", "an average lacks its 1 - β", AVERAGING),
    Slip("root missing", "wrong-function", "the square root is missing", ROOTED),
    Slip("betas swapped", "misused-option", "beta1 and beta2 are swapped", ADAMS),
    Slip("step per tensor", "step-count", "the step count goes up once per tensor", ADAMS),
    Slip("step stuck", "step-count", "the step count does not go up with each step", ADAMS),
    Slip("step ahead", "step-count", "the step count is one ahead", (*ADAMS, "Adagrad")),
    Slip("mean uncorrected", "missing-term", "the mean's bias correction is missing", ADAMS),
    Slip("square uncorrected", "missing-term", "the square's bias correction is missing", ADAMS),
    Slip("corrections stored", "momentum", "the corrected moments are kept as the state", ADAMS),
    Slip("eps outside", "eps", "eps is outside the square roots", ["Adadelta"]),
    Slip("step per epoch", "step-count", "the step count goes up once in {} steps", ADAMS, EPOCHS),
    Slip("state reset", "momentum", "the momentum is reset every {} steps", MOMENTUM, EPOCHS),
)


def updated(family: str, u: Update) -> Tensor:
    """The parameter after one step."""
    decay = u.hyper["weight_decay"] * (-1 if "decay negated" in u.on else 1)
    shrink = decay * (1 if "decay without rate" in u.on else u.hyper["lr"])
    decoupled = bool(u.hyper.get("decoupled_weight_decay")) != ("decay moved" in u.on)
    u.g = -u.g if u.hyper["maximize"] else u.g
    if "decay last" in u.on:
        return (u.p - RULES[family](u)) * (1 - shrink)  # type: ignore[no-any-return]
    if decoupled or "decay without rate" in u.on:
        return u.p * (1 - shrink) - RULES[family](u)  # type: ignore[no-any-return]
    u.g = u.g + u.p * decay
    return u.p - RULES[family](u)
