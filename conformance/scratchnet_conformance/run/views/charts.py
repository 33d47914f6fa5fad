"""Geometry for the page's SVG: lines on a log scale, and a map of where a tensor is wrong."""

import math
from typing import Any

WIDTH, HEIGHT = 400, 150


def line_chart(curves: dict[str, list[Any]], names: list[str]) -> dict[str, Any] | None:
    """Zero and missing values have no place on a log scale, and are left out."""
    steps = curves.get("step", [])
    series = {
        name: [(step, math.log10(y)) for step, y in zip(steps, curves[name]) if y and y > 0]
        for name in names
    }
    heights = [y for points in series.values() for _, y in points]
    if not heights:
        return None
    low, high = min(heights), max(*heights, min(heights) + 0.1)
    span = max(steps[-1] - steps[0], 1)
    lines = {
        name: " ".join(
            f"{(x - steps[0]) / span * WIDTH:.1f},{(high - y) / (high - low) * HEIGHT:.1f}"
            for x, y in points
        )
        for name, points in series.items()
    }
    return {"lines": lines, "low": f"{10**low:.2g}", "high": f"{10**high:.2g}", "steps": steps}


def error_map(picture: list[list[float | None]]) -> dict[str, Any]:
    """Wrong cells only; the stronger the colour, the further outside the bound."""
    shares = [[1e300 if share is None else share for share in row] for row in picture]
    worst = math.log10(max(max(map(max, shares)), 10))
    cells = [
        (x, y, round(0.35 + 0.65 * math.log10(share) / worst, 2))
        for y, row in enumerate(shares)
        for x, share in enumerate(row)
        if share > 1
    ]
    return {"cells": cells, "rows": len(shares), "columns": len(shares[0])}
