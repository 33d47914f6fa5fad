"""An op's inputs, and shape signatures such as "(n,i),(o,i)->(n,o)" and "(n,c),index[c](n)"."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from scratchnet.errors import require, require_known

from .fill import Domain

KINDS = ("real", "positive", "probability", "integer", "constant", "index")
_ITEM = r"(\w*)(?:\[(\w+)\])?\(([\w,]*)\)"


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...]  # names of drawn sizes, or digits
    kind: Domain = "real"
    limit: str = ""  # for indices: the size that they stay below
    parameter: bool = False  # conventions of layout tell parameters from data
    learns: bool = True  # whether backward returns a gradient for it
    updated: bool = False  # state that the forward updates in place

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(size_of(axis, sizes) for axis in self.axes)


def data(name: str, axes: str, kind: Domain = "real") -> Input:
    return Input(name, tuple(axes), kind)


def parameter(name: str, axes: str) -> Input:
    return Input(name, tuple(axes), parameter=True)


def given(name: str, axes: str, kind: Domain = "real", limit: str = "") -> Input:
    return Input(name, tuple(axes), kind, limit, learns=False)


def free_axes(inputs: Iterable[Input]) -> list[str]:
    named = (axis for item in inputs for axis in (*item.axes, item.limit))
    return list(dict.fromkeys(axis for axis in named if axis and not axis.isdigit()))


def size_of(axis: str, sizes: dict[str, int]) -> int:
    return int(axis) if axis.isdigit() else sizes[axis]


def parse(signature: str) -> tuple[list[Input], int | None]:
    """The inputs, and how many outputs count, if the signature says."""
    inputs, arrow, outputs = "".join(str(signature).split()).partition("->")
    for side in (inputs, outputs) if arrow else (inputs,):
        require(
            re.fullmatch(f"{_ITEM}(,{_ITEM})*", side),
            f"shapes={signature!r}: expected a signature such as '(n,i),(o,i)->(n,o)'",
        )
    parsed = []
    for number, (kind, limit, axes) in enumerate(re.findall(_ITEM, inputs), 1):
        require_known(kind or "real", KINDS, "kind of input")
        require((kind == "index") == bool(limit), "indices are written index[limit](axes)")
        names = tuple(filter(None, axes.split(",")))
        require(all(not n.isdigit() or int(n) for n in names), f"shapes={signature!r}: a size of 0")
        learns = kind not in ("index", "constant")
        parsed.append(Input(f"x{number}", names, kind or "real", limit, learns=learns))
    return parsed, len(re.findall(_ITEM, outputs)) if arrow else None
