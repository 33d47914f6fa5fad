"""Each sample gets its verdict and its pinned cause. benchmarks/collection.py runs more seeds."""

import subprocess

import pytest

from tests.collection.registry import CAUSES, cause_is_true, check, load, pinned
from tests.conftest import each

ENTRIES, PINNED = load(), pinned()
# Each kind of cause in each family, so that no way of finding one can be lost in a quick run.
ONE_OF_EACH = {
    (entry.name.partition(".")[0], min(PINNED[entry.name])): entry
    for entry in ENTRIES
    if entry.name in PINNED
}


@pytest.mark.parametrize(
    "entry", each(ENTRIES, 128, [*ONE_OF_EACH.values()]), ids=lambda entry: entry.name
)
def test_verdict_and_cause(entry):
    report = check(entry)
    assert report.verdict == entry.verdict, report
    if report.verdict == "convention":
        assert f"accept={report.accept!r}" in str(report)
        assert check(entry, accept=report.accept, profile="quick", seed=1).passed
    if report.cause:
        assert cause_is_true(entry, report), report
        assert entry.name in PINNED, f"add to {CAUSES.name}: {entry.name} {report.cause.kind}"
    if entry.name in PINNED:
        assert report.cause and report.cause.kind in PINNED[entry.name], report


def test_the_pinned_causes_only_grow():
    def git(*words):
        return subprocess.run(["git", *words], cwd=CAUSES.parent, capture_output=True, text=True)

    assert PINNED.keys() <= {entry.name for entry in ENTRIES}
    if not (commits := git("log", "--format=%H", "--", CAUSES.name).stdout.split()):
        pytest.skip("needs the git history")
    for commit in commits:
        assert pinned(git("show", f"{commit}:./{CAUSES.name}").stdout).keys() <= PINNED.keys()


def test_the_collection_is_large_enough():
    verdicts = [entry.verdict for entry in ENTRIES]
    assert verdicts.count("fault") >= 80 and verdicts.count("pass") >= 50
