"""Geometry for the page's SVG: lines, bars by layer, and a map of where a tensor is wrong."""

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


def layer_chart(tensors: list[dict[str, Any]]) -> dict[str, Any] | None:
    """For each layer and pass, the largest error over its bound, on a log scale about 1."""
    shares: dict[tuple[str, str], float] = {}
    for tensor in tensors:
        if tensor["layer"] and tensor["stage"] != "update" and tensor["status"] != "not checked":
            key, used = (tensor["stage"], tensor["layer"]), tensor["used"]
            shares[key] = max(shares.get(key, 0.0), math.inf if used is None else used)
    if len(shares) < 2:
        return None
    heights = {key: math.log10(min(max(share, 1e-4), 1e16)) for key, share in shares.items()}
    low, high, step = -4.5, max(*heights.values(), 1.0), WIDTH / len(heights)

    def y(height: float) -> float:
        return round((high - height) / (high - low) * HEIGHT, 1)

    bars = [
        {
            "x": round(place * step, 2),
            "y": y(heights[stage, layer]),
            "wrong": share > 1,
            "title": f"{layer}, {stage}: {share:.2g} times the bound",
        }
        for place, ((stage, layer), share) in enumerate(shares.items())
    ]
    names = [layer for _, layer in shares]
    ends = {"first": names[0], "last": names[-1], "high": f"{10**high:.0e}"}
    return {"bars": bars, "width": round(0.85 * step, 2), "bound": y(0), **ends}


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
