"""A live check from start to finish: survey the code, look for conventions, then explain."""

import os
from dataclasses import replace

from ..core.example import kind_of
from ..core.report import Report, Undecidable
from ..engine.attempt import Attempt
from ..engine.search import Kept
from ..engine.survey import Survey, survey
from ..engine.verdict import conclude, locate, seen_cause
from .conventions import best_reading
from .diagnosis import Evidence, diagnose
from .live import LiveCheck
from .shrinking import shrunk
from .snippets import snippet


def _extent(found: Survey) -> str:
    kinds = list(dict.fromkeys(kind_of(failure.choices) for failure in found.failures))
    if "ordinary" in kinds:
        return "It fails on ordinary inputs."
    return f"Ordinary inputs pass. It fails only with {', '.join(kinds[:5])}."


def _explain(check: LiveCheck, failure: Attempt, found: Survey, report: Report) -> None:
    small = shrunk(check, failure) if check.count else failure
    locate(small, report)
    report.fails_on = _extent(found) if check.count else ""
    report.cause = seen_cause(failure)
    raised = failure.breakage and failure.breakage.kind == "exception"
    if not (report.cause or check.literal) and (failure.failing or raised):
        evidence = Evidence(check, failure, check.fresh(failure, found))
        report.cause = diagnose(evidence, check.explanations(evidence))
    report.snippet = snippet(check.call, report.accept, check.describe(small, found, report))


def _kept(check: LiveCheck) -> Kept | None:
    if not (check.call.profile.deep and check.count):
        return None
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return Kept(f"{test} {snippet(replace(check.call, seed=0), [], None)} {list(check.space)}")


def examine(check: LiveCheck, report: Report) -> None:
    accepted, kept = check.variants, _kept(check)
    check = replace(check, corners=[*check.corners, *(kept.fetch() if kept else ())])
    try:
        check, found = best_reading(check, survey(check))
        conventions = [variant for variant in check.variants if variant not in accepted]
        report.accept += map(str, conventions)
        conclude(found, report)
        if kept:
            kept.replace(found.clearest.example.choices if found.clearest else None)
        if found.clearest:
            _explain(check, found.clearest, found, report)
    except Undecidable as reason:
        report.verdict, report.headline = "undecided", f"{reason}, so nothing can be decided"
        return
    report.notes += check.notes(report.passed and not conventions)
    meanings = "; ".join(convention.meaning() for convention in conventions)
    if conventions and report.passed:
        report.verdict, report.headline = "convention", meanings
        report.fails_on = f"It differs from torch in nothing else. Pass accept={report.accept!r}."
    elif conventions:
        report.notes.append(f"this is after allowing that {meanings} (accept={report.accept!r}).")
