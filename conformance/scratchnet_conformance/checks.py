"""The three public calls. docs/checking.md is their manual."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import settings
from .isolation import isolated
from .replay import record, replay
from .report import Mismatch, Report
from .request import Request, make_request

Accept = str | Iterable[str] | None


def _run(request: Request) -> Report:
    __tracebackhide__ = True
    started, baseline = time.perf_counter(), settings.current.baseline
    report = Report(request.subject, request.dtype, request.device, request.seed)
    key = baseline.next_key() if baseline else ""
    with isolated(request.seed):
        if baseline and baseline.replaying:
            replay(request, baseline, key, report)
        else:
            from .live import examine, examining  # the only way to torch, which replay avoids

            with examining(request) as exam:
                examine(exam, report)
                if baseline and report.tensors:  # a test may expect its check to fail
                    record(request, exam.record(), baseline, key, report)
    report.seconds = time.perf_counter() - started
    if settings.current.listener:
        settings.current.listener(report)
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
    functions = {"forward": forward, "backward": backward}
    details = {"shapes": shapes, "sizes": sizes, "options": options, "example": example}
    common = dtype, device, accept, seed, profile
    return _run(make_request("check_op", functions, like, details, *common))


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
    details, common = {"hyper": hyper, "example": example}, (dtype, device, accept, seed, profile)
    return _run(make_request("check_optimizer", {"make": make}, like, details, *common))


def check_training(
    train: Callable[..., Any],
    like: Any,
    *,
    loss: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    batches: Sequence[tuple[Any, Any]] | None = None,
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
    details: dict[str, Any] = {"loss": loss, "optimizer": optimizer, "batches": batches}
    details |= {"options": options, "example": example}
    common = dtype, device, accept, seed, profile
    return _run(make_request("check_training", {"train": train}, like, details, *common))
