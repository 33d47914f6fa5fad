"""Grids of small images: examples, weights, and what filters find."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..convolution import PoolCache
from ..data.examples import Examples
from ..ops import Array
from ..runs.training import Run, labels_of

COLUMNS, MOST_TILES = 8, 32


def _tiles(title: str, images: Array, captions: Sequence[tuple[str, str]], signed: bool) -> Figure:
    side, rows = math.isqrt(images[0].size), -(-len(images) // COLUMNS)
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


def draw_predictions(run: Run, examples: Examples, guesses: Array) -> Figure:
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


def draw_weights(run: Run) -> Figure:
    weights = run.network.parameters["0.weight"]
    shown = weights[:MOST_TILES]
    title = f"{run.name}: first-layer weights of {len(shown)} of {len(weights)} neurons (blue is +)"
    return _tiles(title, shown, [("", "k")] * len(shown), signed=True)


def draw_filters(run: Run) -> Figure:
    filters = run.network.parameters["0.weight"]
    shown = filters[:MOST_TILES]
    title = f"{run.name}: {len(shown)} of the first layer's {len(filters)} filters (blue is +)"
    return _tiles(title, shown, [(f"W1[{o}]", "k") for o in range(len(shown))], signed=True)


def draw_maps(run: Run, examples: Examples) -> Figure:
    """One image, and what goes into each pool."""
    x = examples.inputs(slice(1), run.recipe.dtype)
    pools = (cache for cache in run.network.forward(x)[1] if isinstance(cache, PoolCache))
    rows = [("the image", "", x[0])]
    rows += [(f"layer {k}", f"a{k}", pool.x[0][: 2 * COLUMNS]) for k, pool in enumerate(pools, 1)]
    heights = [0.3 + 1.1 * -(-len(maps) // COLUMNS) for _, _, maps in rows]
    figure = Figure((8, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(f"{run.name}: feature maps, brighter where a filter finds more")
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)
    for (part,), (title, name, maps) in zip(parts, rows):
        part.suptitle(title, x=0.01, ha="left", size=10)
        for index, image in enumerate(maps):
            axes = part.add_subplot(-(-len(maps) // COLUMNS), COLUMNS, index + 1)
            axes.imshow(image, "gray", vmin=maps.min(), vmax=maps.max())
            axes.set(xticks=[], yticks=[])
            axes.set_title(f"{name}[{index}]" * bool(name), size=9)
    return figure
