"""A grid of runs over rates, hidden widths and seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import numpy as np

from ..plumbing.errors import require
from ..runs.lessons import layers_of, lesson_of
from ..runs.options import milestone, takes_images
from ..runs.training import Progress, Run, prepare
from .health import solved

MAX_RUNS = 100_000
CURVE_POINTS = 200


@dataclass(frozen=True)
class Outcome:
    data: str
    lr: float
    hidden: tuple[int, ...]
    seed: int
    loss: float
    train_accuracy: float | None
    test_accuracy: float | None
    solved: bool | None
    epochs: list[int]
    losses: list[float]  # at those epochs


def _outcome(run: Run, *results: Any) -> Outcome:
    return Outcome(run.data.name, run.recipe.lr, run.recipe.hidden, run.recipe.seed, *results)


def _alone(run: Run) -> Outcome:
    epochs, losses, train, test = zip(*run.fit().snapshots)
    return _outcome(run, losses[-1], train[-1], test[-1], solved(run), list(epochs), list(losses))


@np.errstate(all="ignore")
def _side_by_side(runs: list[Run]) -> Iterator[Outcome]:
    """The seeds become a leading axis, and go through the same ops in one pass."""
    first = runs[0]
    network = (together := first.fork(copies=(len(runs),))).network
    network.load({k: np.stack([r.network.parameters[k] for r in runs]) for k in network.parameters})
    losses = together.lesson.train(together.batches(), together.steps)
    epochs = np.unique(np.geomspace(1, first.steps, CURVE_POINTS).round().astype(int)).tolist()
    curves = [next(islice(losses, count - 1, None)) for count in np.diff([0, *epochs])]
    accuracies, successes = together.accuracy(first.data.train), solved(together)
    for run, curve, accuracy, success in zip(runs, np.transpose(curves), accuracies, successes):
        yield _outcome(run, float(curve[-1]), accuracy, None, success, epochs, curve.tolist())


def sweep(
    name: str,
    rates: Sequence[float] = (),
    widths: Sequence[int] = (),
    seeds: int = 1,
    progress: Progress | None = None,
    **changes: Any,
) -> list[Outcome]:
    """Every combination. A width replaces that of each hidden layer; seeds count up from `seed`."""
    rates, widths = np.atleast_1d(rates).tolist(), np.atleast_1d(widths).tolist()
    clash = (rates and "lr" in changes) or (widths and "hidden" in changes)
    require(not clash, "give either rates or lr, and either widths or hidden")
    total = (len(rates) or 1) * (len(widths) or 1) * seeds
    require(0 < total <= MAX_RUNS, f"{total:,} runs; a sweep takes from 1 to {MAX_RUNS:,}")
    load, depth = changes.pop("load", None), max(len(milestone(name).recipe.hidden), 1)
    shapes = [(width,) * depth for width in widths]
    base = prepare(name, load, **changes | ({"hidden": shapes[0]} if shapes else {}))
    recipe, data = base.recipe, base.data
    if takes_images(name):
        changes["data"] = data  # read once
    require(recipe.epochs, "a sweep needs at least one epoch")
    grid = list(product(rates or [recipe.lr], shapes or [recipe.hidden]))
    stackable = base.separability and base.steps_per_epoch == 1 and seeds > 1
    copies = (seeds,) if stackable else ()
    for lr, hidden in grid:  # refuse a bad point before the first run, not after the last
        point = replace(recipe, lr=lr, hidden=hidden)
        lesson_of(point, data, layers_of(point, data), copies)
    outcomes: list[Outcome] = []
    for lr, hidden in grid:
        changes.update(lr=lr, hidden=hidden)
        runs = (prepare(name, load, **dict(changes, seed=recipe.seed + i)) for i in range(seeds))
        for outcome in _side_by_side(list(runs)) if stackable else map(_alone, runs):
            outcomes.append(outcome)
            if progress:
                progress(len(outcomes), total)
    return outcomes
