"""Dense arrays that reveal faults. A kind is one way for numbers to be awkward."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from hypothesis import strategies as st
from numpy.random import Generator

from scratchnet.ops import Array

from ..core.example import Choices
from ..engine.check import Space
from . import matrices

Shape = tuple[int, ...]
# The set on which an input is defined.
Domain = Literal[
    "real", "constant", "positive", "probability", "integer", "natural", "index", "label",
    "target", "hard target", "weights", "root", "simplex", "mask", "covering mask",
    "well_conditioned", "positive_definite", "symmetric", "lower", "upper",
]  # fmt: skip
# Around the points where exp overflows, or a sigmoid rounds to 0 or 1, in either dtype.
SATURATING = (12.0, 18.0, 21.0, 38.0, 60.0, 90.0, 105.0, 400.0, 711.0, 750.0, 1000.0)


def _normal(rng: Generator, shape: Shape) -> Array:
    return np.asarray(rng.standard_normal(shape))


def _sign(rng: Generator, shape: Shape = ()) -> Array:
    return np.asarray(rng.integers(0, 2, shape) * 2.0 - 1)


def _rows(shape: Shape) -> Shape:
    return (*shape[:-1], 1) if shape else ()


def _saturated(rng: Generator, shape: Shape) -> Array:
    far = rng.choice(SATURATING, shape) * _sign(rng, shape)
    return np.asarray(_normal(rng, shape) + far * (rng.random(shape) < 0.8))


def _flat(rng: Generator, shape: Shape, ripple: float) -> Array:
    """Constant along rows or along columns, so that either kind of normalisation meets it."""
    levels = _rows(shape) if rng.random() < 0.5 else shape[1:]
    return np.asarray(3 * _normal(rng, levels) + ripple * _normal(rng, shape))


FILLS: dict[str, Callable[[Generator, Shape], Array]] = {
    "ordinary": lambda rng, shape: 1.5 * _normal(rng, shape),
    "whole numbers": lambda rng, shape: rng.integers(-2, 3, shape) * 1.0,
    "exact zeros": lambda rng, shape: _normal(rng, shape) * (rng.random(shape) < 0.5) + 0.0,
    "ties": lambda rng, shape: rng.choice(rng.standard_normal(2), shape),
    "constant rows": lambda rng, shape: _flat(rng, shape, 0.0),
    "positive values": lambda rng, shape: 3 * np.abs(_normal(rng, shape)),
    "negative values": lambda rng, shape: -3 * np.abs(_normal(rng, shape)),
    "wide values": lambda rng, shape: 8 * _normal(rng, shape),
    "saturation": _saturated,
    "large values": lambda rng, shape: 10 ** rng.uniform(1.5, 4) * _normal(rng, shape),
    "huge values": lambda rng, shape: 1e4 * _normal(rng, shape),
    "tiny values": lambda rng, shape: 10 ** rng.uniform(-6, -2) * _normal(rng, shape),
    "a positive offset": lambda rng, shape: 10 ** rng.uniform(2, 4.6) + _normal(rng, shape),
    "a negative offset": lambda rng, shape: -(10 ** rng.uniform(2, 4.6)) + _normal(rng, shape),
    "rows of very different size": lambda rng, shape: (
        10 ** rng.uniform(-6, 4, _rows(shape)) * _normal(rng, shape)
    ),
    "near-constant rows": lambda rng, shape: _flat(rng, shape, 10 ** rng.uniform(-5, -2)),
}
UPSTREAM_SCALES = {"a large upstream gradient": 1e4, "a tiny upstream gradient": 1e-6}
KINKS = ("whole numbers", "exact zeros", "ties", "constant rows")
NEAR_EQUAL, VIEWS, RAW = "near-equal operands", "non-contiguous views", "Hypothesis's own floats"
SPARSE_UPSTREAM = "rows of zeros in the upstream gradient"
MASKS = ("scattered", "padding", "padding in front", "a window", "empty rows", "nothing")
KINDS = (*FILLS, *UPSTREAM_SCALES, SPARSE_UPSTREAM, NEAR_EQUAL, VIEWS, RAW)
# With these, sound formulas round too differently for probes of one to speak for another.
EXTREME = (
    *("saturation", "large values", "huge values", "a positive offset", "a negative offset"),
    *("rows of very different size", "near-constant rows", NEAR_EQUAL, RAW),
)
FAR = ("saturation", "huge values", "a negative offset")
_RAW = st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=12).map(tuple)
# Ordinary inputs come up more often, as they are the ones that tell most.
SPACE: Space = {
    "kind": (*KINDS, *["ordinary"] * 3),
    "raw": lambda chosen: _RAW if chosen["kind"] == RAW else None,
}
# How a failure's numbers are made easier to read: by a function, or to so many digits.
PLAINER = ("zeros_like", "ones_like", "sign", "round", 1, 2, 4, None)


def plainer(array: Array, how: Any) -> Array:
    if how is None:
        return np.asarray(array)
    digits = np.vectorize(lambda value: float(f"{value:.{how}g}"), otypes=[float])
    return np.asarray((digits if isinstance(how, int) else getattr(np, how))(array) + 0.0)


def filled(rng: Generator, shape: Shape, domain: Domain, choices: Choices) -> Array:
    """Hypothesis's own arrays are nearly constant, so it chooses a kind and a seed instead."""
    if "mask" in domain:
        return _mask(rng, shape, choices.get("mask") or MASKS[0], covering=domain != "mask")
    kind = choices.get("kind", "ordinary")
    values = np.asarray(FILLS.get(kind, FILLS["ordinary"])(rng, shape))
    if kind == RAW and "raw" in choices:
        values = np.resize(choices["raw"], shape).round(12)
    return np.asarray(_in_domain(rng, values, domain, kind))


