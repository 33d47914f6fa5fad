"""All that is particular to one op. A convention is a change to its row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.example import Example
from ..core.expected import Expectations
from ..core.variant import Variants
from ..explain.diagnosis import Explanation
from .inputs import Input
from .planter import Planter
from .torch_op import Twin

Sizes = dict[str, int]
Options = dict[str, Any]


@dataclass(frozen=True)
class Row:
    twin: Twin
    inputs: tuple[Input, ...]
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # torch's default first
    conventions: Variants = ()  # in the order in which their changes are made
    bugs: Callable[[Planter], Iterable[Explanation]] = lambda plant: ()  # besides those of any op
    optional: int = 0  # trailing inputs that a forward may leave out
    required: Sequence[str] = ()  # options for which torch has no default, or one that guesses
    unlike_torch: Sequence[str] = ()  # options whose first value is not torch's default
    extras: tuple[Input, ...] = ()  # arrays passed by keyword, if the forward declares them
    settle: Callable[[Sizes, Options], None] = lambda *_: None  # makes sizes and options agree
    complete: Callable[[Example], Example] = lambda example: example  # adds what follows from them
    short: Sequence[int] = (1, 2, 3, 4, 5, 7)  # the sizes of an axis
    long: Sequence[int] = (33, 130, 300)  # sizes that one axis at a time is stretched to
    ranks: Sequence[int] = (1, 2, -1)  # how many axes more the data may have
    spatial: bool = False  # they come last, not first
    pairs: Mapping[str, tuple[int, int]] = field(
        default_factory=dict
    )  # options by height and width
    logits: bool = False  # the first input may hold -inf
    masking: Sequence[str] = ()  # options that leave out whole tiles of two long axes
    unfused: Twin | None = None  # step by step, so that a path through it can be cut
    elementwise: bool = False
    predict: Callable[[Example], Expectations] | None = None  # a planted bug's, in torch's place

    @property
    def keywords(self) -> dict[str, Sequence[Any]]:
        """What each option may be. An array is there or not, and state always is."""
        arrays = {extra.name: (True,) if extra.updated else (None, True) for extra in self.extras}
        return {**self.options, **arrays}


def wrapping(wrap: Callable[..., Any]) -> Callable[[Row, Variants], Row]:
    """The change to a row whose twin becomes `wrap(twin, *inputs, **options)`."""
    return lambda row, _: replace(row, twin=lambda *xs, **options: wrap(row.twin, *xs, **options))


def each_input(change: Callable[[Input], Input]) -> Callable[[Row, Variants], Row]:
    def changed(row: Row, variants: Variants) -> Row:
        inputs, extras = (tuple(map(change, items)) for items in (row.inputs, row.extras))
        return replace(row, inputs=inputs, extras=extras)

    return changed
