"""Turns the arguments of check_op into a row, and the options and sizes that vary."""

import copy
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from scratchnet.ops import Array
from scratchnet.plumbing.errors import InputError, require, require_known

from ..core.arrays import borrowed
from ..core.call import Call
from ..core.keywords import declared, parameters_of, spellings_in, takes_any_keyword
from ..core.layout import CHANNELS_LAST, DENSE_LAYOUTS
from ..core.limits import MAX_ELEMENTS
from .features import Feature, Form, features_of
from .inputs import ANY, Input, free_axes, parse, size_of
from .row import Options, Row, Sizes
from .rows import OPS

MAX_PARAMETERS = 500_000_000
LOSS_MODULES: dict[type, str] = {
    nn.MSELoss: "mse_loss",
    nn.L1Loss: "l1_loss",
    nn.HuberLoss: "huber_loss",
    nn.BCELoss: "binary_cross_entropy",
    nn.BCEWithLogitsLoss: "binary_cross_entropy_with_logits",
    nn.CrossEntropyLoss: "cross_entropy",
    nn.NLLLoss: "nll_loss",
}
MOST_WHEN_SHORT = 50_000  # elements; a row's short sizes were chosen for its own number of axes


@dataclass(frozen=True)
class Posed:
    name: str  # of a known op, or empty
    row: Row
    outputs: int | None = None  # how many of them count
    weights: dict[str, Array] = field(default_factory=dict)  # a module's own parameters
    pinned: dict[str, Any] = field(default_factory=dict)
    varied: tuple[str, ...] = ()
    passed: tuple[str, ...] = ()
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as the user gave them
    spellings: dict[str, list[str]] = field(default_factory=dict)
    own_names: dict[str, str] = field(default_factory=dict)  # the forward's, for a row's inputs
    module: nn.Module | None = None  # the copy that the twin calls
    more_features: tuple[Feature, ...] = ()  # of this kind of check

    @cached_property
    def free(self) -> list[str]:
        return [axis for axis in free_axes(self.row.inputs) if axis not in self.sizes]

    @cached_property
    def features(self) -> list[Feature]:
        return [*features_of(self.row, self.varied, self.pinned), *self.more_features]

    @cached_property
    def forms(self) -> dict[str, Form]:
        return {name: form for feature in self.features for name, form in feature.forms.items()}


def _reshaped(row: Row, signature: str) -> list[Input]:
    """A known op's inputs keep their names and domains under another signature."""
    given, _ = parse(signature)
    least = len(row.inputs) - row.optional
    names = ", ".join(item.name for item in row.inputs)
    require(least <= len(given) <= len(row.inputs), f"shapes={signature!r}: expected {names}")
    inputs = []
    for item, new in zip(row.inputs, given):
        limit = new.limit
        if item.limit and not limit:
            holder = next(i for i, other in enumerate(row.inputs) if item.limit in other.axes)
            limit = given[holder].axes[row.inputs[holder].axes.index(item.limit)]
        kind, learns = item.kind if new.kind == "real" else new.kind, item.learns and new.learns
        inputs.append(
            replace(
                item,
                axes=new.axes,
                kind=kind,
                limit=limit * (kind in ("index", "label")),
                learns=learns,
            )
        )
    return inputs


def _renamed(extra: Input, row: Row, inputs: list[Input]) -> tuple[str, ...]:
    """An extra array runs along axes of the inputs, whatever those are called now."""
    if extra.axes == row.inputs[0].axes:
        return inputs[0].axes
    # Channels and classes come second whatever follows; other axes count from the end.
    way = 1 if row.spatial or any(item.limit for item in row.inputs) else -1
    renamed: dict[str, str] = {}
    for old, new in zip(row.inputs[: len(inputs)][::-1], inputs[::-1]):
        renamed |= dict(zip(old.axes[::way], new.axes[::way]))
    return tuple(renamed.get(axis, axis) for axis in extra.axes)


def _settling(row: Row, inputs: list[Input]) -> Any:
    """The row settles its sizes under its own names for them, whatever they are now."""
    pairs = (zip(old.axes, new.axes) for old, new in zip(row.inputs, inputs) if _alike(old, new))
    called = {own: axis for pair in pairs for own, axis in pair}

    def settle(sizes: Sizes, options: Options) -> None:
        before = sizes | {own: size_of(axis, sizes) for own, axis in called.items()}
        row.settle(after := dict(before), options)
        changed = {called.get(own, own): n for own, n in after.items() if n != before.get(own)}
        sizes |= {axis: size for axis, size in changed.items() if axis in sizes}

    return settle


