"""A result as one self-contained HTML page, with no script and nothing to fetch."""

from pathlib import Path
from typing import Any

import jinja2

from ..outputs import PAGE
from . import charts, wording


def write_page(path: Path, result: dict[str, Any]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(r=result, charts=charts, words=wording)
    PAGE.write(path, page.encode(errors="backslashreplace"))
