"""Entries are neither lost, nor left unused in silence, nor damaged unnoticed."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scratchnet import InputError
from scratchnet_conformance.baseline import store
from scratchnet_conformance.baseline.session import Baseline

TESTS = """
import os
import numpy as np
import pytest
from scratchnet_conformance import check_op

def check(x=1.0):
    pair = lambda x: (np.tanh(x), x), lambda g, x: g / np.cosh(x) ** 2
    check_op(*pair, like="tanh", example={"x": [[x]]})

if os.environ.get("HOW") == "file":
    pytest.skip(allow_module_level=True)

def test_two():
    check()
    if os.environ.get("HOW") == "skip":
        pytest.skip()
    if os.environ.get("HOW") != "return":
        check()
"""
FAILING = """
import pytest
from scratchnet_conformance import check_op

@pytest.mark.xfail(strict=True)
def test_known_fault():
    def backward(g, x):
        return g * (x > 0) * (x.shape[-1] != 63)  # a length that no baseline stores otherwise

    check_op(lambda x: (x * (x > 0), x), backward, like="relu", profile="ci")
"""
RECORD, REPLAY = "--scratchnet-record=base", "--scratchnet-replay=base"


@pytest.fixture
def recorded(pytester, in_process):
    pytester.makepyfile(test_mine=TESTS)
    in_process(RECORD).assert_outcomes(passed=1)
    return pytester.path / "base" / store.FILE_NAME


@pytest.mark.parametrize("how", ["skip", "file", "return"])
def test_an_unused_entry_is_reported_and_only_a_whole_test_drops_it(
    recorded, in_process, monkeypatch, how
):
    monkeypatch.setenv("HOW", how)
    result = in_process(REPLAY)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*test_two #2: this entry * was not used*", "UNDECIDED *unused"])
    in_process(RECORD)
    assert len(store.read(recorded)) == (1 if how == "return" else 2)


@pytest.mark.thorough
def test_unused_entries_are_reported_under_xdist(recorded, pytester, monkeypatch):
    for how, count in (("skip", 1), ("file", 2)):
        monkeypatch.setenv("HOW", how)
        result = pytester.runpytest_subprocess("-n2", REPLAY)
        assert result.ret == 1
        result.stdout.fnmatch_lines([f"UNDECIDED *; {count} of the baseline's entries unused"])


def test_xfail_hides_no_stale_entry(recorded, pytester, in_process):
    changed = TESTS.replace("x=1.0", "x=2.0").replace("def test_", "@pytest.mark.xfail\ndef test_")
    pytester.makepyfile(test_mine=changed)
    assert in_process(REPLAY).ret == 1


def test_a_check_that_fails_while_recording_fails_in_replay(pytester, in_process):
    pytester.makepyfile(test_mine=FAILING)
    in_process(RECORD).assert_outcomes(xfailed=1)
    in_process(REPLAY, "--runxfail").stdout.fnmatch_lines(["*FAULT  relu*grad x is wrong"])
    pytester.makepyfile(test_mine=FAILING.replace("63", "0"))
    in_process(REPLAY, "--runxfail").assert_outcomes(passed=1)


def test_files_of_one_name_keep_their_entries_wherever_they_move(pytester, in_process):
    for folder, x in (("a", "x=1.0"), ("b", "x=2.0")):
        pytester.makepyfile(**{f"old/{folder}/test_ops": TESTS.replace("x=1.0", x)})
        in_process(RECORD, f"old/{folder}").assert_outcomes(passed=1)
    for top in ("old", "new"):
        shutil.move(pytester.path / "old", pytester.path / top)
        assert [in_process(REPLAY, f"{top}/{folder}").ret for folder in "ab"] == [0, 0]
    in_process(RECORD, "new/a")
    owners = {
        key.partition("::")[0] for key in store.read(pytester.path / "base" / store.FILE_NAME)
    }
    assert owners == {"../new/a/test_ops.py", "../old/b/test_ops.py"}


def test_a_shared_fixture_replays_for_any_of_its_tests(pytester, in_process):
    shared = "\n@pytest.fixture(scope='module', autouse=True)\ndef shared():\n    check(3.0)"
    pytester.makepyfile(test_mine=f"{TESTS}{shared}\ndef test_last():\n    check()")
    in_process(RECORD).assert_outcomes(passed=2)
    assert [in_process(REPLAY, "-k", name).ret for name in ("two", "last")] == [0, 0]


def test_recordings_at_once(recorded, monkeypatch):
    def slowly(path, entries, write=store.write):
        time.sleep(0.05)  # between reading the old entries and writing them back
        return write(path, entries)

    def record(name):
        baseline = Baseline(recorded.parent, replaying=False)
        baseline.entries[f"{name}.py::test #1"] = entry
        baseline.save()

    entry = next(iter(store.read(recorded).values()))
    monkeypatch.setattr(store, "write", slowly)
    list(ThreadPoolExecutor(4).map(record, "abcd"))
    assert len(store.read(recorded)) == 6 and [*recorded.parent.iterdir()] == [recorded]


def test_a_flipped_bit_in_the_header_is_refused_or_changes_nothing(recorded):
    content, whole, refused = recorded.read_bytes(), store.read(recorded), 0
    for bit in range(8 * (8 + int.from_bytes(content[:8], "little"))):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        recorded.write_bytes(damaged)
        try:
            np.testing.assert_equal(store.read(recorded), whole)
        except InputError:
            refused += 1
    assert refused > 0.99 * bit
