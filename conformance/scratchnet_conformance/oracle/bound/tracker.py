"""The dispatch mode that keeps the errors. All of torch's semi-private parts are used only here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from ...core.precision import FLOAT64, ULPS, Precision
from ...core.report import Undecidable

Rule = Callable[..., Any]
# By operator name. A rule gets (bound, op, *arguments) and returns the op's tracked result.
RULES: dict[str, Rule] = {}
# Used instead where any valid subgradient may pass.
LENIENT_RULES: dict[str, Rule] = {}
# The mathematics of a fused operator, in terms of simpler ones.
FORMULAS: dict[str, Rule] = {}

HEADROOM = 4  # another formula's intermediates may be so much larger than torch's
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}
_aten: Any = torch.ops.aten
_MAKE_COMPLEX = {_aten._fft_r2c.default, _aten.complex.default, _aten.polar.default}


class NoRule(Undecidable):
    def __str__(self) -> str:
        text = f"no rounding rule covers torch's `{self.args[0]}`"
        drops = "bernoulli" in self.args[0] or "dropout" in self.args[0]
        return (
            text + " (set this dropout to 0, or in a training loop make it an nn.Dropout)" * drops
        )


def rule(*names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def switches_unfrozen() -> Any:
    """Importing torch's own test helpers freezes the switches of its backends."""
    return torch.backends.__allow_nonbracketed_mutation()


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_complex() or value.is_floating_point())


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _whole(tensor: Tensor) -> Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _beyond(value: Any, limit: float) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_beyond(item, limit) for item in value)
    if is_real(value):
        return bool(value.numel() and value.abs().amax() > limit)
    return isinstance(value, float) and abs(value) > limit


