"""What a run writes replaces only its own kind, and says how far the run got."""

import json

import numpy as np
import pytest

from scratchnet import InputError
from scratchnet_conformance import check_op, check_optimizer, check_training
from tests.checker.baseline.test_entries import TESTS

BOTH = "--scratchnet-report=r.html", "--scratchnet-json=r.json"
HUGE = np.broadcast_to(0.0, (10**6, 10**6))


@pytest.mark.parametrize(
    "words",
    [
        "--scratchnet-report test_mine.py",
        "--scratchnet-json test_mine.py",
        "--scratchnet-json=r.html",
        "--scratchnet-report=r.json",
        "--scratchnet-report=new --scratchnet-json=./new",
        "--scratchnet-record=b --scratchnet-json=b/scratchnet-baseline.safetensors",
    ],
)
def test_another_file_is_not_overwritten(pytester, in_process, words):
    def files():
        return {path: path.read_bytes() for path in pytester.path.iterdir() if path.is_file()}

    pytester.makepyfile(test_mine=TESTS)
    assert [in_process(*BOTH).ret for _ in range(2)] == [0, 0]
    before, result = files(), in_process(*words.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR and files() == before
    result.stderr.re_match_lines([".*(not overwritten|give each its own name)"])


@pytest.mark.parametrize("command", ["verify", "compare"])
def test_commands_stop_with_status_2(cli, tmp_path, command):
    (page := tmp_path / "index.html").write_text("<!doctype html><title>mine</title>")
    result = cli(command, "xor", "--report", page)
    assert result.status == 2 and "not overwritten" in result.err and "mine" in page.read_text()


@pytest.mark.parametrize("stop", ["raise KeyboardInterrupt", "pytest.exit('enough', 0)"])
def test_an_interrupted_run_says_so(pytester, stop):
    pytester.makepyfile(test_mine=f"def test_a(): pass\ndef test_b(): import pytest; {stop}")
    pytester.runpytest_subprocess(*BOTH)
    assert "stopped early, after 1 of 2 tests" in (pytester.path / "r.html").read_text()
    assert not json.loads((pytester.path / "r.json").read_text())["passed"]


def test_only_what_a_check_raises_enters_the_summary(pytester, in_process):
    pytester.makepyfile(
        test_mine="class InputError(Exception): ...\ndef test_a(): raise InputError"
    )
    in_process().stdout.no_fnmatch_line("*= scratchnet =*")
    broken = "\ndef test_b(monkeypatch):\n    monkeypatch.delattr(checks, 'report_on')\n    check()"
    pytester.makepyfile(test_mine=f"from scratchnet_conformance import checks\n{TESTS}{broken}")
    in_process().stdout.fnmatch_lines(["FAULT  1 passed, 1 failed"])


@pytest.mark.parametrize(
    "call",
    [
        lambda: check_op(print, print, "tanh", example={"x": HUGE}),
        lambda: check_op(print, print, "tanh", example={"x": [[0.0]], "upstream": HUGE}),
        lambda: check_op(print, print, "tanh", example={"x": [[0.0] * 10**5] * 10**5}),
        lambda: check_op(print, print, "cross_entropy", options={"weight": HUGE}),
        lambda: check_optimizer(print, "SGD", example={"params": [np.ones(1), HUGE], "grads": []}),
        lambda: check_training(print, "xor", example={"steps": 10**8}),
    ],
)
def test_a_huge_example_is_refused_before_it_is_copied(call):
    with pytest.raises(InputError, match="limit"):
        call()
