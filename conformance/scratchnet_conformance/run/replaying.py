"""A call against its entry in a baseline. Torch is imported only where it has something to tell."""

import importlib.util
from typing import Any

from scratchnet.plumbing.errors import require

from ..baseline.owners import SHIPPED
from ..baseline.question import first_change, settings_of, signature, source_of
from ..baseline.records import Record
from ..baseline.replay import replay
from ..baseline.session import Baseline
from ..baseline.store import index_of, records_in
from ..core.call import Call
from ..core.report import Report


def _may_change(like: Any) -> bool:
    return not (isinstance(like, str) or str(getattr(like, "__module__", "")).startswith(SHIPPED))


def _change(call: Call, index: dict[str, Any], records: list[Record], report: Report) -> str:
    """What has changed since the recording, if anything."""
    then, now = index["asked"], signature(call)
    blank, settings = dict.fromkeys(then | now), index.get("settings", {})
    change = first_change(settings, settings_of(call)) or first_change(blank | then, blank | now)
    if change or not _may_change(call.like):
        return change
    if importlib.util.find_spec("torch"):
        from .baselines import change_in_torch_side

        return change_in_torch_side(call, records, settings)
    report.notes.append("without torch, only the source of like= shows that it has not changed.")
    edited = index.get("source") not in (None, source_of(call))
    return "like= or something that it refers to was edited" * edited


def check_recorded(call: Call, report: Report, baseline: Baseline, key: str) -> None:
    index = index_of(entry := baseline.fetch(key))
    records, made_with = records_in(entry, index, list(call.accept)), index["made with"]
    change, then = _change(call, index, records, report), f"torch {made_with['torch']}"
    advice = "record it again, and seed anything random that the torch side uses"
    require(not change, f"the baseline of {key}, from {then}, is stale: {change}; {advice}")
    baseline.used.add(key)
    report.device, report.data = f"baseline from {then} on {made_with['device']}", made_with["data"]
    if replay(call, records, report).verdict != "fault":
        return
    if importlib.util.find_spec("torch"):
        from .baselines import which_side_moved

        which_side_moved(call, records, then, report)
    else:
        report.notes += [f"recorded with {then}. With torch, this names a cause."]
