"""train, trace, gradcheck, sweep and download."""

from collections import Counter
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from ..plumbing.errors import require
from ..plumbing.files import require_distinct
from ..runs.checkpoint import CHECKPOINT, save_checkpoint
from ..runs.training import prepare
from ..tools import finite_differences, sweeping, tracing
from . import run_view, trace_view
from .options import (
    Json,
    MilestoneName,
    Plots,
    numbers,
    refuse,
    refuse_if_fixed,
    with_recipe_options,
)
from .output import console, emit_json, progress_bar, say, table

app = typer.Typer(
    help="Neural networks from scratch in NumPy, held to PyTorch within rounding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANEL = "Lessons"
SLOPES_LISTED = 30
UPDATE = ("optimizer", "lr", "momentum", "nesterov", "weight_decay")
LONG_RUN = ("epochs", "batch_size", "schedule")


@app.command(rich_help_panel=PANEL)
@with_recipe_options
def train(
    milestone: MilestoneName,
    changes: dict[str, Any],
    plots: Plots = None,
    save: Annotated[Path | None, typer.Option(help="Write a safetensors checkpoint.")] = None,
    as_json: Json = False,
) -> None:
    """Train a milestone and show what happened."""
    files = {"the checkpoint to load": changes.get("load"), "the one to save": save}
    if plots:
        from ..plots import plot_paths

        files |= {f"the {k} plot": path for k, path in plot_paths(milestone, plots).items()}
    require_distinct(files)
    if save:
        CHECKPOINT.require_room(save)
    if changes.get("epochs") == 0:
        refuse(changes, (*UPDATE, "schedule", "batch_size"), "--epochs 0 only evaluates")
    refuse_if_fixed(milestone, changes)
    run = prepare(milestone, **changes)
    if not as_json:
        run_view.show_start(run)
    with progress_bar(f"train {milestone}") as progress:
        run.fit(progress)
    if not as_json:
        run_view.show(run)
    written = []
    if save:
        save_checkpoint(save, run.network)
        written.append(save)
    if plots:
        from ..plots import plot_run

        written += plot_run(run, plots)
    if as_json:
        emit_json(run_view.facts(run) | {"files": list(map(str, written))})
    elif written:
        say(*(f"wrote {path}" for path in written))


@app.command(rich_help_panel=PANEL)
@with_recipe_options
def trace(
    milestone: MilestoneName,
    changes: dict[str, Any],
    example: Annotated[int | None, typer.Option(help="Which example; by default the last.")] = None,
    as_json: Json = False,
) -> None:
    """Show one step, forward and backward, as equations with the numbers in."""
    refuse(changes, LONG_RUN, "trace takes one step, on one example")
    refuse_if_fixed(milestone, changes)
    run = prepare(milestone, **changes)
    if not run.recipe.nesterov:
        refuse(changes, ["momentum"], "the first step has none yet")
    traced = tracing.trace(run, len(run.data.train) - 1 if example is None else example)
    emit_json(trace_view.facts(traced)) if as_json else say(*trace_view.equations(traced))


def _show_slopes(check: finite_differences.GradientCheck) -> None:
    slopes = check.slopes
    if len(slopes) > SLOPES_LISTED:
        say("The worst of each tensor; --json lists them all.")
        tensors = groupby(slopes, lambda slope: slope.name.partition("[")[0])
        slopes = [max(group, key=lambda slope: slope.share) for _, group in tensors]
    rows = [
        (s.name, f"{s.backprop:.8g}", f"{s.numeric:.8g}", f"{s.allowed:.0e}", s.status)
        for s in slopes
    ]
    console.print(table(("", "backprop", "finite difference", "allowed gap", " "), rows))
    counts = Counter(slope.status for slope in check.slopes)
    say(
        f"Allowed: {finite_differences.TOLERANCE}.",
        f"{'PASS' if check.passed else 'FAIL'}  {counts['ok']} agree, {counts['wrong']} disagree, "
        f"{counts['kink']} undecided at a kink",
    )


@app.command(rich_help_panel=PANEL)
@with_recipe_options
def gradcheck(milestone: MilestoneName, changes: dict[str, Any], as_json: Json = False) -> None:
    """Compare backpropagation with centred finite differences."""
    refuse(changes, (*UPDATE, *LONG_RUN), "gradcheck takes no step")
    require(changes.get("dtype") != "float32", "--dtype has no effect: gradcheck is in float64")
    refuse_if_fixed(milestone, changes)
    run = prepare(milestone, **changes)
    check = finite_differences.gradcheck(run)
    method = "sampled entries and random directions" if check.sampled else "every parameter"
    if as_json:
        facts = {"milestone": milestone, "data": run.data.name, "passed": check.passed}
        facts |= {"method": method, "tolerance": finite_differences.TOLERANCE}
        emit_json(facts | {"slopes": [slope._asdict() for slope in check.slopes]})
    else:
        say(f"{milestone}: {method}, on {check.examples} examples (data: {run.data.name})")
        _show_slopes(check)
    raise typer.Exit(0 if check.passed else 1)


def _sweep_row(runs: list[sweeping.Outcome]) -> dict[str, str]:
    first = runs[0]
    row = {"rate": f"{first.lr:g}", "hidden": ",".join(map(str, first.hidden)) or "-"}
    row["median loss" if runs[1:] else "loss"] = f"{median(run.loss for run in runs):.3g}"
    for name in ("train", "test"):
        if getattr(first, f"{name}_accuracy") is not None:
            row[name] = f"{median(getattr(run, f'{name}_accuracy') for run in runs):.2%}"
    if first.solved is not None:
        row["solved"] = f"{sum(bool(run.solved) for run in runs)} of {len(runs)}"
    return row


@app.command(rich_help_panel=PANEL)
@with_recipe_options
def sweep(
    milestone: MilestoneName,
    changes: dict[str, Any],
    rates: Annotated[str, typer.Option(help="Such as 0.01,30,100.")] = "",
    widths: Annotated[str, typer.Option(help="Of the hidden layers, such as 128,256.")] = "",
    seeds: Annotated[int, typer.Option(help="How many, counting up from --seed.")] = 1,
    plots: Plots = None,
    as_json: Json = False,
) -> None:
    """Train a grid of rates, widths and seeds."""
    if plots:
        from ..plots import plot_paths

        plot_paths(milestone, plots, ["sweep"])
    refuse_if_fixed(milestone, changes, drawn=bool(widths))
    grid = numbers(rates, float, "rates"), numbers(widths, int, "widths"), seeds
    with progress_bar(f"sweep {milestone}") as progress:
        outcomes = sweeping.sweep(milestone, *grid, progress, **changes)
    written = []
    if plots:
        from ..plots import plot_sweep

        written.append(str(plot_sweep(milestone, outcomes, plots)))
    if as_json:
        runs = [asdict(outcome) for outcome in outcomes]
        emit_json({"milestone": milestone, "runs": runs, "files": written})
        return
    rows = [_sweep_row(outcomes[i : i + seeds]) for i in range(0, len(outcomes), seeds)]
    console.print(table(list(rows[0]), [list(row.values()) for row in rows]))
    say(f"data: {outcomes[0].data}", *(f"wrote {path}" for path in written))


@app.command(rich_help_panel=PANEL)
def download(
    folder: Annotated[Path, typer.Argument(help="Where to put it.")],
    mirror: Annotated[str | None, typer.Option(help="A URL under which the files lie.")] = None,
    as_json: Json = False,
) -> None:
    """Fetch the full MNIST, or mend an interrupted download."""
    from ..data import download as downloading

    with progress_bar("download") as progress:
        raw = downloading.download(folder, mirror, progress)
    emit_json({"folder": str(raw)}) if as_json else say(f"MNIST is in {raw}; pass --data {folder}")
