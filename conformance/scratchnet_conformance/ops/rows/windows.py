"""Convolution and pooling, along any number of axes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.nn import functional as F

from ...core.example import Example
from ...core.layout import BIAS_COLUMN, BIAS_ROW, CHANNELS_LAST, HWIO, IMAGE_BIASES, OHWI
from ...core.variant import Variant, Variants
from ..inputs import data, parameter
from ..planter import Planter
from ..row import Options, Row, Sizes, wrapping
from ..torch_op import Twin

PAIRS = {"kernel_size": (2, 3), "stride": (1, 2), "padding": (0, 1), "dilation": (1, 2)}


def _settle_image(axes: str, sizes: Sizes, options: Options, kernel: Any) -> None:
    """The drawn height and width count from the smallest image that the kernel fits."""
    for axis, side, gap in np.broadcast([*axes], kernel, options.get("dilation", 1)):
        if axis in sizes:
            sizes[axis] += int(gap * (side - 1))


def _flipped_bug(plant: Planter) -> Iterator[Variant]:
    text = "the kernel is the wrong way round for {tensor}"
    yield plant.input("transpose", text, "weight", lambda w: np.flip(w, (*range(2, w.ndim),)))


def _square(row: Row, variants: Variants) -> Row:
    def settle(sizes: Sizes, options: Options) -> None:
        sizes |= {"q": sizes["p"]} if "p" in sizes else {}
        row.settle(sizes, options)

    return replace(row, settle=settle)


def _convolution(twin: Twin, image: str, kernel: str, *conventions: Variant) -> Row:
    def settle(sizes: Sizes, options: Options) -> None:
        groups = options.get("groups", 1)
        if {"i", "o"} <= set(sizes):
            sizes.update(c=sizes["i"] * groups, o=sizes["o"] * groups)
        _settle_image(image, sizes, options, [sizes.get(axis, 1) for axis in kernel])

    return Row(
        twin,
        (data("x", f"nc{image}"), parameter("weight", f"oi{kernel}"), parameter("bias", "o")),
        {"stride": (1, 2, 3), "padding": (0, 1, 2), "dilation": (1, 2), "groups": (1, 2)},
        (*conventions, BIAS_ROW, BIAS_COLUMN, FLIPPED),
        _flipped_bug,
        optional=1,
        settle=settle,
        short=(1, 2, 3, 4),
        long=(9, 18),
        ranks=(),
        pairs=PAIRS if image[1:] else {},
    )


def _settle_pool(image: str, sizes: Sizes, options: Options) -> None:
    padding, most = options.get("padding"), int(np.min(options["kernel_size"])) // 2
    if isinstance(padding, (int, tuple)):
        clipped = np.minimum(padding, most).tolist()
        options["padding"] = clipped if isinstance(padding, int) else tuple(clipped)
    _settle_image(image, sizes, options, options["kernel_size"])


def _with_stride(example: Example) -> Example:
    """What torch means by a stride of None, spelt out."""
    options = example.options
    implied = {"stride": options["kernel_size"]} if options.get("stride", 1) is None else {}
    return replace(example, options=options | implied)


def _pool(twin: Twin, image: str, *conventions: Variant, **options: Sequence[Any]) -> Row:
    window = {"kernel_size": (2, 3, 1), "stride": (None, 1, 2, 3), "padding": (0, 1)}
    return Row(
        twin,
        (data("x", f"nc{image}"),),
        window | {"ceil_mode": (False, True)} | options,
        conventions,
        required=["kernel_size"],
        settle=partial(_settle_pool, image),
        complete=_with_stride,
        short=(1, 2, 3, 4, 5),
        long=(17, 34),
        ranks=(),
        pairs=PAIRS if image[1:] else {},
    )


FLIPPED = Variant(
    "flipped_kernel",
    "the kernel is flipped, as in a true convolution",
    change=wrapping(
        lambda twin, x, w, *bias, **o: twin(x, w.flip([*range(2, w.dim())]), *bias, **o)
    ),
)
SQUARE = Variant("square_kernel", "the kernel must be square", change=_square)
UNCOUNTED = Variant(
    "padding_not_counted",
    "the average leaves the padding out",
    option="count_include_pad",
    value=False,
)
ROWS = {
    "conv1d": _convolution(F.conv1d, "w", "q"),
    "conv2d": _convolution(F.conv2d, "hw", "pq", CHANNELS_LAST, HWIO, OHWI, SQUARE, *IMAGE_BIASES),
    "max_pool1d": _pool(F.max_pool1d, "w", dilation=(1, 2)),
    "max_pool2d": _pool(F.max_pool2d, "hw", CHANNELS_LAST, dilation=(1, 2)),
    "avg_pool2d": _pool(
        *(F.avg_pool2d, "hw", CHANNELS_LAST, UNCOUNTED),
        count_include_pad=(True, False),
        divisor_override=(None, 3),
    ),
}
