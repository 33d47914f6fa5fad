"""Clips gradients on the torch side, as `clip=` asks or as a bug would."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scratchnet.ops import Array

from ..core.variant import Variant, Variants
from ..oracle.bound import Bound

NEVER, SINGLY, BY_VALUE, ALWAYS = BUGS = tuple(
    Variant(text, text, "clipping", stage="update")
    for text in (
        "the gradients are never clipped",
        "each tensor is clipped to the norm on its own, not all together",
        "each element is clipped, not the norm",
        "short gradients are stretched to the limit too",
    )
)
GUARD = 1e-6  # torch adds it to the norm; sound code may leave it out


@torch.no_grad()
def clip(
    params: list[Tensor], limit: Any, variants: Variants, tracking: Any, guard: float | None
) -> None:
    """Unless the code's own guard is known, the bound allows any up to torch's."""
    if limit is None or NEVER in variants:
        return
    with tracking:
        # Copies, since the candidate's may be from before the clipping.
        grads = [p.grad.clone() for p in params if p.grad is not None]
        for p, gradient in zip(params, grads, strict=True):
            p.grad = gradient.clamp_(-limit, limit) if BY_VALUE in variants else gradient
        if callable(limit):
            limit(params)
    if callable(limit) or BY_VALUE in variants:
        return
    most = math.inf if ALWAYS in variants else 1
    for group in [[g] for g in grads] if SINGLY in variants else [grads]:
        with tracking:
            norm = torch.stack([g.square().sum() for g in group]).sum().sqrt()
            guards = (GUARD, 0.0) if guard is None else (guard, guard)
            torchs, exact = ((limit / (norm + guard)).clamp(max=most) for guard in guards)
        for g in group:
            gap = (g * (torchs - exact)).abs()
            with tracking:
                g.mul_(torchs)
            if isinstance(tracking, Bound):
                tracking.error(g).add_(gap)


def guard_of(yours: list[Array], torchs: list[Array], limit: Any) -> float | None:
    """The guard with which torch's gradients, once clipped, are as long as the candidate's."""
    if callable(limit):
        return GUARD
    clipped, norm = (
        np.linalg.norm([np.linalg.norm(g.astype(float)) for g in gs]) for gs in (yours, torchs)
    )
    guard = float(norm * (limit / clipped - 1))
    return min(max(guard, 0.0), GUARD) if abs(guard) < GUARD + norm / 1000 else None
