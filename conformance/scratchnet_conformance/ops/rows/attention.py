"""Scaled dot-product attention."""

import math
from dataclasses import replace

from torch.nn import functional as F

from ...core.variant import Variant
from ..inputs import Input, data, given
from ..row import Options, Row, Sizes, each_input
from .softmax import unfused_softmax


def _settle(sizes: Sizes, options: Options) -> None:
    if options.get("is_causal"):
        options["attn_mask"] = None  # torch takes one or the other
        if "l" in sizes:
            sizes["s"] = sizes["l"]


def _with_heads(item: Input) -> Input:
    return replace(item, axes=(item.axes[0], "2", *item.axes[1:])) if len(item.axes) == 3 else item


SINGLE_SEQUENCE = Variant(
    "single_sequence",
    "attention takes one sequence, with no batch axis",
    change=each_input(lambda item: replace(item, axes=item.axes[-2:])),
    group="rank",
)
HEAD_AXIS = Variant(
    "head_axis",
    "attention takes (batch, heads, length, features)",
    change=each_input(_with_heads),
    group="rank",
)
NO_EMPTY_ROWS = Variant(
    "no_empty_rows",
    "a mask must leave each query a key",
    change=each_input(lambda i: replace(i, kind="covering mask") if i.kind == "mask" else i),
    sought=False,
)
ROWS = {
    "scaled_dot_product_attention": Row(
        F.scaled_dot_product_attention,
        (data("query", "nle", "root"), data("key", "nse", "root"), data("value", "nsv")),
        {"is_causal": (False, True), "scale": (None, 0.3, 2.0)},
        (SINGLE_SEQUENCE, HEAD_AXIS, NO_EMPTY_ROWS),
        extras=(given("attn_mask", "ls", "mask"),),
        settle=_settle,
        long=(33, 130),
        ranks=(1, -1),
        masking=["is_causal"],
        unfused=lambda q, k, v, **_: unfused_softmax(q @ k.mT / math.sqrt(q.shape[-1])) @ v,
    )
}
