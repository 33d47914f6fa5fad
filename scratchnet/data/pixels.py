"""From numbers as people store them to bytes and labels. What is ambiguous is refused."""

from collections.abc import Callable

import numpy as np

from ..ops import Array
from ..plumbing.errors import InputError, require

WHITE, CLASSES = 255, 10
DIVISORS = (255, 256)  # by which bytes are brought to the range from 0 to 1
SLACK = 0.15  # of a byte: what three decimals lose
DIM = 100  # the largest of the other usual scales: 1, 15, 16 and 100
Place = Callable[[int], str]  # names a row, for a message


def divisor_of(pixels: Array) -> int:
    """What these pixels were divided by, if they are fractions from 0 to 1."""
    if ((pixels > 0) & (pixels < 1)).sum() <= (pixels > 1).sum():  # a stray value does not decide
        return 1
    return min(DIVISORS, key=lambda by: (np.abs(pixels * by - np.rint(pixels * by)) > SLACK).sum())


def _whole(values: Array, top: int, slack: float = 0.0) -> tuple[Array, Array]:
    nearest = np.rint(values) if values.dtype.kind == "f" else values
    right = (nearest >= 0) & (nearest <= top) & (np.abs(values - nearest) <= slack)
    return nearest, np.argwhere(~right)


def as_bytes(pixels: Array, divisor: int, place: Place) -> Array:
    nearest, wrong = _whole(pixels * divisor, WHITE, SLACK * (divisor > 1))
    if len(wrong):
        share = f"such a number over {divisor}, to three decimals or more"
        raise InputError(
            f"{place(wrong[0][0])} has the pixel {pixels[tuple(wrong[0])]:g}; each must be a whole "
            f"number from 0 to {WHITE}" + f", or each {share}" * (divisor > 1)
        )
    return nearest.astype(np.uint8)


def as_labels(labels: Array, place: Place) -> Array:
    nearest, wrong = _whole(labels, CLASSES - 1)
    if len(wrong):
        raise InputError(
            f"{place(wrong[0][0])} has the label {labels[tuple(wrong[0])]:g}, "
            f"not a whole number from 0 to {CLASSES - 1}"
        )
    return nearest.astype(np.int64)


def require_known_scale(pixels: Array) -> None:
    require(
        (top := int(pixels.max())) > DIM,
        f"no pixel is above {top}, so their scale is unclear; save them with white as {WHITE}"
        + ", before anything cuts their fractions off" * (top == 1),
    )


def label_comes_last(first: Array, last: Array) -> bool:
    """Given the two outer columns. A corner pixel is nearly always 0, or else often above 9."""
    digits = [np.isin(column, range(1, CLASSES)).mean() >= 0.05 for column in (first, last)]
    clean = [np.isin(column, range(CLASSES)).all() for column in (first, last)]
    both = [some and only for some, only in zip(digits, clean)]
    likely = both if any(both) else digits  # in which a wrong label is then found
    require(
        sum(likely) == 1,
        f"{'both' if all(likely) else 'neither'} of its first and last columns could be the label; "
        "give it a header in which that column is called label",
    )
    return bool(likely[1])