def _alike(old: Input, new: Input) -> bool:
    return len(old.axes) == len(new.axes) and ANY not in new.axes


def _known(name: str, call: Call) -> Posed:
    row = OPS[name]
    if signature := call.details.get("shapes"):
        inputs = _reshaped(row, signature)
        extras = [replace(extra, axes=_renamed(extra, row, inputs)) for extra in row.extras]
        rank = max(len(item.axes) for item in inputs)
        short = [size for size in row.short if size**rank <= MOST_WHEN_SHORT]
        row = replace(row, settle=_settling(row, inputs), short=short)
        return Posed(name, replace(row, inputs=tuple(inputs), extras=tuple(extras)))
    count, others = 0, spellings_in(declared(call.first, 1), row.keywords)
    keywords = {*row.keywords, *(word for words in others.values() for word in words)}
    for parameter in parameters_of(call.first):
        if parameter.kind is parameter.VAR_POSITIONAL:
            count = len(row.inputs)
        elif parameter.kind < parameter.VAR_POSITIONAL:
            count += parameter.name not in keywords
    if (own := getattr(call.first, "parameter_count", None)) is not None:  # from layer()
        count = own + sum(not item.parameter for item in row.inputs)
        names = ", ".join(item.name for item in row.inputs if item.parameter) or "nothing"
        fits = len(row.inputs) - row.optional <= count <= len(row.inputs)
        require(fits, f"for {name}, params= of layer() names the attributes that hold: {names}")
    count = max(count or len(row.inputs), len(row.inputs) - row.optional)
    return Posed(name, replace(row, inputs=row.inputs[:count]))


def require_small_enough(module: nn.Module) -> None:
    count = sum(p.numel() for p in module.parameters())
    require(count <= MAX_PARAMETERS, f"like= has {count:,} parameters; limit {MAX_PARAMETERS:,}")


