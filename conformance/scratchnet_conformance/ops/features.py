"""What code may support beyond its plain shapes, and whether it means to.

Plain code passes, and the report names its limits. Once code declares a feature, or handles it in
part, it is held to every form of it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

from ..engine.attempt import Attempt
from .inputs import ANY, Input
from .row import Row, each_input

IGNORED, ONE_CLASS = "targets of -100", "a single class"


@dataclass(frozen=True)
class Form:
    """One way for an example to use a feature."""

    change: Callable[[Input], Input] = lambda item: item
    options: Mapping[str, Any] = field(default_factory=dict)
    hidden: str = ""  # where the first input holds -inf
    forward_decides: bool = False  # whether the code supports it, example by example
    view: str = ""
    manner: tuple[str, ...] = ()
    owed: bool = False  # no caller can avoid it, so the code may not refuse it

    def declined(self, attempt: Attempt) -> bool:
        refused = attempt.breakage is not None and attempt.breakage.refusal and not self.owed
        return refused or (self.forward_decides and not _forward_right(attempt))

    def of(self, row: Row) -> Row:
        return each_input(self.change)(row, ())


@dataclass(frozen=True)
class Feature:
    name: str
    cause: Any  # the kind of cause, where only this feature fails
    forms: Mapping[str, Form]
    # Code means to support the feature if it shows so on every form of one of these groups.
    gates: tuple[tuple[str, ...], ...] = ()
    shown_by: Callable[[Attempt], bool] = lambda attempt: not attempt.failed
    text: str = ""  # the cause, if it has words of its own


def _wrong(attempt: Attempt) -> dict[Any, bool]:
    """For each wrong tensor, whether it has the right shape."""
    pairs = {key: c.pair(key) for c in attempt.failing for key in c.wrong}
    return {key: yours.shape == expected.value.shape for key, (yours, expected) in pairs.items()}


def _forward_right(attempt: Attempt) -> bool:
    return not attempt.breakage and all(key.stage == "backward" for key in _wrong(attempt))


def _runs_at_this_rank(shared: list[str], attempt: Attempt) -> bool:
    """Gradients of the wrong shape are plain two-axis code's, unless another is summed rightly."""
    wrong = _wrong(attempt)
    some_right = any(("backward", name) not in wrong for name in shared)
    return _forward_right(attempt) and (all(wrong.values()) or some_right)


def _ranks(row: Row, declared: bool) -> Iterator[Feature]:
    first = row.inputs[0].axes
    if any(ANY in item.axes for item in row.inputs):
        leads = {
            "2 leading axes": ("2", ANY),
            "3 leading axes": ("3", "2", ANY),
            "no leading axis": (),
        }
        forms = {name: Form(partial(_spliced, ANY, lead)) for name, lead in leads.items()}
        yield Feature("any leading axes", "rank", forms)
        return
    limits = {item.limit for item in row.inputs}
    for extra in row.ranks if first else ():

        def change(item: Input, extra: int = extra) -> Input:
            if item.parameter or item.axes[:1] != first[:1]:
                return item
            more = ("5", "2")[-extra:] if extra > 0 else ()
            axes = item.axes[extra < 0 :]
            return replace(item, axes=(*axes, *more) if row.spatial else (*more, *axes))

        count = len(first) + extra
        name = f"{count} ax{'i' if count == 1 else 'e'}s"
        # A table's gradient is scattered, which suits any rank without meaning to.
        summed = (i for i in row.inputs if i.parameter and not limits & {*i.axes[:1]})
        shared = [item.name for item in summed if item.learns and extra == 1]
        gates = () if declared and extra > 0 else ((name,),)
        if count:
            yield Feature(
                name,
                "rank",
                {name: Form(change, forward_decides=bool(gates))},
                gates,
                partial(_runs_at_this_rank, shared),
            )


def _spliced(axis: str, instead: tuple[str, ...], item: Input) -> Input:
    axes = (new for old in item.axes for new in (instead if old == axis else (old,)))
    return replace(item, axes=tuple(axes))


def _broadcasting(row: Row) -> Iterator[Feature]:
    operands = [item for item in row.inputs if item.learns]
    if len(operands) < 2 or any(item.parameter or ANY in item.axes for item in row.inputs):
        return
    columns = [
        {*axes} - {"1"} for axes in zip_longest(*(i.axes[::-1] for i in row.inputs), fillvalue="1")
    ]
    whole = (
        tuple(min(c, default="1") for c in columns[::-1])
        if all(len(c) < 2 for c in columns)
        else None
    )

    def form(one: Input, shrink: Callable[[tuple[str, ...]], tuple[str, ...]]) -> Form:
        def change(item: Input) -> Input:
            axes = ("2", "5", *(item.axes if whole is None else whole))
            return replace(item, axes=shrink(axes) if item.name == one.name else axes)

        return Form(change)

    ways: dict[str, Callable[[tuple[str, ...]], tuple[str, ...]]] = {
        "two axes fewer": lambda axes: axes[2:],
        "an axis of length 1": lambda axes: (axes[0], "1", *axes[2:]),
        "an axis fewer and one of length 1": lambda axes: ("1", *axes[2:]),
        "two axes of length 1": lambda axes: ("1", "1", *axes[2:]),
    }
    if whole:
        ways["a last axis of length 1"] = lambda axes: (*axes[1:-1], "1")
    forms = {f"{i.name} with {way}": form(i, ways[way]) for way in ways for i in operands}
    gates = tuple(tuple(f"{i.name} with {way}" for i in operands) for way in list(ways)[:2])
    yield Feature("broadcasting", "broadcasting", forms, gates)


def features_of(row: Row, varied: tuple[str, ...], pinned: Mapping[str, Any]) -> Iterator[Feature]:
    yield from _ranks(row, "normalized_shape" in varied)
    yield from _broadcasting(row)
    for option, (low, high) in ((k, v) for k, v in row.pairs.items() if k in varied):
        pairs = [(high, high), (low, high), (high, low)]
        forms = {f"{option}={pair}": Form(options={option: pair}) for pair in pairs}
        gate = next(iter(forms))
        yield Feature(f"{option} as a pair", "option", forms, ((gate,),), _forward_right)
    if row.logits:
        forms = {f"-inf {where}": Form(hidden=where) for where in ("last", "first", "scattered")}
        yield Feature("-inf among the logits", "mask", forms, (("-inf last",),))
    if "ignore_index" in row.options:

        def ignorable(item: Input) -> Input:
            return replace(item, kind="label") if item.kind == "index" else item

        classes = row.inputs[1].limit

        def single(item: Input) -> Input:
            return replace(_spliced(classes, ("1",), item), limit="1" * bool(item.limit))

        yield Feature(
            ONE_CLASS, "shape", {ONE_CLASS: Form(single)}, ((ONE_CLASS,),), _forward_right
        )
        name, declared = IGNORED, "ignore_index" in (*varied, *pinned)
        form = Form(ignorable, {"ignore_index": -100} if declared else {})
        yield Feature(name, "mask", {name: form}, () if declared else ((name,),), _forward_right)
