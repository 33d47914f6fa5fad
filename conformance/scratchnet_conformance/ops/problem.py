"""Turns the arguments of check_op into a row, its inputs, and the options that vary."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from scratchnet.errors import InputError, require, require_known
from scratchnet.ops import Array

from ..request import Request, declared, parameters_of, takes_any_keyword
from . import shapes
from .shapes import Input
from .table import OPS, Row

MAX_ELEMENTS = 20_000_000


@dataclass
class Problem:
    name: str  # in the table, or empty
    row: Row
    inputs: list[Input]
    outputs: int | None = None
    weights: dict[str, Array] = field(default_factory=dict)  # a module's own parameters
    pinned: dict[str, Any] = field(default_factory=dict)
    varied: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as the user gave them


def _reshaped(row: Row, signature: str) -> list[Input]:
    """A known op's inputs keep their names and domains under another signature."""
    given, _ = shapes.parse(signature)
    least = len(row.inputs) - row.optional
    names = ", ".join(item.name for item in row.inputs)
    require(least <= len(given) <= len(row.inputs), f"shapes={signature!r}: expected {names}")
    inputs = []
    for item, new in zip(row.inputs, given):
        limit = new.limit
        if item.limit and not limit:
            holder = next(i for i, other in enumerate(row.inputs) if item.limit in other.axes)
            limit = given[holder].axes[row.inputs[holder].axes.index(item.limit)]
        kind = item.kind if new.kind == "real" else new.kind
        inputs.append(replace(item, axes=new.axes, kind=kind, limit=limit))
    return inputs


def _known(name: str, request: Request) -> Problem:
    row = OPS[name]
    if signature := request.details.get("shapes"):
        inputs = _reshaped(row, signature)
        # An extra array runs along an axis of the first input, whatever that is called now.
        renamed = dict(zip(row.inputs[0].axes, inputs[0].axes))
        for old, new in zip(row.inputs[1:], inputs[1:]):
            renamed |= dict(zip(old.axes[::-1], new.axes[::-1]))
        extras = [replace(e, axes=tuple(renamed.get(a, a) for a in e.axes)) for e in row.extras]
        return Problem(name, replace(row, extras=tuple(extras)), inputs)
    count, keywords = 0, {*row.options, *(extra.name for extra in row.extras)}
    for parameter in parameters_of(request.functions["forward"]):
        if parameter.kind is parameter.VAR_POSITIONAL:
            count = len(row.inputs)
        elif parameter.kind < parameter.VAR_POSITIONAL:
            count += parameter.name not in keywords
    count = max(count or len(row.inputs), len(row.inputs) - row.optional)
    return Problem(name, row, list(row.inputs[:count]))


def _module_twin(module: nn.Module, count: int) -> Any:
    module = copy.deepcopy(module)
    names = [name for name, _ in module.named_parameters()]

    def twin(*tensors: Tensor, **options: Any) -> Any:
        inputs: tuple[Any, ...] = tensors[:count]
        if isinstance(module, (nn.LSTM, nn.LSTMCell)) and count == 3:
            inputs = inputs[0], inputs[1:]
        sample = next(tensor for tensor in tensors if tensor.is_floating_point())
        state = dict(zip(names, tensors[count:]))
        for name, buffer in module.named_buffers():
            dtype = sample.dtype if buffer.is_floating_point() else buffer.dtype
            state[name] = buffer.double().to(sample.device, dtype, copy=True)
        return torch.func.functional_call(module, state, inputs, options)

    return twin


def _custom(request: Request) -> Problem:
    like, signature = request.like, request.details.get("shapes")
    require(callable(like), f"like= takes a name, a torch function or a module, not {like!r}")
    require(not isinstance(like, type), f"like= takes an instance, not the class {request.subject}")
    if signature is None and isinstance(like, nn.Module):
        first = next((m for m in like.modules() if not list(m.children())), None)
        if first is like and not list(like.parameters()):
            signature = "(n,f)"
        elif isinstance(first, nn.Linear):
            signature = f"(n,{first.in_features})"
    if signature is None:
        raise InputError(f"like={request.subject} needs shapes=, such as '(n,i),(o,i)->(n,o)'")
    inputs, outputs = shapes.parse(signature)
    own = [p.name for p in parameters_of(request.functions["forward"]) if p.kind < p.VAR_POSITIONAL]
    if "upstream" not in own:
        inputs = [replace(item, name=name) for item, name in zip(inputs, own)] + inputs[len(own) :]
    if not isinstance(like, nn.Module):
        return Problem("", Row(like, tuple(inputs)), inputs, outputs)
    weights = {k: v.detach().cpu().double().numpy() for k, v in like.named_parameters()}
    twin = _module_twin(like, len(inputs))
    inputs = [replace(i, name=f"input {i.name}") if i.name in weights else i for i in inputs]
    inputs += [Input(k, tuple(map(str, v.shape)), role="parameter") for k, v in weights.items()]
    layouts = ("weights_in_out", "bias_row", "bias_column", "examples_as_columns", "channels_last")
    row = Row(twin, tuple(inputs), conventions=layouts, long=(33,))
    return Problem("", row, inputs, outputs, weights)


def _sizes(problem: Problem, given: Any) -> dict[str, tuple[int, ...]]:
    axes = dict.fromkeys(a for item in problem.inputs for a in item.axes if not a.isdigit())
    sizes = {}
    for name, values in given.items():
        require_known(name, axes, "axis")
        sizes[name] = (values,) if isinstance(values, int) else tuple(values)
        require(sizes[name] and min(sizes[name]) > 0, f"sizes: {name} must be 1 or more")
    largest = {name: max(sizes.get(name, [1])) for name in axes}
    for item in problem.inputs:
        count = math.prod(item.shape(largest))
        require(count <= MAX_ELEMENTS, f"{item.name}: {count:,} elements; limit {MAX_ELEMENTS:,}")
    return sizes


def pose(request: Request) -> Problem:
    like = request.like
    if isinstance(like, str):
        require_known(like, OPS, "op")
        problem = _known(like, request)
    elif name := next((name for name in OPS if getattr(nn.functional, name) is like), None):
        problem = _known(name, request)
    else:
        problem = _custom(request)
    forward, row = request.functions["forward"], problem.row
    known = [*row.options, *(extra.name for extra in row.extras)]
    problem.pinned = dict(request.details.get("options", {}))
    for name in problem.pinned if problem.name else ():
        require_known(name, [*known, "threshold"], f"option of {problem.name}:")
    keywords = declared(forward, len(problem.inputs))
    problem.varied = [name for name in known if name in keywords and name not in problem.pinned]
    accepts_all = takes_any_keyword(forward)
    problem.passed = problem.varied + [k for k in problem.pinned if k in keywords or accepts_all]
    problem.sizes = _sizes(problem, request.details.get("sizes", {}))
    require(any(item.learns for item in problem.inputs), "no input takes a gradient")
    return problem
