"""A finished run, for the terminal and as JSON."""

from typing import Any

import numpy as np

from ..runs.training import Run
from ..tools.health import diagnose, probabilities, solved
from .output import console, say, table

CHART_ROWS, CHART_COLUMNS, TABLE_ROWS = 6, 60, 15
BLOCKS = " ▁▂▃▄▅▆▇█"


def facts(run: Run) -> dict[str, Any]:
    last, trouble = run.snapshots[-1], diagnose(run)
    tested = run.data.test is not None
    found = {
        "milestone": run.name,
        "data": run.data.name,
        "parameters": run.network.flat.size,
        "steps": len(run.losses),
        "first_loss": run.losses[0] if run.losses else None,
        "train_seconds": run.train_seconds,
        "train_accuracy": last.train_accuracy,
        "test_accuracy": last.test_accuracy,
        "train_size": len(run.data.train),
        "test_size": len(run.data.test or ()) if tested else None,
        "separable": run.separability and run.separability.separable,
        "solved": solved(run),
        "weight": run.path[-1] if run.path else None,
        "trouble": trouble and trouble._asdict(),
    }
    history = [snapshot._asdict() for snapshot in run.snapshots]
    return (
        {"loss": last.loss}
        | {k: v for k, v in found.items() if v is not None}
        | {"history": history}
    )


def loss_chart(losses: list[float]) -> list[str]:
    finite = np.array(losses)[np.isfinite(losses)]
    if len(finite) < 2:
        return []
    columns = np.array(
        [part.mean() for part in np.array_split(finite, min(len(finite), CHART_COLUMNS))]
    )
    low, high = float(columns.min()), float(columns.max())
    low = 0.0 if low > 0.98 * high else low  # do not blow a flat line up into a slope
    wide = low > 0 and high > 30 * low
    heights = np.log(columns / low) if wide else columns - low
    eighths = np.round(heights / (heights.max() or 1) * (8 * CHART_ROWS - 1)).astype(int) + 1
    labels = {CHART_ROWS - 1: f"{high:.3g}", 0: f"{low:.3g}"}
    rows = [
        f"{labels.get(row, ''):>9} │{''.join(BLOCKS[e] for e in np.clip(eighths - 8 * row, 0, 8))}"
        for row in reversed(range(CHART_ROWS))
    ]
    return [
        *map(str.rstrip, rows),
        f"{'':>9}  loss over {len(finite):,} steps{', log scale' * int(wide)}",
        "",
    ]


def _some(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, TABLE_ROWS)).astype(int)).tolist()  # type: ignore[no-any-return]


def _one_weight(run: Run) -> None:
    x = run.data.train.x.item()
    rows = [
        (str(i + 1), f"{run.path[i] * x:.4f}", f"{run.losses[i]:.4f}", f"{run.path[i + 1]:.3f}")
        for i in _some(len(run.losses))
    ]
    console.print(table(("epoch", "prediction", "loss", "new w"), rows))


def _truth_table(run: Run) -> None:
    outputs = probabilities(run, run.outputs(run.data.train))[:, 0]
    rows = [
        (str(x1), str(x2), str(t), f"{y:.3f}", "right" if (y > 0.5 if t else y <= 0.5) else "WRONG")
        for (x1, x2), (t,), y in zip(run.data.train.x, run.data.train.y, outputs)
    ]
    console.print(table(("x1", "x2", "target", "output", " "), rows))
    if run.hopeless and run.separability:
        say("", "One neuron fires when w1 x1 + w2 x2 + b > 0, so it would need all of:")
        say(*(f"  {line}" for line in run.separability.inequalities), run.separability.reason)


def _accuracies(run: Run) -> None:
    rows = [
        (str(s.epoch), f"{s.loss:.4f}", f"{s.train_accuracy:.2%}", f"{s.test_accuracy:.2%}")
        for s in map(run.snapshots.__getitem__, _some(len(run.snapshots)))
    ]
    console.print(table(("epoch", "loss", "train", "test"), rows))


def _neuron(run: Run, when: str) -> None:
    x, target = run.batch(slice(1))
    loss, first = run.lesson.backward(x, target), run.network.layers[0]
    z = "" if run.recipe.hidden else f"z {first.op.forward(x, *first.parameters)[0].item():.4g}, "
    p = probabilities(run, run.outputs(run.data.train)).item()
    say(f"{when}: {z}p {p:.3f}, loss {loss:.3f}")


def _is_neuron(run: Run) -> bool:
    return len(run.data.train) == 1 and not run.recipe.regression


def show_start(run: Run) -> None:
    recipe = run.recipe
    how = (
        "the perceptron rule"
        if recipe.rule == "perceptron"
        else f"{recipe.loss}, {recipe.optimizer}"
    )
    sizes, count = "-".join(map(str, run.network.sizes)), run.network.flat.size
    if recipe.kernel:
        filters = " then ".join(map(str, recipe.hidden))
        sizes = f"{filters} filters of {recipe.kernel} × {recipe.kernel}"
    network = f"{sizes}, {count:,} parameter{'s' * (count > 1)}"
    say(f"{run.name}: {network}, {how}, rate {recipe.lr:g}, seed {recipe.seed}")
    say(f"data: {run.data.name}")
    if _is_neuron(run):
        _neuron(run, "before")


@np.errstate(all="ignore")
def show(run: Run) -> None:
    say("", *loss_chart(run.losses))
    if run.path:
        _one_weight(run)
    elif run.separability:
        _truth_table(run)
    elif run.data.test:
        _accuracies(run)
    elif _is_neuron(run) and run.losses:
        _neuron(run, "after")
    if len(run.losses) > 1:
        took = f"{len(run.losses):,} steps ({run.train_seconds:.2f} s)"
        say("", f"loss {run.losses[0]:.4g} to {run.snapshots[-1].loss:.4g} in {took}")
    if trouble := diagnose(run):
        verb = "Stopped" if trouble.kind == "inseparable" else trouble.kind.capitalize()
        say(f"{verb} at step {trouble.step:,}: {trouble.what}. Try {trouble.advice}")
