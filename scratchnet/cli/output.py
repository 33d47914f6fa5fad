"""The terminal: results on standard output, progress and errors on standard error."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from ..plumbing.text import jsonable, printable
from ..runs.training import Progress

console = Console(markup=False, highlight=False, emoji=False)
STYLES = {"pass": "green", "fault": "bold red", "convention": "yellow", "undecided": "yellow"}


def say(*lines: str) -> None:
    console.print(printable("\n".join(lines)), soft_wrap=True)


def complain(message: str) -> None:
    text = Text.assemble(("error: ", "bold red"), printable(message))
    Console(stderr=True).print(text, soft_wrap=True)


def emit_json(facts: dict[str, Any]) -> None:
    print(json.dumps(jsonable(facts), allow_nan=False))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Cells are Text, so that no name is read as markup."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        grid.add_column(heading, justify="right" if heading else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell), STYLES.get(cell, "")) for cell in row))
    return grid


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    errors = Console(stderr=True)
    errors.file = errors.file  # fixed now, whatever redirects standard error later
    with Bar(console=errors, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
