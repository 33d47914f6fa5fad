"""One training step on one example, with every intermediate kept."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .errors import require
from .learner import Learner
from .ops import Array
from .training import Run


class LayerTrace(NamedTuple):
    name: str
    x: Array
    y: Array
    cache: Any
    signal: Array | None  # dL/dy; None where the perceptron rule skips the layer
    slope: Array | None  # dy/dx, for an elementwise activation
    before: tuple[Array, ...]
    gradients: tuple[Array, ...]
    after: tuple[Array, ...]


@dataclass(frozen=True)
class Trace:
    run: Run
    target: Array
    loss: float
    layers: list[LayerTrace]


@np.errstate(all="ignore")
def trace(run: Run, example: int = 0) -> Trace:
    """Takes the step on a copy of the run's network, with the code that trains it."""
    count = len(run.data.train)
    require(0 <= example < count, f"the example must be from 0 to {count - 1}, not {example}")
    x, target = run.data.batch(slice(example, example + 1), run.recipe)
    old, new = run.network, copy.deepcopy(run.network)
    result = Learner(new, run.recipe, max(run.steps, 1)).step(x, target)
    gradients, layers = iter(result.gradients), []
    for index, (layer, stepped) in enumerate(zip(old.layers, new.layers)):
        y, cache = layer.op.forward(x, *layer.parameters)
        elementwise = not layer.parameters and "softmax" not in layer.name
        slope = layer.op.backward(np.ones_like(y), cache)[0] if elementwise else None
        signal = result.signals[index][0] if index < len(result.signals) else None
        own = tuple(next(gradients) for _ in layer.parameters)
        weights = layer.parameters, own, stepped.parameters
        layers.append(LayerTrace(layer.name, x[0], y[0], cache, signal, slope, *weights))
        x = y
    return Trace(run, target[0], float(result.loss), layers)
