"""Checks backpropagation against centred finite differences of the loss itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..layers import Layer
from ..ops import Array
from ..plumbing.errors import require, require_type
from ..runs.training import Run

STEPS = (1e-5, 1e-7)  # the second is for where the first crosses a kink
RELATIVE = 1e-6
ROUNDINGS = 20  # how many eps the loss itself may be off
EVERY_ENTRY_UP_TO = 2000
SAMPLED_ENTRIES, DIRECTIONS, EXAMPLES = 20, 8, 400
IMAGES = 8  # for filters, which give each image thousands of kinks
TOLERANCE = (
    f"{RELATIVE:g} of the slope, plus the difference's own error: its change from step h to 2h, "
    f"and {ROUNDINGS} eps of the loss over h (h = {STEPS[0]:g}, in float64)"
)


class Slope(NamedTuple):
    name: str
    backprop: float
    numeric: float
    allowed: float
    status: str  # ok, wrong, or kink: the loss has no derivative within the step

    @property
    def share(self) -> float:
        """Of the allowed gap."""
        gap = np.nan_to_num(abs(self.backprop - self.numeric) / self.allowed, nan=np.inf)
        return 0.0 if self.status == "kink" else float(gap)


@dataclass(frozen=True)
class GradientCheck:
    slopes: list[Slope]
    sampled: bool
    examples: int

    @property
    def passed(self) -> bool:
        statuses = {slope.status for slope in self.slopes}
        return "ok" in statuses and "wrong" not in statuses


def _probes(run: Run, sampled: bool) -> Iterator[tuple[str, Array]]:
    """Named unit directions in the space of all parameters."""
    rng, size, start = np.random.default_rng(run.recipe.seed), run.network.flat.size, 0
    for name, parameter in run.network.parameters.items():
        entries = np.arange(parameter.size)
        for entry in np.sort(rng.permutation(entries)[:SAMPLED_ENTRIES]) if sampled else entries:
            direction = np.zeros(size)
            direction[start + entry] = 1
            yield f"{name}{list(map(int, np.unravel_index(entry, parameter.shape)))}", direction
        start += parameter.size
    for number in range(DIRECTIONS if sampled else 0):
        direction = rng.standard_normal(size)
        yield f"direction[{number}]", direction / np.linalg.norm(direction)


def _sides(layer: Layer, cache: Any) -> bytes:
    """Which side of its kink each unit is on. A pool has one wherever two rivals tie."""
    if layer.name == "max_pool2d":
        return bytes((layer.op.backward(np.ones_like(cache.y), cache) > 0).tobytes())
    return bytes((cache.y > 0).tobytes()) if layer.name in ("relu", "step") else b""


@np.errstate(all="ignore")
def gradcheck(run: Run) -> GradientCheck:
    require_type(run, Run, "gradcheck takes a run, such as prepare('xor')")
    require(run.recipe.rule == "backprop", "the perceptron rule is not a gradient of its loss")
    run = run.fork(dtype="float64")
    lesson, network, centre = run.lesson, run.network, run.network.flat.copy()
    sampled = centre.size > EVERY_ENTRY_UP_TO
    x, target = run.batch(slice(IMAGES if run.windows else EXAMPLES // 10 if sampled else EXAMPLES))
    lesson.backward(x, target)

    def loss_at(parameters: Array) -> tuple[float, bytes]:
        network.flat[...] = parameters
        output, caches = network.forward(x)
        sides = b"".join(map(_sides, network.layers, caches))
        return float(lesson.loss.forward(output, target)[0]) * lesson.descended_share, sides

    def measure(name: str, direction: Array) -> Slope:
        backprop = float(network.flat_gradient @ direction)
        for h in STEPS:
            losses, sides = zip(*(loss_at(centre + k * h * direction) for k in (-2, -1, 1, 2)))
            numeric, coarse = (losses[2] - losses[1]) / (2 * h), (losses[3] - losses[0]) / (4 * h)
            if len(set(sides)) == 1:
                noise = ROUNDINGS * float(np.finfo(float).eps) * max(abs(losses[1]), 1) / h
                allowed = RELATIVE * abs(numeric) + abs(coarse - numeric) + noise
                status = "ok" if abs(backprop - numeric) <= allowed else "wrong"
                return Slope(name, backprop, numeric, allowed, status)
        return Slope(name, backprop, numeric, float("nan"), "kink")

    return GradientCheck([measure(*probe) for probe in _probes(run, sampled)], sampled, len(x))
