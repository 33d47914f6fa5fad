"""A live check from start to finish: survey the code, look for conventions, then explain."""

import math
import os
from dataclasses import replace

from scratchnet.plumbing.errors import InputError

from ..core.candidate import Crash
from ..core.example import kind_of
from ..core.report import Report, Undecidable
from ..engine.attempt import Attempt
from ..engine.bias import Bias
from ..engine.search import Kept
from ..engine.survey import Survey, survey
from ..engine.verdict import conclude, locate, name_the_layer, seen_cause
from .causes import cause_of, in_float32
from .conventions import best_reading
from .live import LiveCheck
from .shrinking import shrunk
from .snippets import snippet

FEWEST_DIGITS = 3


def _extent(found: Survey, failure: Attempt, small: Attempt) -> str:
    if (clearest := found.clearest) and clearest is not failure:
        slight = f"{clearest.culprit} is off by {clearest.distance:.0e} of its size"
        return f"It is far off with {kind_of(failure.example.choices)}. Elsewhere {slight}."
    if form := small.example.choices.get("form"):
        return f"Plain inputs pass. It fails with {form}."
    kinds = list(dict.fromkeys(kind_of(failure.choices) for failure in found.failures))
    if "ordinary" in kinds or small.example.ordinary:
        return "It fails on ordinary inputs."
    return f"Ordinary inputs pass. It fails only with {', '.join(kinds[:5])}."


def _digits(check: LiveCheck, found: Survey) -> list[str]:
    """For code that is nearly right: to how many digits, if accepting that makes it pass."""
    distances = sorted(failure.distance for failure in found.failures)
    if not 0 < (typical := distances[len(distances) // 2]) < 10**-FEWEST_DIGITS or math.isinf(
        distances[-1]
    ):
        return []
    most = int(-math.log10(typical))
    for digits in range(most, max(most - 3, FEWEST_DIGITS - 1), -1):
        call = replace(check.call, precision=check.call.precision.to_digits(digits))
        if (
            not (again := survey(replace(check, call=call), widely=False)).failures
            and not again.loose
        ):
            return [
                f"it is right to about {digits} digits; if that will do, accept 'digits={digits}'."
            ]
    return []


def _explain(check: LiveCheck, failure: Attempt, found: Survey, report: Report) -> None:
    small = (
        shrunk(check, failure, found.plan.space if found.plan else check.space)
        if check.count
        else failure
    )
    locate(small, report)
    report.fails_on = _extent(found, failure, small) if check.count else ""
    report.cause = seen_cause(failure)
    raised = failure.breakage and failure.breakage.kind == "exception"
    place = None
    if not report.cause and (failure.failing or raised):
        report.cause, place, report.where = cause_of(check, failure, small, found)
        if not (check.literal or failure.deep or check.precision.half):
            report.notes += _digits(check, found)
    example = check.describe(small, found, report)
    if place:
        name_the_layer(place, report)
        report.fails_on = "" if failure.steps else report.fails_on
    report.snippet = snippet(check.call, report.accept, example)


def _explain_bias(check: LiveCheck, bias: Bias, report: Report) -> None:
    report.snippet = snippet(check.call, report.accept, None)
    report.cause, place = in_float32(check, bias.choices, bias.key)
    if place := place or (check.layer_in(some) if (some := check.averaged()) else None):
        name_the_layer(place, report)


def _explain_crash(check: LiveCheck, crash: Crash, report: Report) -> None:
    locate(attempt := Attempt(crash.example, check.precision, breakage=crash.breakage), report)
    report.verdict, report.fails_on = "fault", "The device is lost. This example was running:"
    report.snippet = snippet(check.call, report.accept, check.describe(attempt, Survey(), report))


def _kept(check: LiveCheck) -> Kept | None:
    if not (check.call.profile.deep and check.count):
        return None
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    return Kept(f"{test} {snippet(replace(check.call, seed=0), [], None)} {list(check.space)}")


def _examine(check: LiveCheck, report: Report) -> None:
    accepted, kept = check.variants, _kept(check)
    check = replace(check, corners=[*check.corners, *(kept.fetch() if kept else ())])
    check, found = best_reading(check, survey(check))
    conventions = [variant for variant in check.variants if variant not in accepted]
    report.accept += map(str, conventions)
    conclude(found, report)
    if kept:
        kept.replace(found.leading.example.choices if found.leading else None)
    if found.leading:
        locate(found.leading, report)  # stands if the explaining breaks down
        _explain(check, found.leading, found, report)
    elif report.verdict == "fault":
        _explain_bias(check, found.biases.found()[0], report)
    report.notes += check.notes(report.passed and not conventions)
    meanings = "; ".join(convention.meaning() for convention in conventions)
    if conventions and report.passed:
        report.verdict, report.headline = "convention", meanings
        report.fails_on = f"It differs from torch in nothing else. Pass accept={report.accept!r}."
        check.other_reading(conventions, report)
    elif conventions:
        report.notes.append(f"this is after allowing that {meanings} (accept={report.accept!r}).")
    elif report.passed and not check.literal:
        for how, names in zip(("varied", "left alone"), check.options()):
            report.covered += [f"options {how}: {', '.join(names)}"] if names else []


def examine(check: LiveCheck, report: Report) -> None:
    try:
        _examine(check, report)
    except InputError:
        raise
    except Crash as crash:
        _explain_crash(check, crash, report)
    except Exception as error:
        ours = f"the checker itself failed ({type(error).__name__}: {error})"
        reason = str(error) if isinstance(error, Undecidable) else ours
        if report.verdict == "fault":
            report.notes.append(f"there is no further explanation, as {reason}.")
        else:
            report.verdict, report.headline = "undecided", f"{reason}, so nothing can be decided"
