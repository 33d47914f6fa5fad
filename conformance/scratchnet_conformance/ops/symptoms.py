"""Causes that show in the failures of an op, or in what makes them go away."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import cast
from ..core.expected import Expected, agrees, shares
from ..core.report import Cause
from ..engine.attempt import Attempt, Reference
from ..explain.diagnosis import ENOUGH, INAPPLICABLE, Evidence, Explanation, Symptom
from .examples import VIEWS
from .torch_op import TorchOp


def of_storage(evidence: Evidence) -> Iterator[Symptom]:
    yield Symptom(
        "memory-order",
        "the code assumes C-contiguous memory: the same numbers pass once copied",
        lambda a: a.example.view in VIEWS and evidence.cured(replace(a.example, view="")),
    )
    yield Symptom(
        "integer",
        "results take the dtype of an integer input: the same numbers pass as floats",
        lambda a: a.example.integers and evidence.cured(replace(a.example, integers=())),
    )
    call = evidence.check.call
    if remedy := getattr(call.first, "remedy", None):
        functions = call.functions | {"forward": remedy.forward}
        check = replace(evidence.check, call=replace(call, functions=functions))
        yield Symptom(remedy.kind, remedy.text, lambda a: not check.attempt(a.example).failed)


def _squeezed(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    alike = yours.squeeze().shape == expected.value.squeeze().shape
    return alike and agrees(yours.reshape(expected.value.shape), expected)


def _sums_to_it(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    extra, value = yours.ndim - expected.value.ndim, expected.value
    if extra < 0 or yours.size <= value.size:
        return _squeezed(attempt)
    total = yours.sum((*range(extra), *(extra + i for i, n in enumerate(value.shape) if n == 1)))
    return total.size == value.size and agrees(total.reshape(value.shape), expected)


def _cut_short(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    start = tuple(map(slice, yours.shape))
    return agrees(yours, Expected(expected.value[start], expected.bound[start])) and yours.size > 0


def one_number(evidence: Evidence) -> Cause | None:
    telling = 0
    for attempt in evidence.wrong:
        yours, expected = attempt.pair
        slack = np.abs(expected.value).sum() * expected.value.size * attempt.precision.eps
        total, bound = (np.full(yours.shape, a.sum()) for a in (expected.value, expected.bound))
        if not agrees(yours, summed := Expected(total, bound + slack)):
            return None
        # Zeros would fit a total that is lost in its bound, and a single element is its own.
        telling += expected.value.size > 1 and not agrees(total / 2, summed)
    text = "it is summed over every axis, to one number"
    return Cause("wrong-axis", text, len(evidence.wrong)) if telling >= ENOUGH else None


CUT_SHORT = Symptom("shape", "the numbers are right, but the last places are cut off", _cut_short)


def of_shapes(evidence: Evidence) -> Iterator[Explanation]:
    text = "the numbers are right, but an axis of length 1 is dropped or added"
    yield Symptom("shape", text, _squeezed)
    yield one_number
    if evidence.key and evidence.key.stage == "backward":
        yield CUT_SHORT
        text = f"{evidence.key} is not summed over the axis along which its input was shared"
        yield Symptom("shape", text, _sums_to_it)


def _at_kinks_only(op: TorchOp, attempt: Attempt) -> bool:
    (yours, strict), key = attempt.pair, attempt.failing[0].wrong[0]
    worst = op.expected(attempt.example)[key] if strict.probed else strict  # as the span is
    kinked = op.at_kinks(attempt.example)[key].bound > 1e3 * worst.bound
    return bool(kinked[shares(yours, strict) > 1].all())


def of_kinks(op: TorchOp, evidence: Evidence) -> Iterator[Symptom]:
    try:
        if not all(_at_kinks_only(op, attempt) for attempt in evidence.wrong):
            return
    except INAPPLICABLE:
        return
    tied = [attempt for attempt in evidence.wrong if op.tied(attempt.example)]
    shared = (op.varies(a.example, a.failing[0].step.results) for a in tied)
    text = "the gradient is NaN or infinite exactly at a kink, as after a 0 / 0"
    lost = Symptom("kink", text, _not_finite)
    if tied and not any(shared):  # rivals with the same slope make no kink
        yield lost
        return
    text = "tied maxima do not share the gradient: its total is off"
    yield Symptom("ties", text, lambda attempt: len(tied) == len(evidence.wrong))
    yield lost
    yield Symptom("kink", "exactly at the kink the gradient is not between the two slopes", bool)


def _one_share_of_several(attempt: Attempt) -> bool:
    (yours, expected), g = attempt.pair, attempt.example.upstream[0]
    wrong = shares(yours, expected) > 1
    summed = ~np.isin(expected.value[wrong], np.append(g, 0))
    return bool(np.isin(yours[wrong], g).all() and summed.all())


def _at_repeated_ids_only(attempt: Attempt) -> bool:
    """Some row of a table is used more than once, and only such rows are wrong."""
    rows = np.unique(np.nonzero(shares(*attempt.pair) > 1)[0])
    arrays = (attempt.example.inputs | attempt.example.options).values()
    for ids in (x for x in arrays if isinstance(x, np.ndarray) and x.dtype.kind == "i"):
        values, counts = np.unique(ids, return_counts=True)
        if np.isin(rows, values[counts > 1]).all():
            return True
    return False


def not_reduced(evidence: Evidence) -> Symptom:
    def right_at_full_size(attempt: Attempt) -> bool:
        inputs, name = attempt.example.inputs, attempt.failing[0].wrong[0].name
        full = np.broadcast_to(
            inputs[name], np.broadcast_shapes(*(x.shape for x in inputs.values()))
        )
        return evidence.cured(replace(attempt.example, inputs=inputs | {name: full.copy()}))

    text = f"{evidence.key} is not summed rightly over the axes along which it was broadcast"
    return Symptom("broadcasting", text, right_at_full_size)


def of_repeats(evidence: Evidence) -> Iterator[Symptom]:
    def some_are_right(attempt: Attempt) -> bool:
        yours, expected = attempt.pair
        return bool(((shares(yours, expected) <= 1) & (expected.value != 0)).any())

    if any(map(some_are_right, evidence.wrong)):
        text = "only ids that come up twice are wrong: their shares must add up, as with np.add.at"
        yield Symptom("repeated-indices", text, _at_repeated_ids_only)


def of_overlaps(op: TorchOp) -> Symptom:
    def only_where_shared(attempt: Attempt) -> bool:
        example, key = attempt.example, attempt.failing[0].wrong[0]
        ones = {name: np.ones_like(array) for name, array in example.inputs.items()}
        uses = op.plain(
            replace(example, inputs=ones, batches=[[*map(np.ones_like, example.upstream)]])
        )[key]
        once = uses == uses[uses > 0].min()
        return bool(
            uses.max() > uses[once].max()
            and not (shares(*attempt.pair) > 1)[once | (uses == 0)].any()
        )

    text = "only places where windows overlap are wrong: their shares must add up, as with +="
    return Symptom("repeated-indices", text, only_where_shared)


def of_ignored_labels(evidence: Evidence) -> Symptom:
    def cured(attempt: Attempt) -> bool:
        inputs = attempt.example.inputs
        labels = {k: np.maximum(x, 0) for k, x in inputs.items() if x.dtype.kind == "i"}
        return evidence.cured(replace(attempt.example, inputs=inputs | labels))

    return Symptom(
        "mask", "targets of -100 are mishandled: with real labels there all is right", cured
    )


def of_masks(evidence: Evidence) -> Iterator[Symptom]:
    def cured(change: Any, attempt: Attempt) -> bool:
        def mapped(named: dict[str, Any]) -> dict[str, Any]:
            return {
                k: change(v) if getattr(v, "dtype", "") == "bool" else v for k, v in named.items()
            }

        example = attempt.example
        return evidence.cured(
            replace(example, inputs=mapped(example.inputs), options=mapped(example.options))
        )

    text = "a row that is wholly masked is mishandled (accept 'no_empty_rows' rules them out)"
    yield Symptom("mask", text, partial(cured, lambda mask: mask | ~mask.any(-1, keepdims=True)))
    text = "the mask is mishandled: the same numbers pass when it leaves nothing out"
    yield Symptom("mask", text, partial(cured, np.ones_like))


def _passed_or_blocked(attempt: Attempt) -> bool:
    (yours, expected), g = attempt.pair, attempt.example.upstream[0]
    swapped = ((yours == 0) & (expected.value == g)) | ((yours == g) & (expected.value == 0))
    return g.shape == yours.shape and bool(swapped[shares(yours, expected) > 1].all())


OF_ROUTING = (
    Symptom(
        "repeated-indices",
        "a place that is used twice gets one share of the gradient: add them, as with np.add.at",
        _one_share_of_several,
    ),
    Symptom(
        "mask",
        "a wrong mask: the gradient is passed on or blocked in the wrong places",
        _passed_or_blocked,
    ),
)


def _right_when_wider(evidence: Evidence, attempt: Attempt) -> bool:
    example, wider = attempt.example, evidence.check.call.precision.wider
    example = replace(
        example,
        inputs={name: cast(array, wider) for name, array in example.inputs.items()},
        options={name: cast(value, wider) for name, value in example.options.items()},
        batches=[[cast(g, wider) for g in example.upstream]],
    )
    again = evidence.check.attempt(example, Reference(lambda _: attempt.failing[0].expected))
    return again.tensors[attempt.failing[0].wrong[0]].status == "ok"


def _not_finite(attempt: Attempt) -> bool:
    yours, expected = attempt.pair
    return bool((~np.isfinite(yours) & np.isfinite(expected.value)).any())


def overflow(evidence: Evidence) -> Iterator[Symptom]:
    if _not_finite(evidence.failure):
        text = (
            f"{evidence.key} is NaN or infinite at extremes, as after an overflow, log 0 or 0 / 0"
        )
        yield Symptom("overflow", text, lambda a: _not_finite(a) or _right_when_wider(evidence, a))


def lost_precision(evidence: Evidence) -> Symptom:
    text = "lost precision, such as cancellation: the same code is right in a wider float type"
    return Symptom("lost-precision", text, partial(_right_when_wider, evidence))


def wrong_slope(evidence: Evidence) -> Symptom:
    def scales_with_upstream(attempt: Attempt) -> bool:
        (yours, expected), g = attempt.pair, attempt.example.upstream[0]
        factors = np.resize([2.0, -0.5, 4.0], g.shape).astype(g.dtype)  # exact in binary
        other = evidence.check.attempt(replace(attempt.example, batches=[[g * factors]]))
        return agrees(other.pair[0], Expected(yours * factors, 4 * expected.bound))

    text = "the chain rule is applied properly, but the formula for the derivative is wrong"
    return Symptom("wrong-function", text, scales_with_upstream)
