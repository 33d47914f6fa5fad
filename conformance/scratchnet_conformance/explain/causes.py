"""From a failure to its cause and its layer."""

from contextlib import suppress

from ..core.example import Choices
from ..core.expected import Key
from ..core.report import Cause, Place
from ..engine.attempt import Attempt
from ..engine.search import sample
from ..engine.survey import Survey
from .diagnosis import INAPPLICABLE, Evidence, diagnose
from .live import FRESH, LiveCheck
from .shrinking import shrunk

OF_NO_LAYER = (
    *("accumulation", "clipping", "dropped-batch", "integer", "labels", "leftover-state"),
    *("lost-precision", "schedule"),
)


def in_float32(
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
    cause, place, _ = cause_of(wide, attempt, small, found)
    return (None, None) if cause and cause.kind == "lost-precision" else (cause, place)


def cause_of(
    check: LiveCheck, failure: Attempt, small: Attempt, found: Survey
) -> tuple[Cause | None, Place | None, str]:
    """Also the layer, and without a cause whatever is known of where the error lies."""
    failure, cause, place, where = check.cheapest(failure, small), None, None, ""
    if check.precision.half:
        cause, place = in_float32(check, failure.example.choices, failure.culprit)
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
