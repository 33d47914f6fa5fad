"""The training loop, and the record that it leaves."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .checkpoint import load_checkpoint
from .data.examples import Batch, Data, Examples
from .errors import require, require_type
from .learner import Learner, build_network, initialise
from .milestones import Milestone, milestone
from .network import Network
from .ops import Array
from .recipe import Recipe
from .separability import Separability, separability
from .threads import one_thread

MAX_STEPS = 100_000_000
EVERY_EPOCH_UP_TO, SNAPSHOTS = 300, 50  # a longer run is evaluated at that many epochs
PREDICTION_ROWS = 2000
# In multiply-adds per pass. Below this range BLAS stays on one thread by itself.
ONE_THREAD_WORK = range(250_000, 20_000_000)

Progress = Callable[[int, int], None]


class Snapshot(NamedTuple):
    epoch: int
    loss: float  # mean over the epoch's examples, each taken before its update
    train_accuracy: float | None
    test_accuracy: float | None


@dataclass
class Run:
    """A network with its recipe and data; `fit` trains it and fills in the record."""

    name: str
    recipe: Recipe
    data: Data
    network: Network
    rng: np.random.Generator
    separability: Separability | None = None
    losses: list[float] = field(default_factory=list)  # one per step
    snapshots: list[Snapshot] = field(default_factory=list)
    path: list[float] = field(default_factory=list)  # of the weight, when there is only one
    train_seconds: float = 0.0

    @property
    def steps(self) -> int:
        return self.recipe.epochs * self.data.steps_per_epoch(self.recipe)

    @property
    def hopeless(self) -> bool:
        """The network can only draw one line, and no line splits its truth table."""
        one_line = not self.recipe.hidden or self.recipe.activation == "identity"
        return one_line and self.separability is not None and not self.separability.separable

    def threads(self) -> AbstractContextManager[Any]:
        """Splitting small products between cores costs more in moved memory than it saves."""
        work = self.network.flat.size * (self.recipe.batch_size or len(self.data.train))
        return one_thread() if work in ONE_THREAD_WORK else nullcontext()

    def learner(self) -> Learner:
        return Learner(self.network, self.recipe, max(self.steps, 1))

    def batches(self) -> Iterator[Batch]:
        return self.data.batches(self.recipe, self.rng)

    def outputs(self, examples: Examples) -> Array:
        starts = range(0, len(examples), PREDICTION_ROWS)
        blocks = (examples.inputs(slice(i, i + PREDICTION_ROWS), self.recipe.dtype) for i in starts)
        with np.errstate(all="ignore"):
            return np.concatenate([self.network.forward(x)[0] for x in blocks], axis=-2)

    def classes(self, outputs: Array) -> Array:
        """The class that each row of outputs stands for."""
        if self.data.outputs > 1:
            return np.asarray(outputs.argmax(axis=-1))
        return (outputs[..., 0] > (0.0 if self.recipe.loss == "bce-logits" else 0.5)).astype(int)

    def accuracy(self, examples: Examples | None) -> Any:
        if examples is None or self.recipe.regression:
            return None
        return (self.classes(self.outputs(examples)) == labels_of(examples)).mean(axis=-1).tolist()

    def _snapshot(self, epoch: int, loss: float) -> None:
        accuracies = self.accuracy(self.data.train), self.accuracy(self.data.test)
        self.snapshots.append(Snapshot(epoch, loss, *accuracies))

    def _epoch_loss(self) -> float:
        size = min(self.recipe.batch_size or math.inf, len(self.data.train))
        shares = np.diff([*range(0, len(self.data.train), int(size)), len(self.data.train)])
        return float(np.average(self.losses[-len(shares) :], weights=shares))

    def _finished_early(self) -> bool:
        recent = [snapshot.loss for snapshot in self.snapshots[-2:]]
        settled = len(recent) == 2 and recent[0] - recent[1] < 1e-5
        return not math.isfinite(recent[-1]) or (self.hopeless and settled)

    @np.errstate(all="ignore")  # a diverging run is reported, not warned about
    def fit(self, progress: Progress | None = None) -> "Run":
        learner, batches, epochs = self.learner(), self.batches(), self.recipe.epochs
        per_epoch, single = self.data.steps_per_epoch(self.recipe), self.network.flat.size == 1
        self.path = self.network.flat.tolist() if single else []
        if not epochs:
            x, target = self.data.batch(slice(PREDICTION_ROWS), self.recipe)
            self._snapshot(0, float(learner.differentiate(x, target)))
        done, count = 0, epochs if epochs <= EVERY_EPOCH_UP_TO else SNAPSHOTS
        for epoch in np.linspace(1, epochs, count).round().astype(int):
            started = time.perf_counter()
            with self.threads():
                for x, target in islice(batches, (epoch - done) * per_epoch):
                    self.losses.append(float(learner.step(x, target)))
                    if single:
                        self.path.append(self.network.flat.item())
            self.train_seconds += time.perf_counter() - started
            self._snapshot(done := int(epoch), self._epoch_loss())
            if progress:
                progress(done, epochs)
            if self._finished_early():
                break
        return self


def labels_of(examples: Examples) -> Array:
    y = examples.y
    if y.ndim == 1:
        return y
    return np.asarray(y.argmax(axis=1)) if y.shape[1] > 1 else (y[:, 0] > 0.5).astype(int)


def _start(name: str, recipe: Recipe, data: Data, rng: np.random.Generator) -> Run:
    targets = data.train.y
    require(
        recipe.regression or targets.ndim == 1 or (targets.min() >= 0 and targets.max() <= 1),
        "targets must lie in [0, 1] unless the recipe is a regression",
    )
    run = Run(name, recipe, data, build_network(recipe, data.inputs, data.outputs), rng)
    require(run.steps <= MAX_STEPS, f"{run.steps:,} steps; the limit is {MAX_STEPS:,}")
    initialise(run.network, recipe, rng)
    return run


def prepare(
    lesson: str | Milestone, load: str | os.PathLike[str] | None = None, **changes: Any
) -> Run:
    """A milestone before its first step. One generator draws data, weights and batches in turn."""
    by_hand = load is not None and changes.keys() & {"weights", "first_bias", "spread"}
    require(not by_hand, "first weights or a first bias have no effect: the checkpoint has its own")
    chosen = milestone(lesson, **changes) if isinstance(lesson, str) else lesson
    rng = np.random.default_rng(chosen.recipe.seed)
    run = _start(chosen.name, chosen.recipe, chosen.data(rng), rng)
    if chosen.source == "table":
        run.separability = separability(chosen.settings["table"])
    if load is not None:
        load_checkpoint(load, run.network)
    return run


def prepare_own(data: Data, recipe: Recipe) -> Run:
    """The same for your own arrays and layer sizes."""
    require_type(data, Data, "prepare_own takes data from from_arrays or load_mnist")
    require_type(recipe, Recipe, "prepare_own takes a Recipe")
    return _start("custom", recipe, data, np.random.default_rng(recipe.seed))


def train(name: str, **changes: Any) -> Run:
    return prepare(name, **changes).fit()
