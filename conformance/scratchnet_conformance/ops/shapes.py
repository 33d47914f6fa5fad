"""Shape signatures such as "(n,i),(o,i)->(n,o)" and "(n,c),index[c](n)"."""

import re
from dataclasses import dataclass

from scratchnet.errors import require, require_known

KINDS = ("real", "positive", "probability", "integer", "constant", "index")
_ITEM = r"(\w*)(?:\[(\w+)\])?\(([\w,]*)\)"


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...]  # names of drawn sizes, or digits
    kind: str = "real"
    limit: str = ""  # for indices: the size that they stay below
    role: str = "data"  # or "parameter"; layout conventions tell them apart
    learns: bool = True  # whether backward returns a gradient for it

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(size_of(axis, sizes) for axis in self.axes)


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
        require_known(kind := kind or "real", KINDS, "kind of input")
        require((kind == "index") == bool(limit), "indices are written index[limit](axes)")
        names = tuple(filter(None, axes.split(",")))
        require(all(not n.isdigit() or int(n) for n in names), f"shapes={signature!r}: a size of 0")
        learns = kind not in ("index", "constant")
        parsed.append(Input(f"x{number}", names, kind, limit, learns=learns))
    return parsed, len(re.findall(_ITEM, outputs)) if arrow else None