class Mode(TorchDispatchMode):
    """Runs torch in float64, standing in for a computation in `precision`."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.precision, self.eps, self.tiny = precision, precision.eps, precision.underflow
        self.narrow, self.outer = precision.name != "float64", [torch.finfo]
        self.operators = 0

    def __enter__(self) -> Any:
        # Code that asks for its dtype's limits runs here in float64, but means the narrow ones.
        self.outer.append(torch.finfo)
        if self.narrow:
            torch.finfo = self._finfo  # type: ignore[assignment, misc]
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *details: Any) -> Any:
        torch.finfo = self.outer.pop()  # type: ignore[misc]
        return super().__exit__(*details)  # type: ignore[no-untyped-call]

    def _finfo(self, dtype: Any = torch.float32) -> Any:
        return self.outer[0](
            getattr(torch, self.precision.name) if dtype is torch.float64 else dtype
        )

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the import of torch's compiler

    def handler(self, op: Any, args: Sequence[Any]) -> Rule | None:
        raise NotImplementedError

    def given(self, value: Tensor, parameter: bool) -> None:
        """Meets an input of the example, which is exact. Stable code may move it a little."""
        raise NotImplementedError

    def overflowed(self, value: Tensor, where: Tensor) -> None:
        """Code that stored these elements may have got anything."""
        raise NotImplementedError

    def through(self, formula: Rule, *args: Any, **kwargs: Any) -> Any:
        with self:
            return formula(*args, **kwargs)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (handler := self.handler(func, args)) is None:
            return func(*args, **(kwargs or {}))
        self.operators += 1
        if self.narrow and args[1:] and type(args[1]) is float and args[1] == FLOAT64.eps:
            # As torch's own rms_norm asks, from C++.
            args = (args[0], self.precision.arithmetic_eps, *args[2:])
        result = handler(self, func, *args, **(kwargs or {}))
        if self.precision.fitting and is_real(result):
            limit = self.precision.largest / HEADROOM
            # What was out of range before, such as a mask of -1e9, is meant to be.
            if _beyond(result, limit) and not any(_beyond(arg, limit) for arg in args):
                self.overflowed(result, result.abs() > limit)
        return result


class Bound(Mode):
    """Errors are those of a computation in `precision`, whatever the order of its sums.

    An error buffer hangs on its tensor's storage and has the same layout, so views and in-place
    operators need no rules, and the buffer is freed with the tensor.
    """

    def __init__(
        self, precision: Precision, lenient: bool = False, centred: bool = True, pick: Any = None
    ) -> None:
        super().__init__(precision)
        self.rounding, self.underflow = precision.rounding, ULPS * self.tiny
        self.arithmetic = ULPS * precision.arithmetic_eps  # of a step that is never stored
        self.lenient, self.centred = lenient, centred
        self.out_of_range, self.floor = False, self.tiny  # the least bound of a result
        self.spilt = 0.0  # the share of a tensor's largest element that any other may get
        self.undecided = False  # an index is in doubt, and no rule spans where it may lead
        self.counts_steps = False  # an optimiser may read its step counter as a number
        self.maxima: list[Tensor] = []  # the tensors searched for a maximum, when lenient
        self.scattered: list[Tensor] = []  # likewise, in groups that indices pick out
        self.kinks: list[Tensor] = []  # per kinked operator, whether any element was at its kink
        self.ties: list[Tensor] = []  # likewise for maxima with a rival
        self.pick = pick  # takes one valid subgradient, where a lenient rule would span them all

    def handler(self, op: Any, args: Sequence[Any]) -> Rule | None:
        if op is _aten.view_as_complex.default:
            return RULES["view_as_complex"]
        found = _handler(op, self.lenient)
        return RULES["complex"] if found and meets_complex(op, args) else found

    def error(self, value: Any) -> Any:
        """Anything met for the first time is an input; numbers and flags count as exact."""
        if not isinstance(value, Tensor):
            return 0.0
        storage: Any = value.untyped_storage()
        if value.is_complex():  # the errors of its two parts
            return self.error(torch.view_as_real(value.conj() if value.is_conj() else value))
        buffer = storage.__dict__.get("rounding_error")
        if buffer is None:
            if not value.is_floating_point():
                return 0.0
            buffer = _whole(value).double().abs().mul_(self.rounding).nan_to_num_(0.0, 0.0)
            storage.rounding_error = buffer
        return buffer.as_strided(value.shape, value.stride(), value.storage_offset())

    def given(self, value: Tensor, parameter: bool) -> None:
        if self.precision.half:
            self.track(value, value.abs().mul_(self.arithmetic).nan_to_num_(0.0, 0.0))

    def overflowed(self, value: Tensor, where: Tensor) -> None:
        self.error(value).masked_fill_(where, math.inf)
        self.out_of_range = True

    def growth(self, terms: int) -> float:
        """What a sum may lose, as a share of its terms' sizes."""
        return terms * self.precision.sum_eps + self.rounding

    def is_input(self, value: Tensor) -> bool:
        return value.dtype is torch.float64 and "rounding_error" not in vars(
            value.untyped_storage()
        )

    def track(self, value: Tensor, error: Tensor) -> Tensor:
        """Attach an error, which nothing else may refer to, to a newly made tensor."""
        if value.dtype is not torch.float64 and value.is_floating_point():
            error = error + value.double().abs() * (ULPS * torch.finfo(value.dtype).eps)
        storage: Any = value.untyped_storage()
        if _layout(error) == _layout(value) and error.dtype is torch.float64:
            storage.rounding_error = error
        else:
            storage.rounding_error = torch.zeros_like(_whole(value), dtype=torch.float64)
            self.error(value).copy_(error)
        return value

    def rounded(self, value: Tensor, carried: Any, absolute: float = 0.0) -> Tensor:
        """Track a result that was rounded once, on top of the error that it carried in."""
        error = value.abs().double().mul_(self.rounding).add_(carried)
        return self.track(value, error.add_(absolute + self.underflow))

    def forget(self, value: Tensor) -> None:
        """Make a tensor an input again, after its values were replaced."""
        value.untyped_storage().__dict__.pop("rounding_error", None)

    def reconcile(self, actual: Any, derived: Any) -> Any:
        """Keep torch's value. Where it departs from the mathematics, either may pass."""
        if isinstance(actual, (tuple, list)):
            for pair in zip(actual, derived):
                self.reconcile(*pair)
        elif is_real(actual) and is_real(derived) and actual.numel() == derived.numel():
            other = derived.reshape(actual.shape)  # equal infinities, as of a mask, have no gap
            gap = (actual - other).abs().double().masked_fill_(actual == other, 0.0)
            self.track(actual, gap.add_(self.error(derived).reshape(actual.shape)))
        return actual


def meets_complex(op: Any, args: Sequence[Any]) -> bool:
    for arg in args:
        first = arg[0] if type(arg) is list and arg else arg
        if type(first) is complex or (isinstance(first, Tensor) and first.is_complex()):
            return True
    return op in _MAKE_COMPLEX


