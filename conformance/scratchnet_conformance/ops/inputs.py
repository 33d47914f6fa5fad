"""An op's inputs, and shape signatures such as "(n,i),(o,i)->(n,o)" and "(...,c),index[c](...)"."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from scratchnet.plumbing.errors import require, require_known

from . import matrices
from .fill import Domain

ANY = "..."  # any number of axes
KINDS = ("real", "positive", "probability", "integer", "constant", "index", "label", "mask")
_SIZE = r"(?:\.\.\.|\w+(?:[*+-]\w+)*)"
_ITEM = rf"([\w+]*)(?:\[({_SIZE})\])?\(((?:{_SIZE},?)*+)\)"


@dataclass(frozen=True)
class Input:
    name: str
    axes: tuple[str, ...]  # names of drawn sizes, digits, or sums of their products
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
    words = (w for i in inputs for axis in (*i.axes, i.limit) for w in re.split("[*+-]", axis))
    return list(dict.fromkeys(word for word in words if word and not word.isdigit()))


def size_of(axis: str, sizes: dict[str, int]) -> int:
    if axis in sizes:
        return sizes[axis]
    terms = (term.split("*") for term in axis.replace("-", "+-1*").split("+"))
    size = sum(math.prod(sizes[w] if w in sizes else int(w) for w in term) for term in terms)
    require(size > 0, f"shapes=: {axis} can be {size}; give sizes= that keep it above 0")
    return size


def parse(signature: str) -> tuple[list[Input], int | None]:
    """The inputs, and how many outputs count, if the signature says."""
    joined = re.sub(r"(?<=[a-z])\s+(?=[a-z]\w*[\[(+ ])", "+", str(signature))
    inputs, arrow, outputs = "".join(joined.split()).partition("->")
    for side in (inputs, outputs) if arrow else (inputs,):
        expected = "expected a signature such as '(n,i),(o,i)->(n,o)'"
        require(re.fullmatch(f"{_ITEM}(,{_ITEM})*", side), f"shapes={signature!r}: {expected}")
    parsed = []
    for number, (words, limit, axes) in enumerate(re.findall(_ITEM, inputs), 1):
        for word in (kinds := words.split("+") if words else []):
            require_known(word, (*KINDS, *matrices.KINDS), "kind of input")
        domains = sorted({*kinds} - {"constant", "real"})
        kind: Any = "natural" if domains == ["integer", "positive"] else "".join(domains) or "real"
        require(kind == "natural" or not domains[1:], f"shapes=: nothing can be {words}")
        require(
            (kind in ("index", "label")) == bool(limit), "indices are written index[limit](axes)"
        )
        names = tuple(filter(None, axes.split(",")))
        require(all(not n.isdigit() or int(n) for n in names), f"shapes={signature!r}: a size of 0")
        require(names.count(ANY) < 2, f"shapes={signature!r}: an input has {ANY} twice")
        learns = kind not in ("index", "label", "mask") and "constant" not in kinds
        parsed.append(Input(f"x{number}", names, kind, limit, learns=learns))
    return parsed, len(re.findall(_ITEM, outputs)) if arrow else None
