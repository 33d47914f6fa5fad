"""A live check from start to finish: survey the code, look for conventions, then explain."""

import math
import os
from contextlib import suppress
from dataclasses import replace

from scratchnet.errors import InputError

from ..core.candidate import Crash
from ..core.example import Choices, kind_of
from ..core.expected import Key
from ..core.report import Cause, Place, Report, Undecidable
from ..engine.attempt import Attempt
from ..engine.bias import Bias
from ..engine.search import Kept, sample
from ..engine.survey import Survey, survey
from ..engine.verdict import conclude, locate, name_the_layer, seen_cause
from .conventions import best_reading
from .diagnosis import INAPPLICABLE, Evidence, diagnose
from .live import FRESH, LiveCheck
from .shrinking import shrunk
from .snippets import snippet

FEWEST_DIGITS = 3
OF_NO_LAYER = (
    *("accumulation", "clipping", "dropped-batch", "integer", "labels", "leftover-state"),
    *("lost-precision", "schedule"),
)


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


def _in_float32(
    check: LiveCheck, choices: Choices, key: Key | None
) -> tuple[Cause | None, Place | None]:
    """Half precision's bound is too wide to test a cause by. Most faults show in float32 too."""
    wide, found = check.widened(), Survey()
    attempt = wide.attempt(wide.example({**choices, "closely": False}))
    if not key or attempt.culprit != key or check.literal:
        return None, None
    attempt = roomy if (roomy := wide.roomy(attempt)).culprit == key else attempt
    found.add(attempt)
    found.drawn = sample(wide.space, wide.call.seed + 1, FRESH) if wide.count else []
    small = shrunk(wide, attempt, wide.space) if wide.count else attempt
    cause, place, _ = _cause(wide, attempt, small, found)
    return (None, None) if cause and cause.kind == "lost-precision" else (cause, place)


def _cause(
    check: LiveCheck, failure: Attempt, small: Attempt, found: Survey
) -> tuple[Cause | None, Place | None, str]:
    """And the layer, and without a cause whatever is known of where the error lies."""
    failure, cause, place, where = check.cheapest(failure, small), None, None, ""
    if check.precision.half:
        cause, place = _in_float32(check, failure.example.choices, failure.culprit)
        if cause:
            return cause, place, ""
    examples = [failure.example] if check.literal else check.fresh(failure, found)
    evidence = Evidence(check, failure, examples, small)
    with suppress(*INAPPLICABLE):
        place = place or (check.place(evidence) if failure.failing else None)
    own = place.cause if place else None
    # Bugs of the whole check are dear to try on a deep model, and none lies in one forward.
    settled = own or (failure.deep and place and place.stage == "forward" and place.layers)
    if not (check.literal or (settled and failure.probing)):
        cause = diagnose(evidence, check.explanations(evidence))
        where = "" if cause or own or failure.deep else check.where(evidence)
    return cause or own, None if cause and cause.kind in OF_NO_LAYER and not own else place, where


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
        report.cause, place, report.where = _cause(check, failure, small, found)
        if not (check.literal or failure.deep or check.precision.half):
            report.notes += _digits(check, found)
    example = check.describe(small, found, report)
    if place:
        name_the_layer(place, report)
        report.fails_on = "" if failure.steps else report.fails_on
    report.snippet = snippet(check.call, report.accept, example)


def _explain_bias(check: LiveCheck, bias: Bias, report: Report) -> None:
    report.snippet = snippet(check.call, report.accept, None)
    report.cause, place = _in_float32(check, bias.choices, bias.key)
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
