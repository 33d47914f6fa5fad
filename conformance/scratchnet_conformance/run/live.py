"""Runs a call against the torch that is installed."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from scratchnet.errors import InputError, require, require_known

from ..autograd import check as autograd
from ..baseline.records import Record
from ..baseline.replay import record_of, replay, still_holds
from ..baseline.store import Baseline
from ..core.call import Call
from ..core.report import Cause, Report, Undecidable
from ..core.variant import OF_ANY_CHECK, compatible
from ..engine.internals import apart_from_the_callers_test
from ..explain.examination import examine
from ..explain.live import LiveCheck
from ..ops import check as ops
from ..optimizers import variants as optimizers
from ..optimizers.check import OptimizerCheck
from ..oracle.device import hardware, resolve, seeded
from ..training import variants as training
from ..training.check import TrainingCheck

KINDS: dict[str, Any] = {
    "check_op": ops.OpCheck,
    "check_autograd": autograd.AutogradCheck,
    "check_optimizer": OptimizerCheck,
    "check_training": TrainingCheck,
}
CONVENTIONS = {
    convention.name: convention
    for convention in (
        *ops.CONVENTIONS,
        *autograd.CONVENTIONS,
        *optimizers.CONVENTIONS,
        *training.CONVENTIONS,
        *OF_ANY_CHECK,
    )
}


@contextmanager
def live(call: Call) -> Iterator[LiveCheck]:
    for name, number in call.accept.items():
        require_known(name, CONVENTIONS, "convention")
        if CONVENTIONS[name].span:
            require(number is not None, f"the convention {name!r} needs a number: '{name}=0.001'")
        else:
            require(number is None, f"the convention {name!r} takes no number")
    named = map(CONVENTIONS.__getitem__, call.accept)
    require(compatible(named), f"these conventions exclude each other: {list(call.accept)}")
    with seeded(device := resolve(call.device), call.seed % 2**63), apart_from_the_callers_test():
        yield KINDS[call.name].of(call, device).as_called()


def check_live(call: Call, report: Report, baseline: Baseline | None, key: str) -> None:
    with live(call) as check:
        report.device, report.data = hardware(check.device), check.data
        examine(check, report)
        if baseline and report.tensors:  # a test may expect its check to fail
            try:
                records = [record_of(check, example) for example in check.recordable()]
            except Undecidable as error:
                raise InputError(f"{key} cannot be recorded without your code: {error}") from None
            rehearsal = replay(call, records, call.blank_report())
            text = f"{key} cannot be recorded: a baseline's few examples give {rehearsal}"
            require(rehearsal.passed or not report.passed, text)
            baseline.add(key, call, records, report)


def which_side_moved(call: Call, records: list[Record], then: str, report: Report) -> None:
    now = f"torch {version('torch')}"
    with live(call) as check:
        today = [record_of(check, record.example) for record in records]
        if all(map(still_holds, records, today)):
            report.witness = f"Your code moved: {now} still gives the recorded answers."
            examine(check, fresh := call.blank_report())
            report.cause, report.snippet = fresh.cause, fresh.snippet
            if fresh.verdict == "convention":
                report.cause = Cause("convention", f"{fresh.headline} (accept={fresh.accept!r})")
        elif replay(call, today, call.blank_report()).verdict == "fault":
            report.witness = f"Both sides moved: {now} agrees with neither you nor {then}."
        else:
            report.witness = (
                f"The torch side moved since it was recorded with {then}: your code agrees "
                f"with {now}. Record again."
            )
