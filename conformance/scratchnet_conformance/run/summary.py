"""A whole run as one plain object, which the terminal, the JSON and the page all show."""

import math
import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from scratchnet.milestones import MILESTONES
from scratchnet.plumbing.text import jsonable

from ..core.precision import FULL
from ..core.report import coarsest
from .settings import Settings

COLUMNS = ("forward", "gradients", "trajectory")
WORST_FIRST = ("fault", "convention", "undecided", "skipped", "not checked", "pass")
_OF_TENSOR = {"ok": "pass", "wrong": "fault", "undecided": "undecided"}
_OF_TEST = {"passed": "pass", "failed": "fault", "skipped": "skipped"}
UNUSED = (
    "this entry of the baseline was not used. Record its test again, or deselect it if it skips."
)

Facts = dict[str, Any]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("scratchnet", "numpy", "torch", "hypothesis"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "not installed"
    return found


def _worst(verdicts: list[str]) -> str | None:
    return min(verdicts, key=WORST_FIRST.index, default=None)


def _cells(test: Facts) -> list[tuple[str, str]]:
    """Each verdict that a test holds, with the column that it belongs in."""
    cells = []
    for check in test["checks"]:
        columns = dict(zip(("forward", "backward", "update"), COLUMNS))
        for tensor in check["tensors"]:
            status = _OF_TENSOR.get(tensor["status"], "not checked")
            cells.append((columns[tensor["stage"]], status))
        if check["verdict"] != "pass" and not any(t["status"] == "wrong" for t in check["tensors"]):
            column = columns.get(check["stage"])
            cells += [(c, check["verdict"]) for c in ([column] if column else _columns(test))]
    if test["error"] or not test["checks"]:
        cells += [(column, _OF_TEST[test["outcome"]]) for column in _columns(test)]
    return cells


def _columns(test: Facts) -> tuple[str, ...]:
    own = {"data": COLUMNS[:1], "optimizers": COLUMNS[2:], "trajectory": COLUMNS}
    return own.get(test["stage"], COLUMNS[:2])


def _counted(test: Facts) -> list[Facts]:
    """A passing test may have caught a Mismatch: it expected one, or drew an undecidable case."""
    passed = test["outcome"] == "passed"
    return [check for check in test["checks"] if not passed or check["verdict"] == "pass"]


def _row(name: str, tests: list[Facts]) -> Facts:
    tests = [test | {"checks": _counted(test)} for test in tests]
    checks = [check for test in tests for check in test["checks"]]
    cells = [cell for test in tests for cell in _cells(test)]
    row: Facts = {"name": name}
    row |= {column: _worst([v for place, v in cells if place == column]) for column in COLUMNS}
    row["examples"] = sum(check["steps"] or check["examples"] for check in checks) or None
    # JSON spells an infinite share as null.
    shares = [sys.float_info.max if check["used"] is None else check["used"] for check in checks]
    row["used"] = max(shares, default=None)
    row["resolution"] = {
        dtype: coarsest([c["resolution"] or math.inf for c in checks if c["dtype"] == dtype])
        for dtype in FULL
    }
    return row


def _group(test: Facts) -> str:
    subject = test["checks"][0]["subject"] if test["checks"] else test["id"]
    return str(test["milestone"] or test["stage"] or subject)


def _notes(tests: list[Facts]) -> list[str]:
    """What the checks that passed had to say, each thing once. A failure shows its own."""
    said: dict[str, dict[str, None]] = {}
    for check in (
        check for test in tests for check in test["checks"] if check["verdict"] == "pass"
    ):
        limits = [f"not for {', '.join(check['limits'])}."] * bool(check["limits"])
        for note in check["notes"] + limits:
            said.setdefault(note, {})[check["subject"]] = None
    return [f"{', '.join(subjects)}: {note}" for note, subjects in said.items()]


def summarise(tests: list[Facts], settings: Settings, stopped: str, unused: list[str]) -> Facts:
    """`stopped` says how far a run got if it did not end. `unused` are a baseline's entries."""
    tests = sorted(tests, key=lambda test: test["id"])
    checks = [check for test in tests for check in test["checks"]]
    groups: dict[str, list[Facts]] = {}
    for test in (test for test in tests if _counted(test) or not test["checks"]):
        groups.setdefault(_group(test), []).append(test)
    order = [*(name for name in MILESTONES if name in groups), *groups]
    outcomes = [test["outcome"] for test in tests]
    verdict = "pass"
    if "failed" in outcomes:
        failed = [test for test in tests if test["outcome"] == "failed"]
        own = [c["verdict"] for test in failed for c in test["checks"] if c["verdict"] != "pass"]
        verdict = _worst(own + ["fault"] * any(test["error"] for test in failed)) or "fault"
    elif stopped or unused or not tests or "skipped" in outcomes:
        verdict = "undecided"
    result = {
        "verdict": verdict,
        "passed": verdict == "pass",
        "counts": {name: outcomes.count(name) for name in _OF_TEST},
        "stopped": stopped,
        "unused": sorted(unused),
        "set_aside": len(checks) - sum(len(_counted(test)) for test in tests),
        "rows": [_row(name, groups[name]) for name in dict.fromkeys(order)],
        "tests": tests,
        "notes": _notes(tests) + [f"{key}: {UNUSED}" for key in sorted(unused)],
        "torch_side_off": any(check["torch_side_off"] for check in checks),
        "versions": versions(),
        "device": ", ".join(dict.fromkeys(check["device"] for check in checks)) or settings.device,
        "seed": settings.seed,
        "profile": "replay"
        if settings.baseline and settings.baseline.replaying
        else settings.profile,
        "data": ", ".join(dict.fromkeys(check["data"] for check in checks if check["data"])),
    }
    return jsonable(result)  # type: ignore[no-any-return]
