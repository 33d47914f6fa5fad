"""The public calls. docs/checking.md is their manual."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from scratchnet.plumbing.errors import require

from .core.call import Call
from .core.report import Mismatch, Report
from .run.calls import Accept, make_call, report_on


def _passed(call: Call) -> Report:
    __tracebackhide__ = True
    report, hypothesis = report_on(call), sys.modules.get("hypothesis")
    if hypothesis and hypothesis.currently_in_test_context() and report.examples == 1:
        # In a @given test, an example whose bound decides nothing is no pass and no failure.
        hypothesis.assume(all(tensor.status != "undecided" for tensor in report.tensors))
        hypothesis.event("share of the bound used", f"{min(report.used, 1):.1f}")
    if not report.passed:
        raise Mismatch(report)
    return report


def check_op(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    like: Any,
    *,
    shapes: str | None = None,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: Any = None,
    accept: Accept = None,
    seed: int | None = None,
    profile: str | None = None,
) -> Report:
    """Hold `forward(*inputs) -> (output, cache)` and `backward(upstream, cache)` to `like`.

    `like` is the name of a function in torch.nn.functional, or any torch callable or module with
    `shapes`. Returns the report on a pass, and otherwise raises `Mismatch`.
    """
    __tracebackhide__ = True
    return _passed(make_call("check_op", ("forward", "backward"), **locals()))


def _callable(candidate: Any) -> Any:
    if not isinstance(candidate, type):
        return candidate
    is_function = hasattr(candidate, "setup_context")
    require(is_function, f"candidate takes an instance, not the class {candidate.__name__}")
    return candidate.apply  # type: ignore[attr-defined]


def _dtype_of(candidate: Any) -> Any:
    own: Any = getattr(candidate, "parameters", list)()
    return next((p.dtype for p in own if p.is_floating_point()), "float32")


def check_autograd(
    candidate: Callable[..., Any],
    like: Any,
    *,
    shapes: str | None = None,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    options: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: Any = None,
    accept: Accept = None,
    seed: int | None = None,
    profile: str | None = None,
) -> Report:
    """Hold a torch function, a `Function.apply` or a module to `like`, as `check_op` would.

    It gets tensors on `device`, by default in float32 or in the dtype of its own parameters.
    """
    __tracebackhide__ = True
    candidate = _callable(candidate)
    return _passed(make_call("check_autograd", ("candidate",), _dtype_of(candidate), **locals()))


def check_optimizer(
    make: Callable[..., Any],
    like: Any,
    *,
    example: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: Any = None,
    accept: Accept = None,
    seed: int | None = None,
    profile: str | None = None,
    **hyper: Any,
) -> Report:
    """Hold `make(params, **hyper) -> step(grads)` to `like`, a name or class of torch.optim."""
    __tracebackhide__ = True
    return _passed(make_call("check_optimizer", ("make",), **locals()))


def check_training(
    train: Callable[..., Any],
    like: Any,
    *,
    loss: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    batches: Sequence[tuple[Any, Any]] | None = None,
    scheduler: Callable[..., Any] | None = None,
    clip: float | Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    example: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: Any = None,
    accept: Accept = None,
    seed: int | None = None,
    profile: str | None = None,
) -> Report:
    """Follow the generator `train(params, batches)` in lockstep with `like`.

    `like` is a milestone's name, or a torch module with `loss`, `optimizer` and `batches`.
    """
    __tracebackhide__ = True
    return _passed(make_call("check_training", ("train",), **locals()))
