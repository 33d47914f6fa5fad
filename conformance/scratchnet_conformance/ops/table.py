"""What each known op is. Adding one is adding a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from .shapes import Input

Twin = Callable[..., Any]
Sizes = dict[str, int]
Options = dict[str, Any]


@dataclass(frozen=True)
class Row:
    twin: Twin
    inputs: tuple[Input, ...]
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # torch's default first
    conventions: tuple[str, ...] = ()
    optional: int = 0  # trailing inputs that a forward may leave out
    extras: tuple[Input, ...] = ()  # arrays passed by keyword, if the forward declares them
    settle: Callable[[Sizes, Options], None] | None = None  # makes sizes and options agree
    long: Sequence[int] = (33, 130, 300)  # sizes that one axis at a time is stretched to
    short: Sequence[int] = (1, 2, 3, 4, 5, 7)
    elementwise: bool = False


def _data(name: str, axes: str, kind: str = "real") -> Input:
    return Input(name, tuple(axes), kind)


def _parameter(name: str, axes: str) -> Input:
    return Input(name, tuple(axes), role="parameter")


def _given(name: str, axes: str, kind: str = "real", limit: str = "") -> Input:
    return Input(name, tuple(axes), kind, limit, learns=False)


def _activation(twin: Twin, *conventions: str, **options: Sequence[Any]) -> Row:
    return Row(twin, (_data("x", "nf"),), options, conventions, elementwise=True)


def _softmax(twin: Twin) -> Row:
    return Row(twin, (_data("x", "nf"),), {"dim": (-1, 0, 1)}, ("examples_as_columns",))


REDUCTION = {"reduction": ("mean", "sum", "none")}
REDUCTIONS = ("sum", "mean_over_rows", "unreduced", "row_sums", "row_means", "examples_as_columns")
GUARDS = ("log_guard", "clip", "floor", "differentiated_guard")


def _regression(twin: Twin, *conventions: str, **options: Sequence[Any]) -> Row:
    inputs = (_data("prediction", "nf"), _given("target", "nf"))
    return Row(twin, inputs, REDUCTION | options, REDUCTIONS + conventions)


def _binary(twin: Twin, first: Input, conventions: tuple[str, ...], *extras: Input) -> Row:
    conventions = (*REDUCTIONS, *GUARDS, "hard_targets", *conventions)
    extras = (_given("weight", "nf", "weights"), *extras)
    return Row(twin, (first, _given("target", "nf", "target")), REDUCTION, conventions, 0, extras)


def _classes(twin: Twin, first: str, *conventions: str, **options: Sequence[Any]) -> Row:
    return Row(
        twin,
        (_data(first, "nc"), _given("target", "n", "index", "c")),
        {**REDUCTION, "ignore_index": (-100, 0, 1), **options},
        (
            "sum",
            "unreduced",
            "mean_over_classes",
            "one_hot_targets",
            "examples_as_columns",
            *conventions,
        ),
        extras=(_given("weight", "c", "weights"),),
    )


def _layer_norm(x: Tensor, *affine: Tensor, normalized_shape: Any = None, eps: float = 1e-5) -> Any:
    weight, bias = (*affine, None, None)[:2]
    shape = normalized_shape or (x.shape[-1:] if weight is None else weight.shape)
    return F.layer_norm(x, shape, weight, bias, eps)


def _batch_norm(x: Tensor, *affine: Tensor, training: bool = True, **options: Any) -> Tensor:
    running = options.pop("running_mean", None), options.pop("running_var", None)
    weight, bias = (*affine, None, None)[:2]
    return F.batch_norm(x, *running, weight, bias, training, **options)


def _dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """With every element kept. The mask is recovered from the candidate's output."""
    return x / (1 - p) if training else F.dropout(x, p, training=False)


def _pair(value: Any) -> Sequence[int]:
    return value if isinstance(value, (tuple, list)) else (value, value)


def _settle_image(sizes: Sizes, options: Options, kernel: Sequence[int]) -> None:
    """The drawn height and width count from the smallest image that the kernel fits."""
    dilation = _pair(options.get("dilation", 1))
    for axis, side, gap in zip("hw", kernel, dilation):
        if axis in sizes:
            sizes[axis] += gap * (side - 1)


def _settle_convolution(sizes: Sizes, options: Options) -> None:
    groups = options.get("groups", 1)
    if {"i", "o"} <= set(sizes):
        sizes.update(c=sizes["i"] * groups, o=sizes["o"] * groups)
    _settle_image(sizes, options, (sizes.get("p", 1), sizes.get("q", 1)))


