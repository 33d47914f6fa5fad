"""A lesson on its data, and the record that training it leaves."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..data.examples import Batch, Data, Examples
from ..layers import Layer
from ..lesson import Lesson
from ..network import Network
from ..ops import Array
from ..plumbing.errors import require, require_type
from ..plumbing.threads import one_thread
from ..tools.separability import Separability, separability
from .checkpoint import load_checkpoint
from .lessons import layers_of, lesson_of, suits
from .options import Milestone, milestone
from .recipe import Recipe

MAX_STEPS = 100_000_000
EVERY_EPOCH_UP_TO, SNAPSHOTS = 300, 50  # a longer run is evaluated at that many epochs
PREDICTION_ROWS = 2000
# Elements of the windows that convolutions keep: at most for one batch, and for one prediction.
MAX_WINDOWS, PREDICTION_WINDOWS = 500_000_000, 6_000_000
SCORED_MEANWHILE = 5000  # training images; scoring all under filters takes half an epoch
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
    """A lesson with its recipe and data; `fit` trains it and fills in the record."""

    name: str
    recipe: Recipe
    data: Data
    lesson: Lesson
    rng: np.random.Generator
    separability: Separability | None = None
    losses: list[float] = field(default_factory=list)  # one per step
    snapshots: list[Snapshot] = field(default_factory=list)
    path: list[float] = field(default_factory=list)  # of the weight, when there is only one
    train_seconds: float = 0.0

    @property
    def network(self) -> Network:
        return self.lesson.network

    @property
    def batch_size(self) -> int:
        return min(self.recipe.batch_size or len(self.data.train), len(self.data.train))

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.data.train) // self.batch_size)

    @property
    def steps(self) -> int:
        return self.recipe.epochs * self.steps_per_epoch

    @cached_property
    def windows(self) -> int:
        """The elements that convolutions keep for each example, which outweigh all else."""
        if not self.recipe.kernel:
            return 0
        caches = self.network.forward(self.batch(slice(1))[0])[1]
        return sum(cache.windows.size for cache in caches if hasattr(cache, "windows"))

    @property
    def prediction_rows(self) -> int:
        return min(PREDICTION_WINDOWS // (self.windows or 1) or 1, PREDICTION_ROWS)

    @property
    def hopeless(self) -> bool:
        """The network can only draw one line, and no line splits its truth table."""
        one_line = not self.recipe.hidden or self.recipe.activation == "identity"
        return one_line and self.separability is not None and not self.separability.separable

    def threads(self) -> AbstractContextManager[Any]:
        """Splitting small products between cores costs more in moved memory than it saves."""
        work = self.network.flat.size * self.batch_size
        return one_thread() if work in ONE_THREAD_WORK and not self.windows else nullcontext()

    def fork(self, copies: tuple[int, ...] = (), **changes: Any) -> "Run":
        """A run of its own from these weights, under changes that leave the layers as they are."""
        recipe = replace(self.recipe, **changes)
        lesson = lesson_of(recipe, self.data, self.network.layers, copies)
        for name, parameter in lesson.network.parameters.items():
            parameter[...] = self.network.parameters[name]
        return Run(self.name, recipe, self.data, lesson, self.rng, self.separability)

    def batch(self, rows: slice) -> Batch:
        return self.data.batch(rows, self.recipe.dtype, self.recipe.takes_labels)

    def batches(self) -> Iterator[Batch]:
        recipe = self.recipe
        return self.data.batches(
            self.batch_size, recipe.epochs, self.rng, recipe.dtype, recipe.takes_labels
        )

    def blocks(self, examples: Examples) -> Iterator[Array]:
        """Their inputs, as many at a time as are predicted together."""
        for start in range(0, len(examples), rows := self.prediction_rows):
            yield examples.inputs(slice(start, start + rows), self.recipe.dtype)

    @np.errstate(all="ignore")
    def outputs(self, examples: Examples) -> Array:
        return np.concatenate([self.network.forward(x)[0] for x in self.blocks(examples)], axis=-2)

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
        train = self.data.train
        if self.windows and epoch < self.recipe.epochs:
            some = slice(None, None, -(-len(train) // SCORED_MEANWHILE))
            train = replace(train, x=train.x[some], y=train.y[some])
        accuracies = self.accuracy(train), self.accuracy(self.data.test)
        self.snapshots.append(Snapshot(epoch, loss, *accuracies))

    def _epoch_loss(self) -> float:
        shares = np.diff([*range(0, len(self.data.train), self.batch_size), len(self.data.train)])
        return float(np.average(self.losses[-len(shares) :], weights=shares))

    def _finished_early(self) -> bool:
        recent = [snapshot.loss for snapshot in self.snapshots[-2:]]
        settled = len(recent) == 2 and recent[0] - recent[1] < 1e-5
        return not math.isfinite(recent[-1]) or (self.hopeless and settled)

    @np.errstate(all="ignore")  # a diverging run is reported, not warned about
    def fit(self, progress: Progress | None = None) -> "Run":
        losses, epochs = self.lesson.train(self.batches(), self.steps), self.recipe.epochs
        per_epoch, single = self.steps_per_epoch, self.network.flat.size == 1
        self.path = self.network.flat.tolist() if single else []
        if not epochs:
            self._snapshot(0, float(self.lesson.backward(*self.batch(slice(self.prediction_rows)))))
        done, count = 0, epochs if epochs <= EVERY_EPOCH_UP_TO else SNAPSHOTS
        for epoch in np.linspace(1, epochs, count).round().astype(int):
            started = time.perf_counter()
            with self.threads():
                for loss in islice(losses, (epoch - done) * per_epoch):
                    self.losses.append(float(loss))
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


def _start(
    name: str, recipe: Recipe, data: Data, layers: list[Layer], rng: np.random.Generator
) -> Run:
    targets = data.train.y
    require(
        recipe.regression or targets.ndim == 1 or (targets.min() >= 0 and targets.max() <= 1),
        "targets must lie in [0, 1] unless the recipe is a regression",
    )
    run = Run(name, recipe, data, lesson_of(recipe, data, layers), rng)
    require(run.steps <= MAX_STEPS, f"{run.steps:,} steps; the limit is {MAX_STEPS:,}")
    most = MAX_WINDOWS // (run.windows or 1)
    require(
        not run.windows or run.batch_size <= most,
        f"a batch of {run.batch_size:,} images; with these filters the limit is {most:,}",
    )
    run.lesson.initialise(rng)
    return run


def prepare(
    lesson: str | Milestone, load: str | os.PathLike[str] | None = None, **changes: Any
) -> Run:
    """A milestone before its first step. One generator draws data, weights and batches in turn."""
    by_hand = load is not None and changes.keys() & {"weights", "first_bias", "spread"}
    require(not by_hand, "first weights or a first bias have no effect: the checkpoint has its own")
    chosen = milestone(lesson, **changes) if isinstance(lesson, str) else lesson
    rng = np.random.default_rng(chosen.recipe.seed)
    own, recipe, data = chosen.lesson, chosen.recipe, chosen.data(rng)
    layers = own.network.layers if suits(own, recipe, data) else layers_of(recipe, data)
    run = _start(chosen.name, recipe, data, layers, rng)
    if "table" in chosen.settings:
        run.separability = separability(chosen.settings["table"])
    if load is not None:
        load_checkpoint(load, run.network)
    return run


def prepare_own(data: Data, recipe: Recipe) -> Run:
    """The same for your own arrays and layer sizes."""
    require_type(data, Data, "prepare_own takes data from from_arrays or load_mnist")
    require_type(recipe, Recipe, "prepare_own takes a Recipe")
    return _start(
        "custom", recipe, data, layers_of(recipe, data), np.random.default_rng(recipe.seed)
    )


def train(name: str, **changes: Any) -> Run:
    return prepare(name, **changes).fit()
