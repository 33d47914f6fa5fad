"""The ways in which autograd and its users call an op, beyond one plain forward and backward."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from ..core.variant import Variant
from ..ops.features import Feature, Form
from ..ops.inputs import ANY, Input
from ..ops.posing import Posed
from .candidate import FIRST_ALONE, LAST_ALONE, TWICE
from .memory import LAYOUTS

CONTIGUOUS = Variant("contiguous_inputs", "its inputs must be contiguous", sought=False)
ONE_BACKWARD = Variant("single_backward", "its backward can run only once", sought=False)
STRIDES, SECOND_BACKWARD = "inputs with strides", "a second backward"
PENDING = ("another call pending", "a call of other sizes pending")
# With how many of the upstream gradient's leading axes are its own.
EXPANDED = {"an upstream gradient from sum()": 0, "an upstream gradient from sum(-1)": -1}
MOST_SINGLY = 6


def _only(names: Collection[str], item: Input) -> Input:
    return replace(item, learns=item.learns and item.name in names)


def _subsets(learning: list[str]) -> Iterator[tuple[str, Form]]:
    for name in learning[:MOST_SINGLY] if learning[1:] else ():
        yield f"only {name} requiring a gradient", Form(partial(_only, [name]))
        if learning[2:]:
            yield f"{name} requiring no gradient", Form(partial(_only, {*learning} - {name}))
    yield "no input requiring a gradient", Form(partial(_only, ()))


def features_of(posed: Posed, own: Collection[str]) -> Iterator[Feature]:
    """`own` names a module's parameters, which lie in memory as the module has them."""
    inputs = [item for item in posed.row.inputs if item.name not in own]
    axes = max(len(item.axes) + 2 * (ANY in item.axes) for item in inputs)
    views = [f"{layout} inputs" for layout, fewest in LAYOUTS.items() if axes >= fewest]
    for item in inputs[:MOST_SINGLY] if inputs[1:] else ():  # one's strides may serve for all
        views += [f"{'transposed' if item.axes[1:] else 'strided'} {item.name}"] * bool(item.axes)
    if views:
        text = "strides are ignored: the same numbers pass when they are contiguous"
        yield Feature(STRIDES, "memory-order", {v: Form(view=v) for v in views}, text=text)
    forms = {f"a {k} upstream gradient": Form(view=f"{k} upstream", owed=True) for k in LAYOUTS}
    forms |= dict.fromkeys(EXPANDED, Form(view="expanded upstream", owed=True))
    text = "the upstream gradient's strides are ignored: the same numbers pass when contiguous"
    yield Feature("upstream gradients with strides", "memory-order", forms, text=text)
    forms = dict(_subsets([item.name for item in posed.row.inputs if item.learns]))
    text = "needs_input_grad is mishandled: all is right when every input requires a gradient"
    yield Feature("inputs that require no gradient", "needs-input-grad", forms, text=text)
    text = "two calls share their saved state or a buffer: each is right on its own"
    yield Feature("two pending calls", "leftover-state", dict.fromkeys(PENDING, Form()), text=text)
    text = f"the first backward spoils what was saved (if by design, accept {ONE_BACKWARD.name!r})"
    forms = {SECOND_BACKWARD: Form(manner=(TWICE,))}
    yield Feature(SECOND_BACKWARD, "leftover-state", forms, text=text)
    forms = {
        f"a gradient for the {which}": Form(manner=(which,)) for which in (FIRST_ALONE, LAST_ALONE)
    }
    text = "an output that gets no gradient is mishandled: all is right when each gets one"
    yield Feature("unused outputs", "ignored-upstream", forms, text=text)
