"""Runs the user's optimiser through one case and judges each step. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from scratchnet.ops import Array

from ..answers import Answers
from ..conventions import Accepted
from ..request import Request
from ..trial import Breakage, Draw, Trial, call, describe, snapshot


@dataclass
class Case:
    params: list[Array]
    grads: list[list[Array]]  # by step, then by tensor
    hyper: dict[str, Any]  # for the torch side
    passed: list[str]  # those that `make` takes
    rates: list[float] | None = None


# Given a step's number and the candidate's parameters before it.
Reference = Callable[[int, list[Array]], Answers]


def update_names(count: int) -> list[str]:
    return [f"update of tensor {index}" for index in range(count)]


def _stepped(step: Any, case: Case, index: int, held: list[Array], dtype: str) -> list[Array]:
    rate = {"lr": case.rates[index]} if case.rates else {}
    returned = call("step", "update", step, [g.copy() for g in case.grads[index]], **rate)
    returned = held if returned is None else returned
    if not isinstance(returned, (list, tuple)) or len(returned) != len(case.params):
        text = (
            f"your step returned {describe(returned)}; expected None or {len(case.params)} arrays"
        )
        raise Breakage("contract", text, "update")
    after = [snapshot(array, "a new parameter", "update", dtype) for array in returned]
    for new, old in zip(after, case.params):
        if new.shape != old.shape:
            text = f"a parameter of shape {old.shape} came back with shape {new.shape}"
            raise Breakage("contract", text, "update")
    return after


def follow(
    request: Request, accepted: Accepted, case: Case, reference: Reference, draw: Draw
) -> Trial:
    trial = Trial(case, request.dtype, draw)
    held, before = [array.copy() for array in case.params], case.params
    try:
        hyper = {name: case.hyper[name] for name in case.passed}
        step = call("make", "update", request.functions["make"], held, **hyper)
        if not callable(step):
            text = f"your make returned {describe(step)}; expected a function step(grads)"
            raise Breakage("contract", text, "update")
        for index in range(len(case.grads)):
            after = _stepped(step, case, index, held, request.dtype)
            trial.note_dtypes(after, accepted)
            moves = [new.astype(np.float64) - old for new, old in zip(after, before)]
            trial.judge(
                dict(zip(update_names(len(moves)), moves)), reference(index, before), index + 1
            )
            before = after
            if trial.seen_enough:
                break
    except Breakage as breakage:
        trial.breakage = breakage
    return trial
