"""How the figures of a result are spelt, the same in every view."""

from typing import Any

HEADINGS = ("", "forward", "gradients", "trajectory", "examples", "bound", "f64", "f32")
LEGEND = (
    "examples: inputs or steps tried. bound: most of the rounding bound used.\n"
    "f64, f32: smallest relative error that would have been seen in every tensor."
)


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def share(used: float | None) -> str:
    return "-" if used is None else f"{used:.0%}" if used <= 1 else "over"


def row_cells(row: dict[str, Any]) -> list[str]:
    verdicts = [row[column] or "-" for column in HEADINGS[1:4]]
    seen = [number(value, ".0e") for value in row["resolution"].values()]
    return [row["name"], *verdicts, number(row["examples"], ","), share(row["used"]), *seen]


def comparison_cells(result: dict[str, Any]) -> list[list[str]]:
    forms = {"loss": ("last step's loss", ".6g"), "accuracy": ("accuracy", ".2%")}
    forms["seconds"] = ("seconds, one thread", ".2f")
    rows = [
        [title, *(number(result[side][key], form) for side in ("numpy", "torch"))]
        for key, (title, form) in forms.items()
    ]
    drifts = [number(result[key], ".1e") for key in ("drift", "torch_own_drift")]
    differing = f"{result['predictions_differing']:,} of {result['predictions']:,}"
    return [
        *rows,
        ["weights' drift from torch", *drifts],
        ["predictions that differ", differing, ""],
    ]


def circumstances(result: dict[str, Any]) -> dict[str, str]:
    keys = ("device", "dtype", "seed", "profile", "data")
    return {key: str(result[key]) for key in keys if result.get(key) not in (None, "")}


def headline(result: dict[str, Any]) -> str:
    if "explanation" in result:
        return str(result["explanation"])
    counts = ", ".join(f"{count} {name}" for name, count in result["counts"].items() if count)
    if result["set_aside"]:
        counts += f"; {result['set_aside']} checks that did not pass were set aside by their tests"
    off = ". torch's own results missed the bound: see the notes" * result["torch_side_off"]
    counts = counts or "no check ran"
    counts += f"; {len(result['unused'])} of the baseline's entries unused" * bool(result["unused"])
    return f"{result['stopped']}; " * bool(result["stopped"]) + f"{counts}{off}"