def _probability(rng: Generator, values: Array, kind: str) -> Array:
    p = np.exp(-np.logaddexp(0, -values))
    if kind in ("tiny values", "a negative offset"):
        return np.asarray(10 ** rng.uniform(-30, 0, p.shape))
    if kind == "a positive offset":
        return np.asarray(1 - 10 ** rng.uniform(-15, 0, p.shape))
    if kind in ("exact zeros", "whole numbers"):
        return np.asarray(np.where(rng.random(p.shape) < 0.4, np.round(p), p))
    return np.asarray(p)


def _simplex(values: Array) -> Array:
    weights = np.exp(np.maximum(values - values.max(-1, keepdims=True), -70))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _mask(rng: Generator, shape: Shape, pattern: str, covering: bool) -> Array:
    """True where a place counts. The last axis holds the places, and the one before it the rows."""
    if not shape:
        return np.asarray(True)
    places, mask = np.arange(length := shape[-1]), rng.random(shape) < 0.6
    if pattern.startswith("padding"):
        mask = places < rng.integers(1, length + 1, _rows(shape))
        mask = mask[..., ::-1] if "front" in pattern else mask
    elif pattern == "a window" and shape[1:]:
        centres = np.linspace(0, length - 1, shape[-2]).round()[:, None]
        mask = np.broadcast_to(np.abs(places - centres) <= length // 4, shape)
    mask = mask.copy()
    mask[..., 0] |= ~mask.any(-1)
    if pattern == "empty rows" and shape[1:] and not covering:
        mask[..., rng.integers(shape[-2]), :] = False
    return np.asarray(mask & (pattern != "nothing" or covering))


def indices(rng: Generator, shape: Shape, limit: int, ignorable: bool) -> Array:
    """Ignorable labels are -100 at some places, but never at all."""
    drawn, edges = np.asarray(rng.integers(0, limit, shape)), []
    if limit > 32:  # half of them on either side of a block's edge, or last
        edges = [2**n - by for n in range(5, (limit - 1).bit_length()) for by in (0, 1)]
        edges.append(limit - 1)
        drawn = np.where(rng.random(shape) < 0.5, rng.choice(edges, shape), drawn)
    if ignorable and drawn.size > 1:
        drawn.flat[rng.permutation(drawn.size)[: rng.integers(1, drawn.size)]] = -100
    if 0 < len(edges) < drawn.size:  # there is room for every edge
        drawn.flat[rng.permutation(drawn.size)[: len(edges)]] = edges
    return drawn


def hiding(seed: int, logits: Array, where: str, labels: Array | None) -> Array:
    """With -inf at some places of each row, but not at the label's."""
    places, rng = np.arange(length := logits.shape[-1]), np.random.default_rng(seed)
    shown = {"last": places < (length + 1) // 2, "first": places >= length - 1 - length // 16}
    kept = shown[where] if where in shown else _mask(rng, logits.shape, MASKS[0], True)
    if labels is not None and labels.shape == logits.shape[:-1]:
        kept = kept | (places == labels[..., None])
    return np.where(kept, logits, -np.inf)


def beside(rng: Generator, array: Array, first: Array, kind: str) -> Array:
    """A further operand, made nearly equal to the first or tied with it."""
    if first.shape != array.shape or kind not in (NEAR_EQUAL, "ties"):
        return array
    some = rng.random(array.shape) < 0.7
    return np.where(some, first, array) if kind == "ties" else first * (1 + 1e-6 * array * some)


def _in_domain(rng: Generator, values: Array, domain: Domain, kind: str) -> Array:
    if domain in matrices.KINDS:
        return matrices.matrix(rng, domain, values)
    match domain:
        case "positive":
            return np.where(values == 0, 1.0, np.abs(values))
        case "integer":
            return np.round(values)
        case "natural":
            return np.round(np.abs(values)) + 1
        case "probability":
            return _probability(rng, values, kind)
        case "simplex":
            return _simplex(values)
        case "hard target":
            return np.round(rng.random(values.shape))
        case "target":
            soft = rng.random(values.shape)
            return np.asarray(soft if rng.random() < 0.3 else np.round(soft))
        case "weights":
            return rng.uniform(0.2, 3, values.shape)
        case "root":  # two of these multiply to a logit, which then spans what logits span
            return np.asarray(values / np.sqrt(np.maximum(np.abs(values) / 4, 1)))
    return values


def upstream(rng: Generator, shape: Shape, kind: str) -> Array:
    """Never all ones, which would hide the gradient of a softmax and the chain rule itself."""
    if kind == "whole numbers":
        return rng.integers(1, 4, shape) * _sign(rng, shape)
    if kind == SPARSE_UPSTREAM:
        return np.asarray(_normal(rng, shape) * (rng.random(_rows(shape)) < 0.5) + 0.0)
    return _normal(rng, shape) * UPSTREAM_SCALES.get(kind, 1.0)
