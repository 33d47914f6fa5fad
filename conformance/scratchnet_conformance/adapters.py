"""Fit common calling styles to the checks, with the user's code untouched."""

import inspect
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from scratchnet.errors import require_known
from scratchnet.ops import Array

from .request import declared, parameters_of, takes_any_keyword

Function = Callable[..., Any]


def _with_keywords(function: Function, *sources: tuple[Function, int]) -> Function:
    """Declare the keywords that `sources` declare, so that the check varies them."""
    keywords = {k: v for source in sources for k, v in declared(*source).items()}
    own = [p for p in parameters_of(function) if p.kind is not p.VAR_KEYWORD]
    kind = inspect.Parameter.KEYWORD_ONLY
    taken = {parameter.name for parameter in own}
    own += [inspect.Parameter(k, kind, default=v) for k, v in keywords.items() if k not in taken]
    if any(takes_any_keyword(source) for source, _ in sources):
        own.append(inspect.Parameter("_others", inspect.Parameter.VAR_KEYWORD))
    vars(function)["__signature__"] = inspect.Signature(own)
    return function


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
    return _with_keywords(forward, (function, 1)), backward


def _assign(target: Any, path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(attrgetter(owner)(target) if owner else target, name, value)


def layer(
    make: Function,
    params: Sequence[str] = (),
    grads: Sequence[str] = (),
    *,
    output: str | None = None,
    input_grad: str | None = None,
    forward: str = "forward",
    backward: str | Function = "backward",
) -> tuple[Function, Function]:
    """An object with forward and backward methods.

    `make(*parameters, **options)` builds it; the arrays are then put in the attributes `params`,
    and their gradients read from the attributes `grads`. `output` and `input_grad` name the
    attributes to read where the methods return nothing. `backward` may be a function of
    (object, upstream). Each backward runs on a new object, so it may accumulate or update.
    """

    def run(arrays: Sequence[Array], options: dict[str, Any]) -> tuple[Any, Any]:
        inputs, parameters = np.split(np.arange(len(arrays)), [len(arrays) - len(params)])
        own = [arrays[index].copy(order="K") for index in parameters]
        instance = make(*own, **options)
        for path, array in zip(params, own):
            _assign(instance, path, array)
        returned = getattr(instance, forward)(*(arrays[index] for index in inputs))
        return instance, attrgetter(output)(instance) if output else returned

    def forward_pass(*arrays: Array, **options: Any) -> Any:
        state = np.random.get_state()  # a later object must draw the same dropout mask
        instance, result = run(arrays, options)
        return result, ([instance], arrays, options, state)

    def backward_pass(upstream: Array, cache: Any) -> Any:
        unused, arrays, options, state = cache
        if not unused:
            np.random.set_state(state)
            unused.append(run(arrays, options)[0])
        instance = unused.pop()
        step = backward if callable(backward) else getattr(type(instance), backward)
        returned = step(instance, upstream)
        grad_x = attrgetter(input_grad)(instance) if input_grad else returned
        return grad_x, *(attrgetter(path)(instance) for path in grads)

    return _with_keywords(forward_pass, (make, len(params))), backward_pass


def per_tensor(make: Function, update: str = "update") -> Function:
    """One optimiser per tensor, whose `update(param, grad)` returns the new array or None."""

    def make_all(params: list[Array], **hyper: Any) -> Function:
        updates = [getattr(make(**hyper), update) for _ in params]

        def step(grads: list[Array]) -> list[Array]:
            for index, (apply, grad) in enumerate(zip(updates, grads)):
                if (new := apply(params[index], grad)) is not None:
                    params[index] = new
            return params

        return step

    return _with_keywords(make_all, (make, 0))


def scalar_graph(
    node: Function, function: Function, value: str = "data", grad: str = "grad"
) -> tuple[Function, Function]:
    """An autograd engine of single numbers. `function` gets arrays of `node(number)`."""

    def read(nodes: Any, attribute: str, dtype: Any) -> Array:
        return np.asarray(np.frompyfunc(attrgetter(attribute), 1, 1)(nodes), dtype)

    def build(arrays: Sequence[Array]) -> tuple[list[Any], Any]:
        leaves = [np.frompyfunc(node, 1, 1)(array) for array in arrays]
        return leaves, function(*leaves)

    def forward(*arrays: Array) -> Any:
        return read(build(arrays)[1], value, arrays[0].dtype), arrays

    def backward(upstream: Array, arrays: Sequence[Array]) -> Any:
        leaves, output = build(arrays)  # a new graph, since these engines accumulate
        terms = np.ravel(output) * np.frompyfunc(node, 1, 1)(np.ravel(upstream))
        while len(terms) > 1:  # added in pairs, as most engines recurse once per level
            terms = np.concatenate([terms[:-1:2] + terms[1::2], terms[len(terms) // 2 * 2 :]])
        terms[0].backward()
        return tuple(read(leaf, grad, upstream.dtype) for leaf in leaves)

    return forward, backward
