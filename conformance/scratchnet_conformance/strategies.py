"""The Hypothesis strategies that the checks draw from, for tests of your own."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from hypothesis import event
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy

from scratchnet.ops import Array
from scratchnet.plumbing.errors import require, require_known

from .core.call import Call, Function
from .core.example import Choices, kind_of
from .core.profile import PROFILES
from .engine import search
from .ops import examples as op
from .ops import fill, inputs, posing
from .ops.row import Row
from .ops.rows import OPS
from .optimizers import examples as optimizer
from .run import settings
from .run.calls import make_call
from .run.live import live

Shape = tuple[int, ...]
Named = SearchStrategy[dict[str, Any]]
ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu", "softmax", "log-softmax")
LOSSES = ("mse", "bce", "bce-logits", "cross-entropy")


def shapes(signature: str, sizes: Mapping[str, Any] | None = None) -> SearchStrategy[list[Shape]]:
    """A shape for each input of a signature such as "(n,i),(o,i)"; at times one axis is long."""
    items = tuple(inputs.parse(signature)[0])
    posed = posing.Posed("", Row(print, items), sizes=posing.given_sizes(items, sizes or {}))
    drawn = search.choices(op.size_space(posed)).map(op.sizes_of)
    return drawn.map(lambda chosen: [item.shape(chosen) for item in items])


def arrays(shape: Shape, holds: Any = "real", dtype: Any = "float64") -> SearchStrategy[Array]:
    """Dense arrays of each revealing kind. They hold real, positive or whole numbers, or so."""
    require_known(holds, ("real", "positive", "probability", "integer"), "kind of input")

    def filled(chosen: Choices) -> Array:
        values = fill.filled(np.random.default_rng(chosen["seed"]), tuple(shape), holds, chosen)
        return fill.plainer(values, chosen["plain"]).astype(dtype)

    plain = _rarely(fill.PLAINER if holds in ("real", "integer") else fill.PLAINER[-4:])
    return search.choices({**fill.SPACE, "plain": plain}).map(filled)


def _some(space: Any, names: Iterable[str] | None, what: str) -> Named:
    for name in (names := list(space if names is None else names)):
        require_known(name, space, what)
    return search.choices({k: space[k] for k in names}).map(lambda c: {k: c[k] for k in names})


def options(like: str, names: Iterable[str] | None = None) -> Named:
    """Values for the options of a known op, under torch's names. They shrink to its defaults."""
    require_known(like, OPS, "op")
    return _some(OPS[like].options, names, f"option of {like}:")


def hyperparameters(like: Any, names: Iterable[str] | None = None) -> Named:
    """Keywords that this name or class of torch.optim accepts together."""
    defaults = optimizer.defaults_of(optimizer.class_of(like))
    space = optimizer.hyper_space(defaults, optimizer.drawable(defaults))
    return _some(space, names, "hyperparameter").map(lambda h: optimizer.settled(h, list(h)))


class Network(NamedTuple):
    sizes: tuple[int, ...]  # of the input, each hidden layer and the output
    activation: str
    loss: str
    parameters: dict[str, Array]  # named as in a Sequential of linear layers and activations


def networks(dtype: Any = "float64") -> SearchStrategy[Network]:
    """Perceptrons of up to four hidden layers."""

    def network(chosen: Choices) -> Network:
        rng, parameters = np.random.default_rng(chosen["seed"]), {}
        sizes = tuple(chosen[f"width {index}"] for index in range(chosen["depth"] + 2))
        for index, (ins, outs) in enumerate(pairwise(sizes)):
            parameters[f"{2 * index}.weight"] = rng.normal(0, ins**-0.5, (outs, ins)).astype(dtype)
            parameters[f"{2 * index}.bias"] = rng.normal(0, 0.1, outs).astype(dtype)
        return Network(sizes, chosen["activation"], chosen["loss"], parameters)

    space = {"depth": range(5), "activation": ACTIVATIONS, "loss": LOSSES}
    widths = {f"width {index}": (1, 2, 3, 5, 9, 40) for index in range(6)}
    return search.choices(space | widths).map(network)


def batches(
    features: int, outputs: int, labels: bool = False, dtype: Any = "float64"
) -> SearchStrategy[list[tuple[Array, Array]]]:
    """One to three batches of unequal size. Targets are `labels`, or rows of numbers in [0, 1]."""

    def batch(chosen: Choices) -> tuple[Array, Array]:
        rng, rows = np.random.default_rng(chosen["seed"]), chosen["rows"]
        y = rng.integers(outputs, size=rows) if labels else rng.random((rows, outputs), dtype)
        return rng.standard_normal((rows, features), dtype), np.asarray(y)

    return st.lists(search.choices({"rows": (1, 2, 7)}).map(batch), min_size=1, max_size=3)


def _rarely(values: Any) -> Any:
    return (*values, *values[-1:] * 100)


def _examples(call: Call) -> Named:
    def spelt(chosen: Choices) -> dict[str, Any]:
        event("kind of numbers", kind_of(chosen))
        return check.spelt(check.example(chosen))

    with live(call) as check:
        require(check.count, "nothing is drawn for a module's training; see batches()")
        plain = {name: _rarely(values) for name, values in check.plainer.items()}
        return search.choices({**check.space, **plain}).map(spelt)


def op_examples(forward: Function, like: Any, **keywords: Any) -> Named:
    """What `check_op` draws, given the same keywords, in the form that its `example=` takes."""
    return _examples(make_call("check_op", ["forward"], like=like, forward=forward, **keywords))


def optimizer_examples(make: Function, like: Any, **keywords: Any) -> Named:
    """What `check_optimizer` draws, in the form that its `example=` takes."""
    own = {key: keywords.pop(key, None) for key in ("dtype", "device", "accept")}
    return _examples(
        make_call("check_optimizer", ["make"], like=like, make=make, hyper=keywords, **own)
    )


def training_examples(train: Function, like: str, **keywords: Any) -> Named:
    """What `check_training` draws for a milestone, in the form that its `example=` takes."""
    return _examples(make_call("check_training", ["train"], like=like, train=train, **keywords))


def per_profile(quick: int, ci: int, deep: int) -> Callable[[Any], Any]:
    """Goes above @given: so many examples, the run's seed, and a database under `deep` alone."""
    profile = PROFILES[settings.current.profile]
    count = {"quick": quick, "ci": ci, "deep": deep}[profile.name]
    database = search.database() if profile.deep else None
    return search.seeded(profile.seed(settings.current.seed), count, database=database)
