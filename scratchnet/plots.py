"""Pictures of a run or a sweep, as PNG files."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .data.examples import Examples
from .files import Output
from .health import probabilities
from .ops import Array
from .sweeping import Outcome
from .training import Run, labels_of

COLUMNS, MOST_TILES = 8, 32
PLOT = Output("plot", rb"\x89PNG.{,100}Software\0Matplotlib")
SUBJECTS = ("loss", "path", "accuracy", "boundary", "confusion", "predictions", "weights")


def _axes(title: str, x: str, y: str, size: tuple[float, float] = (6, 4)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _log_if_wide(axes: Axes, values: Array) -> None:
    positive = values[np.isfinite(values) & (values > 0)]
    if len(positive) and positive.max() > 30 * positive.min():
        axes.set_yscale("log")


def _drawable(losses: Sequence[float]) -> Array:
    return np.where(np.abs(losses) < 1e100, losses, np.nan)


def _loss(run: Run) -> Figure:
    figure, axes = _axes(f"{run.name}: loss", "epoch", run.recipe.loss)
    per_epoch, losses = run.data.steps_per_epoch(run.recipe), _drawable(run.losses)
    epochs = np.arange(1, len(losses) + 1) / per_epoch
    axes.plot(epochs, losses, lw=0.4 if per_epoch > 1 else 1.5, label="each batch")
    if per_epoch > 1:
        means = losses.reshape(-1, per_epoch).mean(axis=1)
        axes.plot(np.arange(len(means)) + 0.5, means, lw=2, label="each epoch's mean")
        axes.legend()
    _log_if_wide(axes, losses)
    return figure


def _accuracy(run: Run) -> Figure:
    figure, axes = _axes(f"{run.name}: accuracy on {run.data.name}", "epoch", "")
    axes.title.set(fontsize=10, parse_math=False)
    epochs, _, train, test = zip(*run.snapshots)
    for name, curve in (("train", train), ("test", test)):
        if curve[0] is not None:
            axes.plot(epochs, curve, ".-", label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def _valley(run: Run) -> Figure:
    path = np.array([w for w in run.path if abs(w) < 1e50])
    x, target = run.data.train.x.item(), run.data.train.y.item()
    figure, axes = _axes(f"{run.name}: the path down, rate {run.recipe.lr:g}", "w", "loss")
    ends = [*path, *([2 * target / x - path[0]] if x else [])]
    margin = 0.1 * (np.ptp(ends) or 1)
    ws = np.linspace(min(ends) - margin, max(ends) + margin, 200)
    for w, style in ((ws, "0.6"), (path, "C1.-"), (path[:1], "C0o")):
        axes.plot(w, (w * x - target) ** 2 + run.recipe.loss_offset, style)
    axes.legend(["loss", "steps", "start"])
    return figure


def _boundary(run: Run) -> Figure:
    figure, axes = _axes(f"{run.name}: what the network answers", "x1", "x2", (5.4, 4.6))
    points = run.data.train.x
    spans = [(axis.min(), axis.max(), 0.5 * (np.ptp(axis) or 1)) for axis in points.T]
    x1, x2 = np.meshgrid(*(np.linspace(low - pad, high + pad, 200) for low, high, pad in spans))
    grid = np.column_stack([x1.ravel(), x2.ravel()])
    answers = probabilities(run, run.outputs(Examples(grid, grid))).reshape(x1.shape)
    shades = axes.pcolormesh(x1, x2, answers, cmap="RdBu", vmin=0, vmax=1, alpha=0.6)
    figure.colorbar(shades, label="output")
    sums = run.network.layers[0].op.forward(grid, *run.network.layers[0].parameters)[0]
    for index, z in enumerate(sums.T[:8]):
        name = f"hidden neuron {index + 1}" if run.recipe.hidden else "the neuron's line"
        colour = ("k", "darkgreen", "purple", "saddlebrown")[index % 4]
        if z.min() < 0 < z.max():
            axes.contour(x1, x2, z.reshape(x1.shape), [0], colors=colour, linestyles="--")
        axes.plot(
            [], [], "--", color=colour, label=name + " (out of view)" * bool(z.min() * z.max() > 0)
        )
    for label, colour in enumerate(("darkred", "navy")):
        chosen = points[labels_of(run.data.train) == label]
        size = 11 if len(points) < 20 else 4
        axes.plot(*chosen.T, "Xo"[label], ms=size, color=colour, mec="w", label=f"target {label}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _tiles(title: str, images: Array, captions: Sequence[tuple[str, str]], signed: bool) -> Figure:
    side, rows = math.isqrt(images.shape[1]), -(-len(images) // COLUMNS)
    figure = Figure((8, 0.5 + 1.15 * rows), layout="constrained")
    figure.suptitle(title)
    for index, (image, (caption, colour)) in enumerate(zip(images, captions), 1):
        axes = figure.add_subplot(rows, COLUMNS, index, xticks=[], yticks=[])
        top = np.abs(image).max() if signed else 1
        axes.imshow(
            image.reshape(side, side), "RdBu" if signed else "gray", vmin=-top * signed, vmax=top
        )
        axes.set_title(caption, color=colour, fontsize=9)
    return figure


def _predictions(run: Run, examples: Examples, guesses: Array) -> Figure:
    labels = labels_of(examples)
    mistakes = np.flatnonzero(guesses != labels)[:COLUMNS]
    rows = np.concatenate(
        [np.flatnonzero(guesses == labels)[: 3 * COLUMNS - len(mistakes)], mistakes]
    )
    names = {0: "no ball", 1: "ball"} if run.name.startswith("ball") else {}
    captions = []
    for guess, label in zip(guesses[rows], labels[rows]):
        correction = "" if guess == label or names else f" (is {label})"
        captions.append(
            (f"{names.get(guess, guess)}{correction}", "k" if guess == label else "red")
        )
    title = f"{run.name}: predictions" + ", mistakes in red" * bool(len(mistakes))
    return _tiles(title, examples.inputs(rows, "float32"), captions, signed=False)


def _weights(run: Run) -> Figure:
    weights = run.network.parameters["0.weight"]
    shown = weights[:MOST_TILES]
    title = f"{run.name}: first-layer weights of {len(shown)} of {len(weights)} neurons (blue is +)"
    return _tiles(title, shown, [("", "k")] * len(shown), signed=True)


def _confusion(run: Run, examples: Examples, guesses: Array) -> Figure:
    classes = max(run.data.outputs, 2)
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (labels_of(examples), guesses), 1)
    figure, axes = _axes(f"{run.name}: confusion matrix", "predicted", "true", (5, 5))
    # On a log scale the mistakes stay visible beside the diagonal.
    axes.imshow(np.log1p(counts), "Blues", vmin=0)
    axes.set(xticks=range(classes), yticks=range(classes))
    for (true, guess), count in np.ndenumerate(counts):
        dark = np.log1p(count) > 0.6 * np.log1p(counts.max())
        axes.text(
            guess, true, str(count or ""), ha="center", va="center", color="kw"[int(dark)], size=8
        )
    return figure


def _figures(run: Run) -> Iterator[tuple[str, Figure]]:
    if run.losses:
        yield "loss", _loss(run)
    if run.path:
        yield "path", _valley(run)
    if run.recipe.regression or not np.isfinite(run.network.flat).all():
        return
    if len(run.snapshots) > 1:
        yield "accuracy", _accuracy(run)
    if (run.data.inputs, run.data.outputs) == (2, 1):
        yield "boundary", _boundary(run)
    if examples := run.data.test:
        guesses = run.classes(run.outputs(examples))
        if run.data.outputs <= 30:
            yield "confusion", _confusion(run, examples, guesses)
        if run.data.inputs >= 16 and math.isqrt(run.data.inputs) ** 2 == run.data.inputs:
            yield "predictions", _predictions(run, examples, guesses)
            yield "weights", _weights(run)


def _save(figure: Figure, path: Path) -> Path:
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    PLOT.write(path, content.getvalue())
    return path


def plot_paths(
    name: str, folder: str | os.PathLike[str], subjects: Sequence[str] = SUBJECTS
) -> dict[str, Path]:
    """Refuses if any of them is taken by another kind of file."""
    paths = {subject: Path(folder, f"{name}-{subject}.png") for subject in subjects}
    for path in paths.values():
        PLOT.require_room(path)
    return paths


def plot_run(run: Run, folder: str | os.PathLike[str]) -> list[Path]:
    paths = plot_paths(run.name, folder)
    return [_save(figure, paths[subject]) for subject, figure in _figures(run)]


def plot_sweep(name: str, outcomes: Sequence[Outcome], folder: str | os.PathLike[str]) -> Path:
    figure, axes = _axes(f"{name}: loss of each run", "epoch", "loss")
    points = list(dict.fromkeys((outcome.lr, outcome.hidden) for outcome in outcomes))
    for number, (lr, hidden) in enumerate(points):
        runs = [outcome for outcome in outcomes if (outcome.lr, outcome.hidden) == (lr, hidden)]
        alpha = max(len(runs) ** -0.5, 0.2)
        for outcome in runs[:200]:
            axes.plot(outcome.epochs, _drawable(outcome.losses), f"C{number}", alpha=alpha)
        width = f", hidden {','.join(map(str, hidden))}" if hidden else ""
        axes.plot([], [], f"C{number}", label=f"rate {lr:g}{width}")
    _log_if_wide(axes, np.concatenate([outcome.losses for outcome in outcomes]))
    if max(outcomes[0].epochs) > 1000:
        axes.set_xscale("log")
    axes.legend()
    return _save(figure, *plot_paths(name, folder, ["sweep"]).values())
