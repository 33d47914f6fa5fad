"""The one console script: scratchnet's own commands, and those that hold it to torch."""

import importlib.util
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from scratchnet.cli import app, run_app
from scratchnet.cli.options import (
    DataPath,
    Json,
    MilestoneName,
    refuse_if_fixed,
    with_recipe_options,
)
from scratchnet.cli.output import console, emit_json, progress_bar, say
from scratchnet.milestones import MILESTONES
from scratchnet.plumbing.errors import require, require_known
from scratchnet.runs.options import takes_images
from scratchnet.runs.training import prepare

from ..core.precision import FULL
from ..core.profile import PROFILES
from .outputs import PAGE

PANEL = "Against PyTorch"
Milestones = Annotated[list[str] | None, typer.Argument(help="Only these; by default everything.")]
Device = Annotated[str, typer.Option(help="Where torch runs: cpu, cuda or cuda:N.")]
Seed = Annotated[int | None, typer.Option(help="0 by default; fresh for the deep profile.")]
Page = Annotated[Path | None, typer.Option("--report", help="Write an HTML page here.")]
Folder = Annotated[Path, typer.Argument(help="The baseline's folder.")]


def _require_torch() -> None:
    require(importlib.util.find_spec("torch"), "this needs torch; only replay runs without it")


def _finish(result: dict[str, Any], as_json: bool, messages: list[str]) -> None:
    from .views.terminal import renderable

    if as_json:
        emit_json(result)
    else:
        for test in result.get("tests", ()):
            failed = test["outcome"] == "failed"
            notable = [
                c
                for c in test["checks"]
                if c["torch_side_off"] or (failed and c["verdict"] != "pass")
            ]
            if lines := [*filter(None, [test["error"]]), *(check["text"] for check in notable)]:
                say(test["id"], *lines, "")
        console.print(renderable(result))
        for message in messages:
            say(message)
    raise typer.Exit(0 if result["passed"] else 1)


def _suite(title: str, milestones: list[str], as_json: bool, **options: Any) -> None:
    from .runner import run_suite

    for name in milestones:
        require_known(name, MILESTONES, "milestone")
    reads = not milestones or any(map(takes_images, milestones))
    require(reads or not options.get("data"), "--data has no effect: none of these takes images")
    with progress_bar(title) as progress:
        result, messages = run_suite(milestones, progress, **options)
    if not result["passed"] and title == "verify":
        given = {**options, "seed": result["seed"], "report": None}
        flags = [word for k, v in given.items() if v is not None for word in (f"--{k}", str(v))]
        messages.append(
            f"Run it again: {shlex.join(['scratchnet', 'verify', *milestones, *flags])}"
        )
    _finish(result, as_json, messages)


@app.command(rich_help_panel=PANEL)
def verify(
    milestones: Milestones = None,
    device: Device = "cpu",
    data: DataPath = None,
    profile: Annotated[str, typer.Option(help="quick, ci or deep.")] = "ci",
    dtype: Annotated[str | None, typer.Option(help="Only float64, or only float32.")] = None,
    seed: Seed = None,
    report: Page = None,
    as_json: Json = False,
) -> None:
    """Hold the NumPy side to PyTorch: outputs, gradients and trajectories."""
    require_known(profile, PROFILES, "profile")
    require_known(dtype or "float64", FULL, "dtype")
    _require_torch()
    options = {"device": device, "data": data, "profile": profile, "dtype": dtype, "seed": seed}
    _suite("verify", milestones or [], as_json, **options, report=report)


@app.command(rich_help_panel=PANEL)
def record(
    folder: Folder, device: Device = "cpu", seed: Seed = None, as_json: Json = False
) -> None:
    """Store torch's answers for every op, optimiser and milestone."""
    _require_torch()
    _suite("record", [], as_json, record=folder, device=device, seed=seed, profile="quick")


@app.command(rich_help_panel=PANEL)
def replay(folder: Folder, report: Page = None, as_json: Json = False) -> None:
    """Hold today's code to stored answers, without torch."""
    from ..baseline.owners import SHIPPED
    from ..baseline.session import Baseline

    require(
        any(key.startswith(SHIPPED) for key in Baseline(folder, True).entries),
        f"{folder} holds other tests' answers; use pytest --scratchnet-replay={folder}",
    )
    _suite("replay", [], as_json, replay=folder, report=report)


@app.command(rich_help_panel=PANEL)
@with_recipe_options
def compare(
    milestone: MilestoneName,
    changes: dict[str, Any],
    device: Device = "cpu",
    report: Page = None,
    as_json: Json = False,
) -> None:
    """Train both sides from the same weights and batches, and judge the gap."""
    if report:
        PAGE.require_room(report)
    refuse_if_fixed(milestone, changes, drawn=True)
    run = prepare(milestone, **changes)
    _require_torch()
    from . import compare as comparing
    from .views.page import write_page

    with progress_bar(f"compare {milestone}") as progress:
        result = comparing.compare(run, device, progress)
    if report:
        write_page(report, result)
    _finish(result, as_json, [])


def main() -> None:
    run_app()
