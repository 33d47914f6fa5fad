"""One training step on one example, with every intermediate kept."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ..ops import ACTIVATIONS, Array
from ..plumbing.errors import require, require_type
from ..runs.training import Run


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
    require_type(run, Run, "trace takes a run, such as prepare('xor')")
    count = len(run.data.train)
    require(0 <= example < count, f"the example must be from 0 to {count - 1}, not {example}")
    (x, target), lesson = run.batch(slice(example, example + 1)), run.fork().lesson
    loss, layers = float(next(lesson.train([(x, target)], max(run.steps, 1)))), []
    old, new = run.network, lesson.network
    for layer, stepped, signal in zip_longest(old.layers, new.layers, new.signals):
        y, cache = layer.op.forward(x, *layer.parameters)
        elementwise = layer.name in ACTIVATIONS and "softmax" not in layer.name
        slope = layer.op.backward(np.ones_like(y), cache)[0] if elementwise else None
        weights = layer.parameters, stepped.gradients, stepped.parameters
        signal = None if signal is None else signal[0]
        layers.append(LayerTrace(layer.name, x[0], y[0], cache, signal, slope, *weights))
        x = y
    return Trace(run, target[0], loss, layers)