def as_one_step(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A monotonic function, whose error is its change over that of x. It has no gradient."""
    bound, x = _get_current_dispatch_mode(), x.detach()
    if not isinstance(bound, Bound):
        return function(x)
    with _disable_current_modes():
        value, error = function(x), bound.error(x)
        effect = torch.maximum(*((function(x + side * error) - value).abs() for side in (1, -1)))
        return bound.rounded(value, effect)


class Watcher(TorchDispatchMode):
    """Sees each operator, and leaves compiled code to run as compiled."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class Meter(Watcher):
    """Counts what a computation does, for a cost that is the same on every machine."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.elements = self.products = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(first := result[0] if isinstance(result, tuple) else result, Tensor):
            self.operators += 1
            self.elements += 0 if func.is_view else first.numel()
            if name_of(func) in ("mm", "bmm", "addmm", "baddbmm"):
                self.products += first.numel() * args[-1].shape[-2]
            elif "linalg" in name_of(func) and first.dim() > 1:  # each is run again, several times
                self.products += 100 * first.numel() * first.shape[-1]
            elif name_of(func) == "convolution":
                self.products += first.numel() * args[1][0].numel()
        return result


def _in_place(functional: Any, bound: Bound, op: Any, target: Tensor, *args: Any, **kw: Any) -> Any:
    if bound.counts_steps and target.dtype is torch.float32:
        return op(target, *args, **kw)  # the step counter, which is exact
    result = bound.__torch_dispatch__(functional, (), (target, *args), kw)
    if is_real(target) and _layout(result) == _layout(target) and _fills_storage(target):
        return bound.track(target.copy_(result), bound.error(result))  # hands the buffer over
    return RULES["copy_"](bound, torch.ops.aten.copy_.default, target, result)


def _into(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target := kwargs.pop("out", None), Tensor):
        raise NoRule(name_of(op))
    result = bound.through(op.overloadpacket, *args, **kwargs)
    return RULES["copy_"](bound, torch.ops.aten.copy_.default, target, result)


def _one_by_one(bound: Bound, op: Any, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    method = getattr(Tensor, name := name_of(op).removeprefix("_foreach_"), None)
    if method is None:
        raise NoRule(name_of(op))
    rows = ([arg[i] if isinstance(arg, list) else arg for arg in args] for i in range(len(tensors)))
    results = [bound.through(method, x, *row, **kwargs) for x, row in zip(tensors, rows)]
    return None if name.endswith("_") else results


def derived_by(formula: Rule, mode: Mode, *args: Any, **kwargs: Any) -> Any:
    """NotImplemented if the formula does not take all that its operator does."""
    try:
        return mode.through(formula, *args, **kwargs)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, LookupError, ArithmeticError):
        return NotImplemented


def _composite(formula: Rule, bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    if (derived := derived_by(formula, bound, *args, **kwargs)) is NotImplemented:
        return RULES["any other"](bound, op, *args, **kwargs)
    return bound.reconcile(op(*args, **kwargs), derived)


def _random(bound: Bound, op: Any, *args: Any, **kwargs: Any) -> Any:
    raise NoRule(name_of(op))


def as_aten(mode: Mode, op: Any, *args: Any, **kwargs: Any) -> Any:
    return mode.through(op.impl_aten, *args, **kwargs)


def is_alias(op: Any) -> bool:
    return bool(op.is_view or name_of(op) in _ALIASES or torch.Tag.inplace_view in op.tags)


def functional_of(op: Any) -> Any:
    """Of an operator that works in place, the one that does not."""
    if not (op._schema.is_mutable and (name := name_of(op)).endswith("_")):
        return None
    packet, overload = getattr(torch.ops.aten, name[:-1], None), op._overloadname or "default"
    return getattr(packet, f"Tensor_{overload}" if name == "pow_" else overload, None)


def decomposition_of(op: Any) -> Any:
    return decomposition_table.get(op)


@functools.cache
def _handler(op: Any, lenient: bool) -> Rule | None:
    name = name_of(op)
    if op.namespace == "prims":
        return as_aten
    if name.startswith("_foreach_"):
        return _one_by_one
    if is_alias(op):
        return None
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _random
    if any(argument.is_out for argument in op._schema.arguments):
        return _into
    if found := (lenient and LENIENT_RULES.get(name)) or RULES.get(name):
        return found
    if name in FORMULAS:
        return functools.partial(_composite, FORMULAS[name])
    if op._schema.is_mutable and name.endswith("_"):
        functional = functional_of(op)
        return functools.partial(_in_place, functional) if functional else RULES["any other"]
    if torch.Tag.pointwise in op.tags:
        return RULES["pointwise"]
    if formula := decomposition_of(op):
        return functools.partial(_composite, formula)
    return RULES["any other"]


def unbounded_where(condition: Tensor, error: Tensor) -> Tensor:
    return error.masked_fill(condition, math.inf)
