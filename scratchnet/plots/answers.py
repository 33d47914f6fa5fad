"""What a trained network answers."""

import numpy as np
from matplotlib.figure import Figure

from ..data.examples import Examples
from ..ops import Array
from ..runs.training import Run, labels_of
from ..tools.health import probabilities
from .curves import titled


def draw_boundary(run: Run) -> Figure:
    figure, axes = titled(f"{run.name}: what the network answers", "x1", "x2", (5.4, 4.6))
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


def draw_confusion(run: Run, examples: Examples, guesses: Array) -> Figure:
    classes = max(run.data.outputs, 2)
    counts = np.zeros((classes, classes), int)
    np.add.at(counts, (labels_of(examples), guesses), 1)
    figure, axes = titled(f"{run.name}: confusion matrix", "predicted", "true", (5, 5))
    # On a log scale the mistakes stay visible beside the diagonal.
    axes.imshow(np.log1p(counts), "Blues", vmin=0)
    axes.set(xticks=range(classes), yticks=range(classes))
    for (true, guess), count in np.ndenumerate(counts):
        dark = np.log1p(count) > 0.6 * np.log1p(counts.max())
        axes.text(
            guess, true, str(count or ""), ha="center", va="center", color="kw"[int(dark)], size=8
        )
    return figure