def _settle_pool(sizes: Sizes, options: Options) -> None:
    kernel = _pair(options["kernel_size"])
    if isinstance(options.get("padding"), int):
        options["padding"] = min(options["padding"], min(kernel) // 2)
    _settle_image(sizes, options, kernel)


def _settle_batch_norm(sizes: Sizes, options: Options) -> None:
    if options.get("running_mean") is None:
        options["training"] = True
    if options.get("training", True) and "n" in sizes:
        sizes["n"] = max(sizes["n"], 2)


def _settle_attention(sizes: Sizes, options: Options) -> None:
    if options.get("is_causal"):
        options["attn_mask"] = None  # torch takes one or the other
        if "l" in sizes:
            sizes["s"] = sizes["l"]


def _settle_embedding(sizes: Sizes, options: Options) -> None:
    if options.get("padding_idx") is not None and "v" in sizes:
        sizes["v"] = max(sizes["v"], options["padding_idx"] + 1)


def _pool(twin: Twin, *conventions: str, **options: Sequence[Any]) -> Row:
    window = {"kernel_size": (2, 3, 1), "stride": (None, 1, 2, 3), "padding": (0, 1)}
    return Row(
        twin,
        (_data("x", "nchw"),),
        window | {"ceil_mode": (False, True)} | options,
        ("channels_last", *conventions),
        settle=_settle_pool,
        long=(17, 34),
        short=(1, 2, 3, 4, 5),
    )


AFFINE = (_parameter("weight", "f"), _parameter("bias", "f"))
NORM_CONVENTIONS = ("eps", "bias_row", "bias_column", "examples_as_columns")
RUNNING = ("running_mean", "running_var")
NORM_EPS = (1e-5, 1e-3, 1e-8)

OPS = {
    "linear": Row(
        F.linear,
        (_data("x", "ni"), _parameter("weight", "oi"), _parameter("bias", "o")),
        conventions=("weights_in_out", "bias_row", "bias_column", "examples_as_columns"),
        optional=1,
    ),
    "sigmoid": _activation(F.sigmoid),
    "tanh": _activation(F.tanh),
    "relu": _activation(F.relu),
    "leaky_relu": _activation(F.leaky_relu, "negative_slope", negative_slope=(0.01, 0.2, 0.5)),
    "elu": _activation(F.elu, "alpha", alpha=(1.0, 0.5, 2.0)),
    "gelu": _activation(F.gelu, "gelu_tanh", approximate=("none", "tanh")),
    "silu": _activation(F.silu),
    "softplus": _activation(F.softplus, "beta", beta=(1.0, 0.5, 3.0)),
    "softmax": _softmax(F.softmax),
    "log_softmax": _softmax(F.log_softmax),
    "mse_loss": _regression(F.mse_loss, "half"),
    "l1_loss": _regression(F.l1_loss),
    "huber_loss": _regression(F.huber_loss, "delta", delta=(1.0, 0.3, 2.5)),
    "binary_cross_entropy": _binary(
        F.binary_cross_entropy,
        _data("p", "nf", "probability"),
        ("log_and_denominator_guard", "gradient_for_logits"),
    ),
    "binary_cross_entropy_with_logits": _binary(
        F.binary_cross_entropy_with_logits,
        _data("logits", "nf"),
        (),
        _given("pos_weight", "f", "weights"),
    ),
    "cross_entropy": _classes(
        F.cross_entropy,
        "logits",
        *("probabilities", "gradient_for_logits", *GUARDS),
        label_smoothing=(0.0, 0.1, 0.4),
    ),
    "nll_loss": _classes(F.nll_loss, "log_p", "probabilities", *GUARDS),
    "layer_norm": Row(
        _layer_norm,
        (_data("x", "nf"), *AFFINE),
        {"eps": NORM_EPS, "normalized_shape": (None,)},
        NORM_CONVENTIONS,
        optional=2,
    ),
    "batch_norm": Row(
        _batch_norm,
        (_data("x", "nf"), *AFFINE),
        {"training": (True, False), "momentum": (0.1, 0.01, 0.7), "eps": NORM_EPS},
        (
            *NORM_CONVENTIONS,
            "channels_last",
            "biased_running_variance",
            "momentum_complement",
            "momentum",
        ),
        optional=2,
        extras=(_given("running_mean", "f"), _given("running_var", "f", "weights")),
        settle=_settle_batch_norm,
    ),
    "dropout": Row(
        _dropout,
        (_data("x", "nf", "nonzero"),),
        {"p": (0.5, 0.1, 0.8, 0.0), "training": (True, False)},
        ("scaled_at_test_time", "keep_probability", "p"),
        short=(1, 2, 3, 5, 60, 150),
        long=(400,),
    ),
    "embedding": Row(
        F.embedding,
        (_given("indices", "n", "index", "v"), _parameter("weight", "vf")),
        {"padding_idx": (None, 0, 1)},
        settle=_settle_embedding,
    ),
    "conv2d": Row(
        F.conv2d,
        (_data("x", "nchw"), _parameter("weight", "oipq"), _parameter("bias", "o")),
        {"stride": (1, 2, 3), "padding": (0, 1, 2), "dilation": (1, 2), "groups": (1, 2)},
        (
            "channels_last",
            "weights_hwio",
            "weights_ohwi",
            "bias_row",
            "bias_column",
            "flipped_kernel",
            "square_kernel",
        ),
        optional=1,
        settle=_settle_convolution,
        long=(9, 18),
        short=(1, 2, 3, 4),
    ),
    "max_pool2d": _pool(F.max_pool2d, dilation=(1, 2)),
    "avg_pool2d": _pool(
        F.avg_pool2d,
        "padding_not_counted",
        count_include_pad=(True, False),
        divisor_override=(None, 3),
    ),
    "scaled_dot_product_attention": Row(
        F.scaled_dot_product_attention,
        (_data("query", "nle", "root"), _data("key", "nse", "root"), _data("value", "nsv")),
        {"is_causal": (False, True), "scale": (None, 0.3, 2.0)},
        ("single_sequence", "head_axis"),
        extras=(_given("attn_mask", "ls", "mask"),),
        settle=_settle_attention,
        long=(33, 130),
    ),
}
# torch has no default for these, or one that guesses.
REQUIRED: Options = {"kernel_size": 2, "dim": -1}
