"""A milestone with the changes that options ask for."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import numpy as np

from ..data.examples import Data
from ..lesson import Lesson
from ..milestones import MILESTONES
from ..plumbing.errors import require, require_known
from .lessons import recipe_of
from .recipe import Recipe


@dataclass(frozen=True)
class Milestone:
    name: str
    lesson: Lesson  # as its file has it
    recipe: Recipe
    settings: Mapping[str, Any]  # of its data

    def data(self, rng: np.random.Generator) -> Data:
        drawn = "rng" in inspect.signature(self.lesson.data).parameters
        return self.lesson.data(**self.settings, **{"rng": rng} if drawn else {})


@cache
def settings_of(name: str) -> Mapping[str, Any]:
    """What may be changed about a milestone's data, with the defaults."""
    parameters = inspect.signature(MILESTONES[name]().data).parameters
    return {key: parameter.default for key, parameter in parameters.items() if key != "rng"}


def takes_images(name: str) -> bool:
    return "data" in settings_of(name)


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
    base, defaults = recipe_of(lesson := MILESTONES[name]()), settings_of(name)
    known = [field.name for field in fields(Recipe)] + list(defaults)
    for key in (key for key in changes if key not in known):
        users = [other for other in MILESTONES if key in settings_of(other)]
        require(not users, f"{key!r} is for {', '.join(users)}, not for {name}")
        require_known(key, known, f"option for {name}:")
    require(base.kernel or "kernel" not in changes, f"'kernel' is for mnist-conv, not for {name}")
    settings = {key: changes.pop(key, default) for key, default in defaults.items()}
    recipe = replace(base, **_implied(base, changes) | changes)
    idle = "activation" in changes and not recipe.hidden
    require(
        not idle, "the activation has no effect: it is that of hidden layers, and there is none"
    )
    return Milestone(name, lesson, recipe, settings)
