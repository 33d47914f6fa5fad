"""A trace as equations with the numbers in.

Layer k turns a{k-1} into z{k}, and that into a{k}. A pool turns a{k} into p{k}.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from ...tools.tracing import LayerTrace, Trace
from .dense import Dense
from .filters import Filters
from .level import Level
from .terms import number, vector

# By loss: its formula and that of its derivative, for output y, target t and n outputs.
LOSS_FORMS = {
    "mse": ("mean (y - t)²", "2 (y - t) / n"),
    "bce": ("-mean (t log y + (1 - t) log(1 - y))", "(y - t) / (y (1 - y)) / n"),
    "bce-logits": ("mean (log(1 + eʸ) - t y)", "(sigmoid(y) - t) / n"),
    "cross-entropy": ("-log softmax(y)[t]", "softmax(y) - one_hot(t)"),
}


def _levels(layers: list[LayerTrace]) -> list[Level]:
    levels: list[Level] = []
    starts = [index for index, layer in enumerate(layers) if layer.before]
    for start, end in pairwise([*starts, len(layers)]):
        kind = Filters if layers[start].name == "conv2d" else Dense
        levels.append(kind(layers[start:end], levels[-1] if levels else None))
    return levels


def equations(trace: Trace) -> Iterator[str]:
    recipe, layers = trace.run.recipe, trace.layers
    levels = _levels(layers)
    top, (loss_form, slope_form) = levels[-1], LOSS_FORMS[recipe.loss]
    output = f"{'a' if top.activation else 'z'}{top.k}"
    yield f"{trace.run.name}: one step on one example (data: {trace.run.data.name})"
    yield "Forward"
    for level in levels:
        yield from level.forward()
    yield f"  y = {output} = {vector(layers[-1].y)}, t = {vector(trace.target)}"
    offset = f" + {recipe.loss_offset:g}" * bool(recipe.loss_offset)
    yield f"  L = {loss_form}{offset} = {number(trace.loss)}"
    yield "Backward"
    if (signal := layers[-1].signal) is None:
        yield f"  the step has no slope; the rule takes dL/dz1 = y - t = {vector(top.error)}"
    else:
        share = f"{recipe.descended_share:g} × " * (recipe.descended_share != 1)
        why = " (the rule descends half of L)" * (recipe.descended_share == 0.5)
        yield f"  dL/d{output} = {share}{slope_form} = {vector(signal)}{why}"
    for level in reversed(levels):
        if level is not top:
            yield from level.shares(levels[level.k])
        yield from level.backward()
    plain = recipe.optimizer == "sgd" and not (recipe.nesterov or recipe.weight_decay)
    yield (
        "Update: w - rate × gradient" if plain else f"Update: the first step of {recipe.optimizer}"
    )
    for level in levels:
        yield from level.update(recipe.lr if plain else None)


def facts(trace: Trace) -> dict[str, Any]:
    layers = [{k: v for k, v in layer._asdict().items() if k != "cache"} for layer in trace.layers]
    run = {"milestone": trace.run.name, "data": trace.run.data.name}
    return run | {"target": trace.target, "loss": trace.loss, "layers": layers}
