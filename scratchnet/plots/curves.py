"""How a run went, step by step."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..ops import Array
from ..runs.training import Run
from ..tools.sweeping import Outcome


def titled(title: str, x: str, y: str, size: tuple[float, float] = (6, 4)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _log_if_wide(axes: Axes, values: Array) -> None:
    positive = values[np.isfinite(values) & (values > 0)]
    if len(positive) and positive.max() > 30 * positive.min():
        axes.set_yscale("log")


def _drawable(losses: Sequence[float]) -> Array:
    return np.where(np.abs(losses) < 1e100, losses, np.nan)


def draw_loss(run: Run) -> Figure:
    figure, axes = titled(f"{run.name}: loss", "epoch", run.recipe.loss)
    per_epoch, losses = run.steps_per_epoch, _drawable(run.losses)
    epochs = np.arange(1, len(losses) + 1) / per_epoch
    axes.plot(epochs, losses, lw=0.4 if per_epoch > 1 else 1.5, label="each batch")
    if per_epoch > 1:
        means = losses.reshape(-1, per_epoch).mean(axis=1)
        axes.plot(np.arange(len(means)) + 0.5, means, lw=2, label="each epoch's mean")
        axes.legend()
    _log_if_wide(axes, losses)
    return figure


def draw_accuracy(run: Run) -> Figure:
    figure, axes = titled(f"{run.name}: accuracy on {run.data.name}", "epoch", "")
    axes.title.set(fontsize=10, parse_math=False)
    epochs, _, train, test = zip(*run.snapshots)
    for name, curve in (("train", train), ("test", test)):
        if curve[0] is not None:
            axes.plot(epochs, curve, ".-", label=name)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def draw_valley(run: Run) -> Figure:
    path = np.array([w for w in run.path if abs(w) < 1e50])
    x, target = run.data.train.x.item(), run.data.train.y.item()
    figure, axes = titled(f"{run.name}: the path down, rate {run.recipe.lr:g}", "w", "loss")
    ends = [*path, *([2 * target / x - path[0]] if x else [])]
    margin = 0.1 * (np.ptp(ends) or 1)
    ws = np.linspace(min(ends) - margin, max(ends) + margin, 200)
    for w, style in ((ws, "0.6"), (path, "C1.-"), (path[:1], "C0o")):
        axes.plot(w, (w * x - target) ** 2 + run.recipe.loss_offset, style)
    axes.legend(["loss", "steps", "start"])
    return figure


def draw_sweep(name: str, outcomes: Sequence[Outcome]) -> Figure:
    figure, axes = titled(f"{name}: loss of each run", "epoch", "loss")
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
    return figure
