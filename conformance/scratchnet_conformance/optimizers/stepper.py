"""Steps a torch optimiser, under the bound if there is one, and under any variant."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from ..core.variant import Variants, options_of
from ..oracle.bound import Bound
from . import formulas
from .variants import MOVING_AVERAGE, ONE_COUNT, SHARED_STATE, switches_of

# Just below 1, rounding costs eps / 4: for β₂ in the average, in the correction, and up to three
# times for its power. The root halves their sum.
UNDER_ADAMS_ROOT = 5 / 8


def family_of(optimizer: Optimizer | type[Optimizer]) -> str:
    """The name of torch's own class, or "" for any other."""
    kind = optimizer if isinstance(optimizer, type) else type(optimizer)
    known = kind.__name__ in formulas.RULES and getattr(torch.optim, kind.__name__) is kind
    return kind.__name__ if known else ""


class Stepper:
    def __init__(self, optimizer: Optimizer, variants: Variants, bound: Bound | None) -> None:
        self.optimizer, self.bound, self.family = optimizer, bound, family_of(optimizer)
        switches = set(switches_of(self.family, {})) if variants else set()
        self.on = tuple(variant for variant in variants if variant in switches)
        self.states: dict[Any, dict[str, Any]] = defaultdict(dict)
        self.steps, self.counts = 0, Counter[int]()
        for group in optimizer.param_groups:
            # One tensor at a time and unfused, so that the bound sees every step.
            group.update({key: False for key in ("foreach", "fused") if key in group})
            group.update(options_of(variant for variant in variants if variant.cause))

    def sensitivity(self, group: dict[str, Any]) -> float:
        """In eps: rounding a coefficient β moves 1 - β, and so the update, by 1 / (1 - β)."""
        near_one = [
            *group.get("betas", ()),
            *(group.get(k, 0) for k in ("alpha", "rho", "dampening")),
        ]
        near_one += [group["momentum"]] if MOVING_AVERAGE in self.on else []
        shares = [2, UNDER_ADAMS_ROOT if self.family in ("Adam", "AdamW") else 2, *[2] * 4]
        total = sum(share / (1 - beta) for share, beta in zip(shares, near_one) if 0 < beta < 1)
        if "initial_lr" in group and group["lr"]:  # a schedule's own rounding, over its steps
            total += self.steps + 4 * group["initial_lr"] / group["lr"]
        return float(total)

    def _by_formula(self) -> None:
        pairs = [(p, group) for group in self.optimizer.param_groups for p in group["params"]]
        for place, (p, group) in enumerate(pairs):
            if p.grad is not None:
                self.counts[place] += 1
                state = self.states[p.shape if SHARED_STATE in self.on else place]
                step = self.steps if ONE_COUNT in self.on else self.counts[place]
                u = formulas.Update(p, p.grad, state, group, step, place, len(pairs), self.on)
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
                    bound.error(p).add_(moved, alpha=size * bound.precision.arithmetic_eps)
