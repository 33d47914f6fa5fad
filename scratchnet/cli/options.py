"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..milestones import MILESTONES
from ..plumbing.errors import InputError, require
from ..runs.options import settings_of
from ..runs.recipe import CHOICES

MilestoneName = Annotated[str, typer.Argument(help=f"One of: {', '.join(MILESTONES)}.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]
Plots = Annotated[Path | None, typer.Option(help="Draw pictures into this folder.")]
DATA_HELP = "The full MNIST as IDX, .npz or CSV. Without it, the built-in sample."
DataPath = Annotated[Path | None, typer.Option(help=DATA_HELP)]

# By name: the option's type, or [type] for a comma-separated list, and its help.
RECIPE_OPTIONS: dict[str, tuple[Any, str]] = {
    "data": (Path, DATA_HELP),
    "hidden": ([int], "Widths of the hidden layers, such as 128,64; or none."),
    "kernel": (int, "The side of mnist-conv's filters; --hidden is how many."),
    "activation": (str, "Of the hidden layers"),
    "loss": (str, "The loss"),
    "rule": (str, "How the weights learn"),
    "optimizer": (str, "The update"),
    "lr": (float, "The learning rate."),
    "momentum": (float, "For sgd."),
    "nesterov": (bool, "Nesterov's momentum."),
    "weight_decay": (float, "Pulls the weights towards 0."),
    "schedule": (str, "Of the rate"),
    "epochs": (int, "Passes over the data; 0 only evaluates."),
    "batch_size": (int, "Examples per step."),
    "seed": (int, "For the data, the first weights and the batches."),
    "dtype": (str, "Precision"),
    "table": (str, "A gate's outputs for 00, 01, 10 and 11, such as 1001."),
    "noise": (float, "Of the ball patches."),
    "boost": (float, "How much brighter the ball is."),
    "inputs": ([float], "Of the one example, such as 0.9,0.8,0.1."),
    "target": (float, "Of the one example."),
    "weights": ([float], "A single neuron's first weights."),
    "bias": (float, "A single neuron's first bias."),
    "load": (Path, "Start from this safetensors checkpoint."),
}


def numbers(text: str, kind: type, option: str) -> tuple[Any, ...]:
    try:
        return () if text in ("", "none") else tuple(map(kind, text.split(",")))
    except ValueError:
        sort = "whole numbers" if kind is int else "numbers"
        raise InputError(f"--{option} takes {sort} separated by commas, not {text!r}") from None


def refuse(changes: dict[str, Any], options: Iterable[str], reason: str) -> None:
    for name in options:
        require(name not in changes, f"--{name.replace('_', '-')} has no effect: {reason}")


def refuse_if_fixed(name: str, changes: dict[str, Any], drawn: bool = False) -> None:
    """`drawn` says that the command draws numbers of its own."""
    if name in MILESTONES and "inputs" in settings_of(name):
        refuse(changes, ["batch_size"], "there is only one example")
        if not (drawn or changes.get("hidden")):
            refuse(changes, ["seed"], "the example and the first weights are set by hand")


def _parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
    text += f": {', '.join(CHOICES[name])}." if name in CHOICES else ""
    option = typer.Option(help=text, rich_help_panel="Recipe (each milestone has its defaults)")
    annotation: Any = Annotated[(str if isinstance(kind, list) else kind) | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_recipe_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the recipe's options to a command, which gets those given as its `changes`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        changes = {}
        for name, (kind, _) in RECIPE_OPTIONS.items():
            if (value := arguments.pop(name)) is not None:
                value = numbers(value, kind[0], name) if isinstance(kind, list) else value
                changes["first_bias" if name == "bias" else name] = value
        command(changes=changes, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "changes"]
    parameters = own + [_parameter(name, *row) for name, row in RECIPE_OPTIONS.items()]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_options
