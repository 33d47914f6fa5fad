"""Numbers, sums of products and places, as a trace writes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops import Array

MOST_TERMS = 4


def number(value: Any) -> str:
    return f"{value + 0.0:.4g}"


def factor(value: Any) -> str:
    return f"({number(value)})" if value < 0 else number(value)


def vector(values: Array) -> str:
    flat = np.ravel(values)
    return f"[{', '.join(map(number, flat[:10]))}{f', … {len(flat)} in all' * (len(flat) > 10)}]"


def largest(sizes: Array, most: int) -> Sequence[int]:
    return sorted(np.argsort(-np.abs(sizes), kind="stable")[:most].tolist())


def products(left: Array, right: Array) -> str:
    shown = largest(left * right, MOST_TERMS)
    terms = [f"{factor(left[i])} × {factor(right[i])}" for i in shown]
    return " + ".join(terms + [f"({len(left) - len(shown)} more)"] * (len(left) > len(shown)))


def at(*place: object) -> str:
    return f"[{','.join(map(str, place))}]"
