"""Pictures of a run or a sweep, as PNG files."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..plumbing.files import Output
from ..runs.training import Run
from ..tools.sweeping import Outcome
from .answers import draw_boundary, draw_confusion
from .curves import draw_accuracy, draw_loss, draw_sweep, draw_valley
from .tiles import draw_filters, draw_maps, draw_predictions, draw_weights

PLOT = Output("plot", rb"\x89PNG.{,100}Software\0Matplotlib")
SUBJECTS = "loss path accuracy boundary confusion predictions weights filters maps".split()  # noqa: SIM905


def _figures(run: Run) -> Iterator[tuple[str, Figure]]:
    if run.losses:
        yield "loss", draw_loss(run)
    if run.path:
        yield "path", draw_valley(run)
    if run.recipe.regression or not np.isfinite(run.network.flat).all():
        return
    if len(run.snapshots) > 1:
        yield "accuracy", draw_accuracy(run)
    if (run.data.inputs, run.data.outputs) == (2, 1):
        yield "boundary", draw_boundary(run)
    if examples := run.data.test:
        guesses = run.classes(run.outputs(examples))
        if run.data.outputs <= 30:
            yield "confusion", draw_confusion(run, examples, guesses)
        if run.data.inputs >= 16 and math.isqrt(run.data.inputs) ** 2 == run.data.inputs:
            yield "predictions", draw_predictions(run, examples, guesses)
            if run.recipe.kernel:
                yield "filters", draw_filters(run)
                yield "maps", draw_maps(run, examples)
            else:
                yield "weights", draw_weights(run)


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
    figure = draw_sweep(name, outcomes)
    return _save(figure, *plot_paths(name, folder, ["sweep"]).values())
