"""Holds today's code to recorded answers. Imports torch only to explain a failure."""

import importlib.util
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from scratchnet.errors import require

from .answers import Answer, Answers, Results, agrees
from .baseline import Baseline, digest
from .conventions import spell
from .ops.candidate import Candidate
from .optimizers.candidate import follow
from .report import Cause, Report
from .request import Request
from .snippets import show
from .training.candidate import Loop, Step
from .trial import Trial
from .verdict import Survey, conclude, locate, observed_cause


def _trial(request: Request, stored: dict[str, Any]) -> Trial:
    case, accepted = stored["case"], request.accepted
    if request.check == "check_op":
        answers = stored["answers"]
        lenient = answers | stored["lenient"], stored["tied"]
        candidate = Candidate(request, {name: accepted[name] for name in stored["conventions"]})
        return candidate.trial(case, answers, lambda: lenient)
    if request.check == "check_optimizer":
        return follow(request, accepted, case, lambda index, _: stored["steps"][index], {})

    def reference(step: Step) -> tuple[Results, Answers]:
        results = {name: digest(array) for name, array in step.results().items()}
        answers = stored["steps"][step.index]
        unyielded = {f"update {name}" for name in case.params if name not in step.after}
        return results, {name: a for name, a in answers.items() if name not in unyielded}

    return Loop(request, accepted, case).follow(reference, {})


def _survey(request: Request, records: list[dict[str, Any]]) -> Survey:
    survey = Survey()
    for stored in records:
        survey.add(_trial(request, stored))
    return survey


def _answers(stored: dict[str, Any]) -> Iterator[tuple[Any, Answer]]:
    for index, answers in enumerate(stored.get("steps") or [stored["answers"]]):
        yield from (((index, name), answer) for name, answer in answers.items())


def _which_side_moved(request: Request, records: list[Any], then: str, report: Report) -> None:
    if importlib.util.find_spec("torch") is None:
        report.notes.append(
            f"recorded with torch {then}. With torch installed, this names a cause."
        )
        return
    from .live import examine, examining

    with examining(request) as exam:
        today = [exam.answers_today(stored) for stored in records]
        now = version("torch")
        pairs = ((dict(_answers(old)), dict(_answers(new))) for old, new in zip(records, today))
        if all(k in old and agrees(a.value, old[k]) for old, new in pairs for k, a in new.items()):
            report.witness = f"Your code moved: torch {now} still gives the recorded answers."
            examine(exam, live := Report(report.subject, report.dtype, report.device, report.seed))
            report.cause, report.snippet = live.cause, live.snippet
            if live.verdict == "convention":
                report.cause = Cause("convention", f"{live.headline} (accept={live.accept!r})")
        elif _survey(request, today).failures:
            report.witness = (
                f"Both sides moved: torch {now} agrees with neither you nor torch {then}."
            )
        else:
            report.witness = (
                f"The torch side moved since it was recorded with torch {then}: your code agrees "
                f"with torch {now}. Record again."
            )


def record(
    request: Request, records: list[Any], baseline: Baseline, key: str, report: Report
) -> None:
    """A check that passed must replay as a pass too."""
    conclude(_survey(request, records), rehearsal := Report(report.subject, report.dtype, "", 0))
    require(
        rehearsal.passed or not report.passed,
        f"{key} cannot be recorded: a baseline's few examples give {rehearsal}",
    )
    baseline.add(key, request, records, report)


def replay(request: Request, baseline: Baseline, key: str, report: Report) -> None:
    records, made_with = baseline.fetch(key, request)
    report.device = f"baseline from torch {made_with['torch']} on {made_with['device']}"
    report.accept, report.data = spell(request.accepted), made_with["data"]
    conclude(survey := _survey(request, records), report)
    if survey.failures:
        trial = survey.telling
        locate(trial, report)
        report.cause = observed_cause(trial)
        report.example = {name: show(a) for name, a in getattr(trial.case, "inputs", {}).items()}
        _which_side_moved(request, records, made_with["torch"], report)
