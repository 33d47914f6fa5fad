"""Steps a torch optimiser, under the bound if there is one, and under any convention or slip."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from ..bound import Bound
from ..conventions import Accepted
from . import formulas

# What each hyperparameter is when code leaves it out, and the kind of cause that makes.
NEUTRAL: dict[str, tuple[Any, str]] = {
    "weight_decay": (0.0, "decay"),
    "nesterov": (False, "ignored-option"),
    "momentum": (0.0, "momentum"),
    "dampening": (0.0, "ignored-option"),
    "amsgrad": (False, "ignored-option"),
    "centered": (False, "ignored-option"),
    "maximize": (False, "ignored-option"),
    "lr_decay": (0.0, "ignored-option"),
    "eps": (0.0, "eps"),
}
FIXED_RATE = "fixed rate"
Hyper = dict[str, Any]


def family_of(optimizer: Optimizer | type[Optimizer]) -> str:
    """The name of torch's own class, or "" for any other."""
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    known = kind.__name__ in formulas.RULES and getattr(torch.optim, kind.__name__) is kind
    return kind.__name__ if known else ""


def _without_effect(switch: str, family: str, hyper: Hyper) -> bool:
    if switch.startswith("decay"):
        return hyper.get("weight_decay") == 0
    return family == "SGD" and hyper.get("momentum") == 0


def conventions_of(family: str, hyper: Hyper) -> list[str]:
    """`hyper` holds the hyperparameters that are fixed, if any are."""
    names = [name for name, families in formulas.CONVENTIONS.items() if family in families]
    return [name for name in names if not _without_effect(name, family, hyper)]


def slips_of(family: str, hyper: Hyper, right_steps: int) -> Iterator[tuple[Accepted, str, str]]:
    """Each slip's switch, kind and wording. The steps that were right may be one epoch."""
    for name, (off, kind) in NEUTRAL.items():
        if not hyper or hyper.get(name, off) != off:
            yield {f"without {name}": None}, kind, f"{name} is never applied"
    yield {FIXED_RATE: None}, "ignored-option", "the rate stays at its first value"
    for slip in formulas.SLIPS:
        if family in slip.families and not _without_effect(slip.switch, family, hyper):
            late = slip.values is formulas.EPOCHS and right_steps > slip.values[-1]
            for value in [right_steps] if late else slip.values:
                yield {slip.switch: value}, slip.kind, slip.text.format(value)


class Stepper:
    def __init__(self, optimizer: Optimizer, accepted: Accepted, bound: Bound | None) -> None:
        self.optimizer, self.bound, self.family = optimizer, bound, family_of(optimizer)
        switches = {*conventions_of(self.family, {}), *(slip.switch for slip in formulas.SLIPS)}
        self.on = {k: v for k, v in accepted.items() if k in switches and self.family}
        self.states: dict[Any, dict[str, Any]] = defaultdict(dict)
        self.steps = 0
        for group in optimizer.param_groups:
            # One tensor at a time and unfused, so that the bound sees every step.
            group.update({key: False for key in ("foreach", "fused") if key in group})
            group.update({k: v for k, (v, _) in NEUTRAL.items() if f"without {k}" in accepted})

    def sensitivity(self, group: dict[str, Any]) -> float:
        """In eps: rounding a coefficient β moves 1 - β, and so the update, by 1 / (1 - β)."""
        near_one = [
            *group.get("betas", ()),
            *(group.get(k, 0) for k in ("alpha", "rho", "dampening")),
        ]
        near_one += [group["momentum"]] if "momentum_average" in self.on else []
        total = sum(2 / (1 - beta) for beta in near_one if 0 < beta < 1)
        if "initial_lr" in group and group["lr"]:  # a schedule's own rounding, over its steps
            total += self.steps + 4 * group["initial_lr"] / group["lr"]
        return float(total)

    def _by_formula(self) -> None:
        pairs = [
            (p, g) for g in self.optimizer.param_groups for p in g["params"] if p.grad is not None
        ]
        for place, (p, group) in enumerate(pairs):
            state = self.states[p.shape if "state shared" in self.on else place]
            u = formulas.Update(p, p.grad, state, group, self.steps, place, len(pairs), self.on)
            p.copy_(formulas.updated(self.family, u))

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        bound, groups = self.bound, self.optimizer.param_groups
        sensitive = [(g, size) for g in groups if bound and (size := self.sensitivity(g))]
        before = {p: p.clone() for group, _ in sensitive for p in group["params"]}
        if bound:
            bound.counts_steps = True
        tracking: Any = bound or nullcontext()
        default = torch.get_default_dtype()
        try:
            # NAdam and others keep running products in the default dtype.
            torch.set_default_dtype(default if self.family else torch.float64)
            with tracking:
                self._by_formula() if self.on else self.optimizer.step()
        finally:
            torch.set_default_dtype(default)
        if bound:
            bound.counts_steps = False
            for group, size in sensitive:
                for p in group["params"]:
                    moved = (before[p] - p).abs_()
                    if decay := group.get("weight_decay", 0) * group["lr"]:
                        moved.add_(p.abs(), alpha=decay)  # decay may have cancelled the step
                    bound.error(p).add_(moved, alpha=size * bound.eps)
