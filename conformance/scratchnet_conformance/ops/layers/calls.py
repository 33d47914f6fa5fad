"""The calls that a model makes to known ops, whose rows know their bugs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from ...core.arrays import borrowed
from ...core.example import Example
from ..rows import OPS


def _array(value: Any) -> Any:
    return borrowed(value) if isinstance(value, Tensor) else value


@dataclass(frozen=True)
class KnownCall:
    name: str
    owner: str
    inputs: dict[str, Tensor]
    options: dict[str, Any]
    starts: dict[str, Any]  # where each input's gradient enters the graph
    end: Any  # and where the output's leaves it

    def example(self, upstream: Tensor | None = None) -> Example:
        row, gradients = OPS[self.name], [] if upstream is None else [[np.array(_array(upstream))]]
        return Example(
            {name: _array(x) for name, x in self.inputs.items()},
            {name: _array(value) for name, value in self.options.items()},
            gradients,
            learns=[item.name for item in row.inputs if item.learns and item.name in self.inputs],
        )


def _bound_to(name: str, args: Any, kwargs: Any) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Torch's built-in functions have no signature, so the row's order stands in for one."""
    row = OPS[name]
    arrays = [item.name for item in (*row.inputs, *row.extras)]
    given = {k: v for k, v in kwargs.items() if k in (*arrays, *row.options)}
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    given |= zip([k for k in arrays if k not in given], tensors)
    others = [arg for arg in args if not isinstance(arg, Tensor) and arg is not None]
    given |= zip([k for k in row.options if k not in given], others)
    inputs = {i.name: x for i in row.inputs if (x := given.pop(i.name, None)) is not None}
    whole = len(inputs) >= len(row.inputs) - row.optional
    return (inputs, given) if whole else None


def _copied(value: Any) -> Any:
    """An op may work in place. Parameters are left alone, and are too large to copy."""
    kept = not isinstance(value, Tensor) or (value.is_leaf and value.requires_grad)
    return value if kept else value.detach().clone()


class Watching(TorchFunctionMode):
    """Lists the calls. `instead` may give another output for one."""

    def __init__(
        self, owner: Callable[[], str], instead: Callable[[int, KnownCall], Any] | None = None
    ) -> None:
        super().__init__()
        self.owner, self.instead = owner, instead
        self.calls: list[KnownCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in OPS or name == "dropout" or not (bound := _bound_to(name, args, kwargs)):
            return func(*args, **kwargs)
        starts = {k: get_gradient_edge(x) for k, x in bound[0].items() if x.requires_grad}
        inputs, options = ({k: _copied(v) for k, v in part.items()} for part in bound)
        output = func(*args, **kwargs)
        if not (isinstance(output, Tensor) and output.requires_grad):
            return output
        call = KnownCall(name, self.owner(), inputs, options, starts, get_gradient_edge(output))
        self.calls.append(call)
        other = self.instead(len(self.calls) - 1, call) if self.instead else None
        if other is None:
            return output
        return output + (torch.as_tensor(other).to(output).view_as(output) - output).detach()
