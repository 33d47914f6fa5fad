"""Hooks catch what each layer of the candidate is given, and its twin is then given the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError

from ..core.arrays import cast, to_numpy
from ..core.call import Call
from ..core.example import Example
from ..core.report import Place
from ..engine.check import Check
from ..engine.survey import Survey
from ..ops.torch_op import flattened
from .calling import parameters_by_name, plain_name
from .candidate import Candidate

KINDS = {"f": "(1)", "b": "mask(1)"}  # of a signature, where only the kinds count


@dataclass
class Visit:
    """One call of one layer."""

    inputs: list[Any]
    options: dict[str, Any]
    parameters: dict[str, Array] = field(default_factory=dict)
    upstream: list[Array] = field(default_factory=list)


class Hooks:
    def __init__(self, dtype: str) -> None:
        self.dtype, self.open = dtype, list[Visit]()
        self.visits: dict[str, list[Visit]] = {}  # a layer comes after those inside it

    def _array(self, value: Any) -> Any:
        return cast(to_numpy(value), self.dtype) if isinstance(value, Tensor) else value

    def _enter(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        options = {name: self._array(value) for name, value in kwargs.items()}
        self.open.append(Visit([*map(self._array, args)], options))

    def _leave(self, name: str, layer: nn.Module, args: Any, output: Any) -> None:
        def keep(place: int, g: Tensor) -> None:
            visit.upstream[place] = self._array(g)

        self.visits.setdefault(name, []).append(visit := self.open.pop())
        visit.parameters = {k: self._array(p) for k, p in parameters_by_name(layer).items()}
        for place, y in enumerate(flattened(output)):
            visit.upstream.append(self._array(torch.zeros_like(y)))
            if y.requires_grad:
                y.register_hook(partial(keep, place))

    def attach(self, module: nn.Module) -> None:
        for name, layer in [*module.named_modules()][1:]:
            layer.register_forward_pre_hook(self._enter, with_kwargs=True)
            layer.register_forward_hook(partial(self._leave, name))


def _alone(call: Call, name: str, visit: Visit) -> Call | None:
    """The call that checks one layer against the twin of its name, if it has one."""
    twin = dict(call.like.named_modules()).get(plain_name(name))
    if twin is None or not all(isinstance(x, np.ndarray) for x in visit.inputs):
        return None
    shapes = ",".join(KINDS.get(x.dtype.kind, "index[1](1)") for x in visit.inputs)
    details = {"shapes": shapes, "options": visit.options, "example": {"upstream": None}}
    functions = {"candidate": call.first.get_submodule(name)}
    return replace(call, functions=functions, like=twin, details=details)


def _surveyed(check: Any, visits: Sequence[Visit]) -> Survey:
    found, items = Survey(), check.posed.row.inputs
    for visit in visits:
        inputs = dict(zip((item.name for item in items), visit.inputs))
        inputs |= {name: visit.parameters[name] for name in check.posed.weights}
        learns, own = [item.name for item in items if item.learns], [*visit.parameters]
        example = Example(
            inputs, visit.options, [visit.upstream], {}, [*visit.options], learns, own
        )
        if found.add(check.attempt(example)):
            break
    return found


def first_that_differs(
    check: Check, examples: Sequence[Example], make: Callable[[Call], Check]
) -> Place | None:
    """Each layer is judged on its own, so neither depth nor another's fault blurs it."""
    hooks = Hooks(check.call.dtype)
    for example in examples:
        Candidate(check.call, check.variants, example, hooks.attach).step()
    for name, visits in hooks.visits.items():
        try:
            call = _alone(check.call, name, visits[0])
            found = _surveyed(make(call), visits) if call else Survey()
        except InputError:  # the two are not called alike
            continue
        keys = [key for failure in found.failures for key in failure.wrong]
        if keys := keys or [bias.key for bias in found.biases.found()]:
            text = f"Given the same inputs, {plain_name(name)} is the first layer that differs"
            return Place([plain_name(name)], keys[0].stage, f"{text}, in its {keys[0]}.")
    return None
