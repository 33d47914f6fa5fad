"""Normalisation along the features, or along the batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ...core.example import Example
from ...core.layout import BIAS_COLUMN, BIAS_ROW, CHANNELS_LAST, COLUMNS, IMAGE_BIASES
from ...core.variant import EPS, MOMENTUM, Variant
from ..inputs import Input, data, parameter
from ..planter import Planter, with_slope
from ..row import Options, Row, Sizes, wrapping
from ..torch_op import Twin


def _root(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).sqrt()


def _normalised(axis: int, root: Callable[..., Tensor] = _root, correction: int = 0) -> Twin:
    def twin(x: Tensor, weight: Any = 1.0, bias: Any = 0.0, eps: float = 1e-5, **_: Any) -> Any:
        if axis == 0 and x.dim() > 2:  # each place of an image is one more example
            rows = x.movedim(1, -1)
            return twin(rows.flatten(0, -2), weight, bias, eps).view(rows.shape).movedim(-1, 1)
        centred = x - x.mean(axis, keepdim=True)
        variance = centred.square().sum(axis, keepdim=True) / (x.shape[axis] - correction)
        return centred / root(variance, eps) * weight + bias

    return twin


def _tracking(spread: Twin, twin: Twin, x: Tensor, *affine: Any, **options: Any) -> Any:
    """Batch norm whose running variance follows `spread(x, axes)`."""
    if (running := options.get("running_var")) is not None and options.get("training", True):
        options["running_var"] = running.clone()
        running.lerp_(spread(x.detach(), [0, *range(2, x.dim())]), options.get("momentum", 0.1))
    return twin(x, *affine, **options)


def _bugs(axis: int, plant: Planter) -> Iterator[Variant]:
    def in_training(kind: Any, text: str, f: Twin) -> Variant:
        return plant.twin(
            kind, text, lambda *x, **o: (f if o.get("training", 1) else twin)(*x, **o)
        )

    def rescaled(x: Tensor, *affine: Tensor, **options: Any) -> Any:
        variance = x.detach().var(axis, correction=0, keepdim=True)
        ratio = _root(variance, options.get("eps", 1e-5)) / variance.sqrt()
        return twin(with_slope(x, x, ratio.expand_as(x)), *affine, **options)

    twin = plant.op.twin
    if plant.key.name in plant.example.updated:
        text = "{tensor} is never updated"
        yield plant.option("running-statistics", text, "momentum", lambda _: 0.0)
        text = "the running variance tracks the standard deviation"
        for deviation in (partial(Tensor.std, correction=n) for n in (0, 1)):
            yield plant.twin("running-statistics", text, partial(_tracking, deviation, twin))
    yield in_training("eps", "eps is missing from the backward's divisor", rescaled)
    yield in_training("eps", "eps is outside the root", _normalised(axis, lambda v, e: v**0.5 + e))
    yield in_training("eps", "eps is missing", _normalised(axis, lambda v, eps: v.sqrt()))
    yield in_training("size-factor", "the variance divides by n - 1", _normalised(axis, _root, 1))
    yield in_training("wrong-function", "the root is missing", _normalised(axis, Tensor.add))
    yield in_training("wrong-axis", "it normalises along the other axis", _normalised(-1 - axis))


def _shape(x: Any, *affine: Any, normalized_shape: Any = None) -> Any:
    return normalized_shape or (affine[0].shape if affine else x.shape[-1:])


def _along_features(twin: Twin, *affine: Input, eps: float | None = 1e-5, **more: Any) -> Row:
    def normalise(x: Tensor, *own: Tensor, normalized_shape: Any = None, **options: Any) -> Any:
        return twin(x, _shape(x, *own, normalized_shape=normalized_shape), *own, **options)

    def complete(example: Example) -> Example:
        if example.options.get("normalized_shape", ()) is not None:
            return example
        shape = _shape(*example.inputs.values())
        return replace(example, options=example.options | {"normalized_shape": shape})

    options = {"eps": (eps, 1e-3, 1e-8), "normalized_shape": (None,)}
    inputs = data("x", "nf"), *affine
    return Row(normalise, inputs, options, LAYOUTS, optional=len(affine), complete=complete, **more)


def _rms_norm(x: Tensor, weight: Any = 1.0, eps: float = 1e-6, **_: Any) -> Any:
    return x / _root(x.square().mean(-1, keepdim=True), eps) * weight


def _batch_norm(x: Tensor, *affine: Tensor, training: bool = True, **options: Any) -> Tensor:
    running = options.pop("running_mean", None), options.pop("running_var", None)
    weight, bias = (*affine, None, None)[:2]
    return F.batch_norm(x, *running, weight, bias, training, **options)


def _settle_batch_norm(sizes: Sizes, options: Options) -> None:
    if options.get("running_mean") is None:
        options["training"] = True
    if options.get("training", True) and "n" in sizes:
        sizes["n"] = max(sizes["n"], 2)


BIASED = Variant(
    "biased_running_variance",
    "the running variance divides by n, not n - 1",
    change=wrapping(partial(_tracking, partial(Tensor.var, correction=0))),
)
COMPLEMENT = Variant(
    "momentum_complement",
    "momentum is the share of the old value that is kept",
    change=wrapping(lambda twin, *x, momentum=0.1, **o: twin(*x, momentum=1 - momentum, **o)),
)
WEIGHT, BIAS = parameter("weight", "f"), parameter("bias", "f")
LAYOUTS = (EPS, BIAS_ROW, BIAS_COLUMN, COLUMNS)
ROWS = {
    "layer_norm": _along_features(
        F.layer_norm, WEIGHT, BIAS, bugs=partial(_bugs, -1), unfused=_normalised(-1)
    ),
    "rms_norm": _along_features(
        F.rms_norm, WEIGHT, eps=1e-6, unlike_torch=["eps"], unfused=_rms_norm
    ),
    "batch_norm": Row(
        _batch_norm,
        (data("x", "nf"), WEIGHT, BIAS),
        {"training": (True, False), "momentum": (0.1, 0.01, 0.7), "eps": (1e-5, 1e-3, 1e-8)},
        (*LAYOUTS, CHANNELS_LAST, *IMAGE_BIASES, BIASED, COMPLEMENT, MOMENTUM),
        partial(_bugs, 0),
        optional=2,
        extras=(
            Input("running_mean", ("f",), parameter=True, updated=True),
            Input("running_var", ("f",), "weights", parameter=True, updated=True),
        ),
        settle=_settle_batch_norm,
        ranks=(1, 2),
        spatial=True,
        unfused=_normalised(0),
    ),
}
