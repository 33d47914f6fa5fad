"""Runs a check against the torch that is installed."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from . import conventions
from .bound import NoRule
from .device import hardware, resolve, torch_state
from .examination import Examination
from .negotiation import negotiate
from .report import Report
from .request import Request
from .verdict import conclude

EXAMINATIONS = {"check_op": "ops", "check_optimizer": "optimizers", "check_training": "training"}


@contextmanager
def examining(request: Request) -> Iterator[Examination]:
    device = resolve(request.device)
    module = importlib.import_module(f".{EXAMINATIONS[request.check]}.exam", __package__)
    with torch_state(device):
        yield module.Exam(request, device)


def examine(exam: Examination, report: Report) -> None:
    report.device, report.data = hardware(exam.device), exam.data
    given = exam.accepted
    try:
        survey = exam.survey()
        if survey.failures:
            exam, survey = negotiate(exam, survey)
        conclude(survey, report)
        if survey.failures:
            exam.explain(survey, report)
    except NoRule as missing:
        report.verdict = "undecided"
        report.headline = f"no rounding rule covers torch's `{missing}`, so nothing can be decided"
        return
    report.accept = conventions.spell(exam.accepted)
    if unvaried := exam.unvaried():
        report.notes.append(f"not varied, as torch has no such name: {', '.join(unvaried)}.")
    found = {name: value for name, value in exam.accepted.items() if name not in given}
    if not found:
        report.notes += exam.afterthoughts() if report.passed else []
    elif report.passed:
        report.verdict, report.headline = "convention", conventions.meanings(found)
        report.fails_on = f"It differs from torch in nothing else. Pass accept={report.accept!r}."
    else:
        report.notes.append(
            f"this is after allowing that {conventions.meanings(found)} (accept={report.accept!r})."
        )
