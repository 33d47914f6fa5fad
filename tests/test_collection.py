"""Each sample gets its verdict, and no wrong cause. benchmarks/collection.py runs more seeds."""

import pytest

from .collection.registry import cause_is_true, check, load

ENTRIES = load()


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_verdict(entry):
    report = check(entry)
    assert report.verdict == entry.verdict, report
    if report.verdict == "convention":
        assert f"accept={report.accept!r}" in str(report)
        assert check(entry, accept=report.accept, profile="quick", seed=1).passed
    if report.cause:
        assert cause_is_true(entry, report), report


def test_the_collection_is_large_enough():
    verdicts = [entry.verdict for entry in ENTRIES]
    assert verdicts.count("fault") >= 80 and verdicts.count("pass") >= 50
