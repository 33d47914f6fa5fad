"""Fit common calling styles to the checks, with the user's code untouched."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from scratchnet.errors import require, require_known
from scratchnet.ops import Array

from .core.call import Function
from .core.candidate import AdapterError
from .core.keywords import declared, parameters_of, takes_any_keyword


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


def loss(function: Function, gradient: Function) -> tuple[Function, Function]:
    """A loss and its gradient for the prediction. Both take (prediction, target).

    The gradient may instead take nothing, as a loss object's backward method often does.
    """
    takes = declared(gradient, 2)

    def forward(prediction: Array, target: Array, **options: Any) -> Any:
        value = function(prediction, target, **options)
        arguments = (prediction, target) if parameters_of(gradient) else ()
        return value, gradient(*arguments, **{k: v for k, v in options.items() if k in takes})

    def backward(upstream: Array, slope: Array) -> Any:
        return (np.transpose(slope) * np.transpose(upstream)).T  # one upstream value for each row

    return _with_keywords(forward, (function, 2)), backward


def _slot(target: Any, path: str) -> tuple[Any, str]:
    """The dict, and the key in it, that a dotted path through attributes and dicts ends at."""
    *owners, name = path.split(".")
    for owner in owners:
        target = _read(target, owner)
    holder = target if isinstance(target, dict) else getattr(target, "__dict__", {})
    if name not in holder and not hasattr(target, name):
        known = ", ".join(map(str, holder))
        raise AdapterError(f"{type(target).__name__} has no {name!r}. Expected one of: {known}")
    return target, name


def _read(target: Any, path: str) -> Any:
    owner, name = _slot(target, path)
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)


def _write(target: Any, path: str, value: Any) -> None:
    owner, name = _slot(target, path)
    owner.update({name: value}) if isinstance(owner, dict) else setattr(owner, name, value)


def layer(
    make: Function,
    params: Sequence[str] = (),
    grads: Sequence[str] = (),
    *,
    output: str | None = None,
    input_grad: str | None = None,
    forward: str = "forward",
    backward: str | Function = "backward",
    reused: bool = True,
) -> tuple[Function, Function]:
    """An object with forward and backward methods.

    `make(*parameters, **options)` builds it; the arrays are then put in the attributes `params`,
    and their gradients read from the attributes `grads`. `output` and `input_grad` name the
    attributes to read where the methods return nothing. `backward` may be a function of
    (object, upstream). Unless `reused` is off, the object has first been through another batch,
    after which its gradients were zeroed, as in training.
    """
    built = hasattr(make, forward) and not isinstance(make, type)
    require(
        callable(make) and not built, "layer() takes a class or a function that makes the object"
    )
    require(len(params) == len(grads), "layer() needs one name in grads= for each in params=")

    def new(parameters: Sequence[Array], options: dict[str, Any]) -> Any:
        try:
            return make(*parameters, **options)
        except (TypeError, ValueError) as error:
            raise AdapterError(
                f"layer() calls make with the {len(params)} parameter arrays and got {error!r}; "
                "pass a function such as lambda w, b: Dense(*w.shape)"
            ) from error

    def forward_on(instance: Any, arrays: Sequence[Array]) -> Any:
        count = len(arrays) - len(params)
        for path, array in zip(params, arrays[count:]):
            _write(instance, path, array.copy(order="K"))
        returned = _read(instance, forward)(*arrays[:count])
        return _read(instance, output) if output else returned

    def backward_on(instance: Any, upstream: Array) -> Any:
        return (
            backward(instance, upstream)
            if callable(backward)
            else _read(instance, backward)(upstream)
        )

    def run(used: bool, /, *arrays: Array, **options: Any) -> Any:
        instance = new([a.copy() for a in arrays[len(arrays) - len(params) :]], options)
        if used:
            with suppress(Exception):  # the real pass reports it, in its place
                other = forward_on(instance, [np.flip(array).copy() for array in arrays])
                backward_on(instance, np.ones_like(other))
                for path in grads:
                    _write(instance, path, np.zeros_like(_read(instance, path)))
        return forward_on(instance, arrays), instance

    def forward_pass(*arrays: Array, **options: Any) -> Any:
        return run(reused, *arrays, **options)

    def backward_pass(upstream: Array, instance: Any) -> Any:
        instance = copy.deepcopy(instance)  # so that it may accumulate, or use up its cache
        returned = backward_on(instance, upstream)
        grad_x = _read(instance, input_grad) if input_grad else returned
        return grad_x, *(_read(instance, path) for path in grads)

    def again(instance: Any, *arrays: Array, **options: Any) -> Any:
        return forward_on(instance, arrays), instance

    vars(forward_pass)["again"] = again  # shows whether the object draws a new mask each time
    vars(forward_pass)["on_a_new_object"] = partial(run, False)  # shows stale state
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
