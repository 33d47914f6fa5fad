"""The milestones, from one weight to MNIST: a recipe and a source of data each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from .data.examples import Data
from .data.mnist import load_mnist
from .data.synthetic import ball_patches, one_example, truth_table
from .errors import require, require_known
from .recipe import Recipe

Source = Callable[..., Data]
SOURCES: dict[str, Source] = {
    "example": lambda rng, inputs, target: one_example(inputs, target),
    "table": lambda rng, table: truth_table(table),
    "patches": lambda rng, noise, boost: ball_patches(noise, boost, rng),
    "images": lambda rng, data: data if isinstance(data, Data) else load_mnist(data),
}


@dataclass(frozen=True)
class Milestone:
    name: str
    recipe: Recipe
    source: str
    settings: Mapping[str, Any]  # of the source

    def data(self, rng: np.random.Generator) -> Data:
        return SOURCES[self.source](rng, **self.settings)


_LINE = Recipe(regression=True, bias=False)
_GATE = Recipe(spread=0.3)
_BALL = Recipe(hidden=(8,), activation="relu", loss="bce", spread=0.3, epochs=300)
_DIGITS = Recipe(loss="cross-entropy", dtype="float32", schedule="cosine")
_GATES = {"and": "0001", "or": "0111", "nand": "1110", "nor": "1000", "xor-neuron": "0110"}

MILESTONES = {
    row.name: row
    for row in (
        Milestone(
            "one-weight",
            replace(_LINE, weights=(0.1,), lr=0.01, epochs=50, descended_share=0.5),
            "example",
            {"inputs": (2.0,), "target": 1.0},
        ),
        # (w - 3)² + 1 is the squared error of w x at x = 1, lifted by 1.
        Milestone(
            "valley",
            replace(_LINE, weights=(-2.0,), lr=0.1, epochs=15, loss_offset=1.0),
            "example",
            {"inputs": (1.0,), "target": 3.0},
        ),
        Milestone(
            "neuron",
            Recipe(loss="bce", weights=(1.5, 2.0, -3.0), first_bias=-1.0, epochs=1),
            "example",
            {"inputs": (0.9, 0.8, 0.1), "target": 1.0},
        ),
        *(Milestone(name, _GATE, "table", {"table": table}) for name, table in _GATES.items()),
        Milestone(
            "xor", replace(_GATE, hidden=(2,), lr=13.0, epochs=10_000), "table", {"table": "0110"}
        ),
        Milestone("ball", _BALL, "patches", {"noise": 0.08, "boost": 0.5}),
        Milestone("ball-hard", _BALL, "patches", {"noise": 0.15, "boost": 0.25}),
        Milestone(
            "mnist-small",
            replace(_DIGITS, hidden=(16, 16), lr=0.3, batch_size=32, epochs=30),
            "images",
            {"data": None},
        ),
        Milestone(
            "mnist",
            replace(
                _DIGITS,
                hidden=(128,),
                activation="relu",
                lr=0.15,
                momentum=0.9,
                weight_decay=1e-4,
                batch_size=64,
                epochs=15,
            ),
            "images",
            {"data": None},
        ),
    )
}


def _implied(base: Recipe, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that stop making sense once something else is changed."""
    implied: dict[str, Any] = {}
    if changes.get("optimizer", "sgd") != "sgd":
        implied.update(momentum=0.0, weight_decay=None, lr=0.001 if base.batch_size else 0.05)
    if changes.get("rule") == "perceptron":
        implied.update(loss="mse", lr=0.1, epochs=100, batch_size=1)
    if changes.get("hidden"):
        implied.update(weights=None, first_bias=None)
    return implied


def milestone(name: str, **changes: Any) -> Milestone:
    """A milestone with any field of its recipe, or setting of its data, changed."""
    require_known(name, MILESTONES, "milestone")
    base = MILESTONES[name]
    known = [field.name for field in fields(Recipe)] + list(base.settings)
    for key in changes:
        users = [other.name for other in MILESTONES.values() if key in other.settings]
        require(name in users or not users, f"{key!r} is for {', '.join(users)}, not for {name}")
        require_known(key, known, f"option for {name}:")
    settings = {key: changes.pop(key, default) for key, default in base.settings.items()}
    recipe = replace(base.recipe, **_implied(base.recipe, changes) | changes)
    idle = "activation" in changes and not recipe.hidden
    require(
        not idle, "the activation has no effect: it is that of hidden layers, and there is none"
    )
    return replace(base, recipe=recipe, settings=settings)
