"""An object with forward and backward methods, which keeps its gradients in attributes."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require, require_known

from ..core.candidate import AdapterError, Remedy
from ..core.keywords import Function, declared, parameters_of
from .paths import read, write
from .signatures import required, with_keywords

STATE = ("running_mean", "running_var")
TRAINING = ("training", "train", "is_training", "is_train", "train_flg", "train_mode")
INPUTS = ("x", "input", "inputs", "input_data", "a_prev")
Paths = str | Sequence[str]


def _listed(paths: Paths | None) -> list[str]:
    return [paths] if isinstance(paths, str) else [*(paths or ())]


def _each(change: Function, value: Any) -> Any:
    return tuple(map(change, value)) if isinstance(value, (tuple, list)) else change(value)


@dataclass
class Pass:
    """An object after its forward, with what its backward may be given again."""

    instance: Any
    inputs: Sequence[Array]


@dataclass(frozen=True)
class Layer:
    make: Function
    params: list[str]
    grads: list[str]
    outputs: list[str]
    input_grads: list[str]
    forward: str | Function
    backward: str | Function
    state: Mapping[str, str]
    arguments: Mapping[str, Any]
    reset: str | Function | None

    def _new(self, parameters: Sequence[Array], options: dict[str, Any]) -> Any:
        own = declared(self.make, len(parameters))
        taken = {k: v for k, v in options.items() if k in own or k not in self.state}
        try:
            return self.make(*copy.deepcopy(parameters), **copy.deepcopy(taken))
        except (TypeError, ValueError) as error:
            raise AdapterError(
                f"layer() calls make with the {len(self.params)} parameter arrays and got "
                f"{error!r}; pass a function such as lambda w, b: Dense(*w.shape)"
            ) from error

    def _call(self, method: Function, role: str, given: Sequence[Any], known: Any) -> Any:
        """`known` holds values for other arguments of the method, by their names."""
        names = [parameter.name for parameter in parameters_of(method)]
        keywords = {name: value for name, value in known.items() if name in names}
        places = [name for name in names if name not in keywords][: len(given)]
        if missing := [name for name in required(method) if name not in (*places, *keywords)]:
            raise AdapterError(
                f"your {role} also needs {missing[0]!r}: give layer() "
                f"arguments={{{missing[0]!r}: ...}}, or a function as {role}="
            )
        if names[: len(places)] != places:  # one of the known ones comes first
            return method(**dict(zip(places, given)), **keywords)
        return method(*given, **keywords)

    def _forward(self, instance: Any, arrays: Sequence[Array], options: Any) -> tuple[Any, Pass]:
        inputs = arrays[: len(arrays) - len(self.params)]
        statistics = {path: options[name] for name, path in self.state.items() if name in options}
        for path, array in (*zip(self.params, arrays[len(inputs) :]), *statistics.items()):
            write(instance, path, array)
        if callable(self.forward):
            returned = self.forward(instance, *inputs)
        else:
            method = read(instance, self.forward)
            known = dict.fromkeys(TRAINING, options.get("training", True)) | {**self.arguments}
            places = [p for p in parameters_of(method) if p.name not in known]
            places = [p for p in places if p.kind <= p.VAR_POSITIONAL]
            as_one = len(inputs) > len(places) == 1 and places[0].kind < places[0].VAR_POSITIONAL
            returned = self._call(method, "forward", [[*inputs]] if as_one else inputs, known)
        for path, array in statistics.items():
            array[...] = np.reshape(read(instance, path), array.shape)
        outputs = tuple(read(instance, path) for path in self.outputs)
        return outputs if outputs[1:] else outputs[0] if outputs else returned, Pass(
            instance, inputs
        )

    def _backward(self, done: Pass, upstream: Any) -> Any:
        if callable(self.backward):
            inputs = done.inputs if required(self.backward)[2:] else ()
            return self.backward(done.instance, upstream, *inputs)
        method = read(done.instance, self.backward)
        needed = [name for name in required(method) if name not in self.arguments]
        again = {name: done.inputs[0] for name in needed if name.lower() in INPUTS and needed[1:]}
        several = isinstance(upstream, tuple) and len(parameters_of(method)) >= len(upstream)
        given = upstream if several else [upstream]
        return self._call(method, "backward", given, again | {**self.arguments})

    def _clear(self, instance: Any) -> None:
        if self.reset:
            self.reset(instance) if callable(self.reset) else read(instance, self.reset)()
        for path in () if self.reset else self.grads:
            write(instance, path, np.zeros_like(read(instance, path)))

    def run(self, used: bool, /, *arrays: Array, **options: Any) -> tuple[Any, Pass]:
        parameters = arrays[len(arrays) - len(self.params) :]
        instance = self._new(parameters, options)
        if isinstance(self.reset, str):
            read(instance, self.reset)  # a wrong name must not pass for a failed first batch
        if used:
            with suppress(Exception):  # the real pass reports it, in its place
                flipped = [np.flip(array).copy() for array in arrays]
                output, done = self._forward(instance, flipped, copy.deepcopy(options))
                self._backward(done, _each(np.ones_like, output))
                self._clear(instance)
        return self._forward(instance, arrays, options)

    def again(self, done: Pass, /, *arrays: Array, **options: Any) -> tuple[Any, Pass]:
        return self._forward(done.instance, arrays, options)

    def gradients(self, upstream: Any, done: Pass) -> tuple[Any, ...]:
        done = copy.deepcopy(done)  # so that it may accumulate, or use up its cache
        returned = self._backward(done, upstream)
        if self.input_grads:
            returned = [read(done.instance, path) for path in self.input_grads]
        several = isinstance(returned, (tuple, list))
        of_inputs = returned[: len(done.inputs) if self.grads else None] if several else [returned]
        return *of_inputs, *(read(done.instance, path) for path in self.grads)


def layer(
    make: Function,
    params: Paths = (),
    grads: Paths = (),
    *,
    output: Paths | None = None,
    input_grad: Paths | None = None,
    forward: str | Function = "forward",
    backward: str | Function = "backward",
    state: Mapping[str, str] | None = None,
    arguments: Mapping[str, Any] | None = None,
    reset: str | Function | None = None,
    reused: bool = True,
) -> tuple[Function, Function]:
    """An object with forward and backward methods. docs/adapters.md has each keyword.

    `make(*parameters, **options)` builds it; the arrays are then put in the attributes `params`,
    and their gradients read from the attributes `grads`. Unless `reused` is off, the object has
    first been through another batch, after which its gradients were zeroed, as in training.
    """
    is_maker = isinstance(make, (type, partial)) or inspect.isroutine(make)
    built = isinstance(forward, str) and hasattr(make, forward) and not is_maker
    require(
        callable(make) and not built, "layer() takes a class or a function that makes the object"
    )
    own, theirs = _listed(params), _listed(grads)
    places = _listed(output), _listed(input_grad)
    require(len(theirs) in (0, len(own)), "layer() needs one name in grads= for each in params=")
    for name in state or ():
        require_known(name, STATE, "part of state=")
    statistics = {name: name for name in STATE if name in declared(make, len(own))} | {
        **(state or {})
    }
    adapter = Layer(
        make, own, theirs, *places, forward, backward, statistics, arguments or {}, reset
    )

    def forward_pass(*arrays: Array, **options: Any) -> Any:
        return adapter.run(reused, *arrays, **options)

    text = "the object keeps something from an earlier batch: a new one is right"
    vars(forward_pass).update(
        again=adapter.again,  # shows whether the object draws a new mask each time
        remedy=Remedy("leftover-state", text, partial(adapter.run, False)),
        parameter_count=len(own),
    )
    return with_keywords(
        forward_pass, (make, len(own)), **dict.fromkeys(statistics)
    ), adapter.gradients
