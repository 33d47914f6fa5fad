"""Functions with their derivatives, and optimisers that take one tensor at a time."""

from typing import Any

import numpy as np

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require_known

from ..core.keywords import Function, declared
from .paths import read
from .signatures import required, with_keywords


def elementwise(
    function: Function, derivative: Function, of: str = "input"
) -> tuple[Function, Function]:
    """A function and its derivative, which takes the function's `of="input"` or `"output"`."""
    require_known(of, ("input", "output"), "of=")
    takes = declared(derivative, 1)

    def forward(x: Array, **options: Any) -> Any:
        y = function(x, **options)
        return y, (x if of == "input" else y, options)

    def backward(upstream: Array, cache: Any) -> Any:
        argument, options = cache
        return upstream * derivative(argument, **{k: v for k, v in options.items() if k in takes})

    keywords = {"of": of} if of != "input" else {}
    origin = "elementwise", {"function": function, "derivative": derivative}, keywords
    for part in (forward, backward):
        vars(part)["origin"] = origin  # lets a snippet spell out this call
    return with_keywords(forward, (function, 1)), backward


def loss(function: Function, gradient: Function) -> tuple[Function, Function]:
    """A loss and its gradient for the prediction. Both take (prediction, target).

    The gradient may instead take nothing or the upstream gradient alone, as a loss object's
    backward method often does.
    """
    takes, count = declared(gradient, 2), len(required(gradient))

    def forward(prediction: Array, target: Array, **options: Any) -> Any:
        value = function(prediction, target, **options)
        arguments = (prediction, target) if count > 1 else (1.0,) * count
        return value, gradient(*arguments, **{k: v for k, v in options.items() if k in takes})

    def backward(upstream: Array, slope: Array) -> Any:
        return (np.transpose(slope) * np.transpose(upstream)).T  # one upstream value for each row

    vars(forward)["takes_target"] = True
    return with_keywords(forward, (function, 2)), backward


def per_tensor(make: Function, update: str = "update") -> Function:
    """One optimiser per tensor, whose `update(param, grad)` returns the new array or None."""

    def make_all(params: list[Array], **hyper: Any) -> Function:
        updates = [read(make(**hyper), update) for _ in params]

        def step(grads: list[Array]) -> list[Array]:
            for index, (apply, grad) in enumerate(zip(updates, grads)):
                if (new := apply(params[index], grad)) is not None:
                    params[index] = new
            return params

        return step

    return with_keywords(make_all, (make, 0))