def as_arguments(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """An LSTM takes its two states as a pair, though a subclass may take them apart."""
    if isinstance(module, (nn.LSTM, nn.LSTMCell)) and len(inputs) == 3 > len(parameters_of(module)):
        return inputs[0], inputs[1:]
    return inputs


def _module_twin(module: nn.Module, count: int) -> Any:
    names = [name for name, _ in module.named_parameters()]

    def twin(*tensors: Tensor, **options: Any) -> Any:
        inputs = as_arguments(module, tensors[:count])
        sample = next(tensor for tensor in tensors if tensor.is_floating_point())
        state = dict(zip(names, tensors[count:]))
        for name, buffer in module.named_buffers():
            dtype = sample.dtype if buffer.is_floating_point() else buffer.dtype
            state[name] = buffer.double().to(sample.device, dtype, copy=True)
        return torch.func.functional_call(module, state, inputs, options)

    return twin


def _tolerating_edits(like: Any) -> Any:
    def twin(*tensors: Tensor, **options: Any) -> Any:
        try:
            return like(*tensors, **options)
        except RuntimeError as error:
            if "in-place" not in str(error):
                raise
            return like(*(tensor.clone() for tensor in tensors), **options)

    return twin


def _custom(call: Call) -> Posed:
    like, signature = call.like, call.details.get("shapes")
    require(callable(like), f"like= takes a name, a torch function or a module, not {like!r}")
    require(not isinstance(like, type), f"like= takes an instance, not the class {call.subject}")
    if signature is None and isinstance(like, nn.Module):
        first = next((m for m in like.modules() if not list(m.children())), None)
        if first is like and not list(like.parameters()):
            signature = ",".join(["(n,f)"] * (1 + _is_loss(like)))
        elif isinstance(first, nn.Linear):
            signature = f"(n,{first.in_features})"
    if signature is None:
        raise InputError(f"like={call.subject} needs shapes=, such as '(n,i),(o,i)->(n,o)'")
    inputs, outputs = parse(signature)
    if getattr(call.first, "takes_target", False):  # from loss()
        inputs[1:] = [replace(item, learns=False) for item in inputs[1:]]
    named = [call.first, like][: 1 + (call.name == "check_autograd")]
    names = ([p.name for p in parameters_of(f) if p.kind < p.VAR_POSITIONAL] for f in named)
    own: list[str] = next(filter(None, names), [])
    if "upstream" not in own:
        inputs = [replace(item, name=name) for item, name in zip(inputs, own)] + inputs[len(own) :]
    if not isinstance(like, nn.Module):
        return Posed("", Row(_tolerating_edits(like), tuple(inputs)), outputs)
    require_small_enough(like)
    weights = {name: borrowed(p) for name, p in like.named_parameters()}
    # Each call brings its own parameters, so the copy needs none.
    hollow = {id(p): nn.Parameter(torch.empty_like(p, device="meta")) for p in like.parameters()}
    module = copy.deepcopy(like, hollow)
    twin = _tolerating_edits(_module_twin(module, len(inputs)))
    inputs = [replace(i, name=f"input {i.name}") if i.name in weights else i for i in inputs]
    inputs += [Input(k, tuple(map(str, v.shape)), parameter=True) for k, v in weights.items()]
    row = Row(twin, tuple(inputs), conventions=(*DENSE_LAYOUTS, CHANNELS_LAST), long=(33,))
    return Posed("", row, outputs, weights, module=module)


def given_sizes(
    inputs: tuple[Input, ...], given: Any, weights: Collection[str] = ()
) -> dict[str, tuple[int, ...]]:
    axes, sizes = free_axes(inputs), {}
    for name, values in given.items():
        require_known(name, axes, "axis")
        values = [*islice(values, MAX_ELEMENTS + 1)] if isinstance(values, Iterable) else [values]
        whole = all(hasattr(value, "__index__") for value in values)
        require(whole, f"sizes: {name} takes whole numbers")
        sizes[name] = tuple(map(int, values))
        require(sizes[name] and min(sizes[name]) > 0, f"sizes: {name} must be 1 or more")
    largest = {name: max(sizes.get(name, [2])) for name in axes}
    for item in (item for item in inputs if item.name not in weights):
        count = math.prod(item.shape(largest))
        require(count <= MAX_ELEMENTS, f"{item.name}: {count:,} elements; limit {MAX_ELEMENTS:,}")
    return sizes


def _is_loss(like: Any) -> bool:
    return isinstance(like, nn.Module) and type(like).__name__.endswith("Loss")


def _as_function(call: Call) -> Call:
    """A loss module of torch's stands for its function, whose inputs and conventions are known."""
    name = LOSS_MODULES.get(type(call.like))
    if name is None or ("shapes" in call.details and not hasattr(call.first, "takes_target")):
        return call
    own = {option: getattr(call.like, option, None) for option in OPS[name].keywords}
    plain = {option: values[0] for option, values in OPS[name].keywords.items()}
    options: Options = {
        option: borrowed(value).astype(float) if isinstance(value, Tensor) else value
        for option, value in own.items()
        if isinstance(value, Tensor) or value != plain[option]
    }
    classes = {"c": len(options["weight"])} if "weight" in options and OPS[name].logits else {}
    classes = {} if "shapes" in call.details else classes
    details = {**call.details, "options": options | dict(call.details.get("options", {}))}
    return replace(call, like=name, details=({"sizes": classes} if classes else {}) | details)


def _name_of(call: Call) -> str:
    """A function outside torch.nn.functional is taken as any other once it has a signature."""
    like, bare = call.like, None if "shapes" in call.details else call.like
    if isinstance(like, str):
        require_known(like, OPS, "op")
        return like
    known = (n for n in OPS if vars(nn.functional).get(n, OPS) is like or OPS[n].twin is bare)
    return next(known, "")


def pose(call: Call) -> Posed:
    call = _as_function(call)
    posed = _known(name, call) if (name := _name_of(call)) else _custom(call)
    forward, row = call.first, posed.row
    pinned = dict(call.details.get("options", {}))
    for option in pinned if name else ():
        require_known(option, [*row.keywords, "threshold"], f"option of {name}:")
    require(any(item.learns for item in row.inputs), "no input takes a gradient")
    keywords = declared(
        forward, len(row.inputs) - len(posed.weights) * isinstance(forward, nn.Module)
    )
    spellings = spellings_in(keywords, row.keywords)
    taken = {*keywords, *spellings}
    varied = tuple(k for k in row.keywords if k in taken and k not in pinned)
    passed = varied + tuple(k for k in pinned if k in taken or takes_any_keyword(forward))
    sizes = given_sizes(row.inputs, call.details.get("sizes", {}), posed.weights)
    names = [item.name for item in row.inputs]
    own = {p.name: new for p, new in zip(parameters_of(forward), names) if p.name not in names}
    chosen: Any = {"pinned": pinned, "varied": varied, "passed": passed, "sizes": sizes}
    return replace(posed, **chosen, spellings=spellings, own_names=own)
