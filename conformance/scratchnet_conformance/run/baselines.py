"""The parts of recording and replaying that need torch."""

from importlib.metadata import version

from scratchnet.plumbing.errors import InputError, require

from ..baseline.question import facts_of, first_change, settings_of, signature, source_of
from ..baseline.recording import FURTHER_BLOCKS, first_moved, record_of, records_of
from ..baseline.records import Record
from ..baseline.replay import replay
from ..baseline.store import Entry, entry_of
from ..core.call import Call
from ..core.report import Cause, Report, Undecidable
from ..engine.survey import survey
from ..explain.examination import examine
from ..explain.live import LiveCheck
from .live import live


def _recipe(check: LiveCheck) -> dict[str, object]:
    return dict(fact for item in check.recipe().items() for fact in facts_of(*item))


def _with_its_failure(check: LiveCheck, records: list[Record]) -> list[Record]:
    """Empty if no replay would fail as the live check did."""
    if replay(check.call, records, check.call.blank_report()).passed:
        if (failure := survey(check, widely=False).leading) is None:
            return []
        digests = FURTHER_BLOCKS * (failure.example.drop_rate is None)
        records = [*records, record_of(check, failure.example, digests)]
        return [] if replay(check.call, records, check.call.blank_report()).passed else records
    return records


def recorded(call: Call, report: Report, key: str) -> Entry | None:
    """A test may expect its check to fail. Then it is stored so that it fails, or not at all."""
    question = {"asked": signature(call), "source": source_of(call)}
    with live(call) as check:
        try:
            records = records_of(check)
            records = records if report.passed else _with_its_failure(check, records)
        except Undecidable as error:
            require(not report.passed, f"{key} cannot be recorded without your code: {error}")
            records = []
        if not records:
            report.notes.append("this was not recorded, since no replay would fail as it does.")
            return None
        if report.passed and not (rehearsal := replay(call, records, call.blank_report())).passed:
            raise InputError(f"{key} cannot be recorded: a baseline's examples give {rehearsal}")
        return entry_of(
            records, report, question | {"settings": settings_of(call) | _recipe(check)}
        )


def change_in_torch_side(call: Call, records: list[Record], settings: dict[str, object]) -> str:
    """No name or setting tells what a function does, so torch is asked again."""
    with live(call) as check:
        if change := first_change(settings, _recipe(check)):
            return change
        try:
            key = first_moved(check, records)
        except (InputError, Undecidable) as error:
            return f"the torch side no longer takes the recorded examples ({error})"
    return f"the torch side now gives another {key}" if key else ""


def which_side_moved(call: Call, records: list[Record], then: str, report: Report) -> None:
    now = f"torch {version('torch')}"
    with live(call) as check:
        if not first_moved(check, records):
            report.witness = f"Your code moved: {now} still gives the recorded answers."
            examine(check, fresh := call.blank_report())
            report.cause, report.snippet = fresh.cause, fresh.snippet
            if fresh.verdict == "convention":
                report.cause = Cause("convention", f"{fresh.headline} (accept={fresh.accept!r})")
            return
        today = [record_of(check, record.example, record.blocks) for record in records]
        if replay(call, today, call.blank_report()).verdict == "fault":
            report.witness = f"Both sides moved: {now} agrees with neither you nor {then}."
        else:
            report.witness = (
                f"The torch side moved since it was recorded with {then}: your code agrees "
                f"with {now}. Record again."
            )
