"""How each tensor fared, and the few lines that say so however many there are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from .expected import STAGES, Stage

MOST_BY_NAME = 15
MOST_LISTED = 6
WORST_FIRST = ("wrong", "undecided", "not checked", "ok")
PASSES = {"forward": "outputs", "backward": "gradients", "update": "updates"}


@dataclass
class TensorResult:
    name: str
    stage: Stage
    status: Literal["not checked", "ok", "wrong", "undecided"] = "not checked"
    used: float = 0.0  # largest share of the bound
    resolution: float = math.inf  # smallest relative error that would have been seen
    decisive: int = 0  # examples or steps whose bound was tight enough to decide
    layer: str = ""
    error: float = 0.0  # the largest that was seen where the bound did not decide, for its size
    probed: bool = False  # probes gave the bound at which the smallest error was visible


def listed(names: Iterable[str], most: int = MOST_LISTED) -> str:
    names = list(names)
    more = f" and {len(names) - most + 1} more"
    return ", ".join(names[: most - 1]) + more if len(names) > most else ", ".join(names)


def by_layer(tensors: Iterable[TensorResult]) -> dict[str, list[TensorResult]]:
    layers: dict[str, list[TensorResult]] = {}
    for tensor in tensors:
        name = tensor.layer or tensor.name.removeprefix(STAGES[tensor.stage])
        layers.setdefault(name, []).append(tensor)
    return layers


def _word(status: str) -> str:
    return "WRONG" if status == "wrong" else status


def _folded(stage: Stage, tensors: list[TensorResult]) -> str:
    """Layers in a row that fared alike become one range."""
    worst = {
        name: min((tensor.status for tensor in own), key=WORST_FIRST.index)
        for name, own in by_layer(tensors).items()
    }
    ranges: dict[str, list[str]] = {}
    for status, run in groupby(worst, worst.__getitem__):
        names = list(run)
        ranges.setdefault(status, []).extend([f"{names[0]} to {names[-1]}"] if names[2:] else names)
    if len(ranges) == 1 and len(worst) > 2:
        return f"{PASSES[stage]}: all {len(tensors)} {_word(*ranges)}"
    parts = (f"{_word(s)} in {listed(ranges[s])}" for s in WORST_FIRST if s in ranges)
    return f"{PASSES[stage]}: {'; '.join(parts)}"


def _by_name(tensors: list[TensorResult]) -> Iterator[str]:
    for start in range(0, len(tensors), 5):
        yield "   ".join(f"{t.name} {_word(t.status)}" for t in tensors[start : start + 5])


def status_lines(tensors: list[TensorResult]) -> Iterator[str]:
    if len(tensors) <= MOST_BY_NAME:
        yield from _by_name(tensors)
        return
    for stage in STAGES:
        own = [tensor for tensor in tensors if tensor.stage == stage]
        yield from [_folded(stage, own)] if own[3:] else _by_name(own)
