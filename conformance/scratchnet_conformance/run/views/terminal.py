"""A result in the terminal."""

import io
from typing import Any

from rich.console import Console, Group
from rich.text import Text

from scratchnet.cli.output import STYLES, table
from scratchnet.plumbing.text import printable

from . import wording


def renderable(result: dict[str, Any]) -> Group:
    if "rows" in result:
        grid = table(wording.HEADINGS, [wording.row_cells(row) for row in result["rows"]])
    else:
        grid = table(("", "NumPy", "torch"), wording.comparison_cells(result))
    facts = "; ".join(f"{key} {value}" for key, value in wording.circumstances(result).items())
    verdict = result["verdict"]
    closing = Text.assemble((verdict.upper(), STYLES[verdict]), "  ", wording.headline(result))
    legend = [Text(wording.LEGEND, "dim")] * ("rows" in result)
    notes = [Text(printable(f"Note on {note}")) for note in result.get("notes", ())]
    return Group(grid, *legend, *notes, Text(printable(facts)), closing)


def as_text(result: dict[str, Any]) -> str:
    Console(file=(text := io.StringIO()), width=100).print(renderable(result))
    return text.getvalue()
