"""Recording torch's answers and replaying them, for the shipped suite and for users' tests."""

import json
import shutil

import pytest

from scratchnet.plumbing.storage import encode
from scratchnet_conformance.baseline.store import FILE_NAME
from tests.conftest import ROOT, command

STORED = ROOT / "tests" / "stored" / "baseline-v1"
NO_TORCH = "import sys; sys.modules.update(torch=None, hypothesis=None, matplotlib=None)"
USER_TESTS = """
import os
import numpy as np
from scratchnet_conformance import check_op, check_optimizer, elementwise

SLIP = float(os.environ.get("SLIP", 1))

def test_tanh():
    check_op(*elementwise(np.tanh, lambda y: SLIP * (1 - y * y), of="output"), like="tanh")

def test_relu_with_another_subgradient():
    check_op(*elementwise(lambda x: np.maximum(x, 0), lambda x: x >= 0), like="relu")

def test_sgd():
    def make(params, lr):
        return lambda grads: [np.subtract(p, lr * g, out=p) for p, g in zip(params, grads)]

    check_optimizer(make, like="SGD", lr=float(os.environ.get("RATE", 0.1)))
"""


@pytest.fixture
def project(pytester, in_process):
    pytester.makepyfile(test_mine=USER_TESTS)

    def run(*words):
        return pytester.runpytest_subprocess("--scratchnet-profile=quick", *words)

    in_process("--scratchnet-record=base").assert_outcomes(passed=3)
    return run, pytester.path / "base" / FILE_NAME


@pytest.mark.parametrize(
    "env", [{}, {"OPENBLAS_CORETYPE": "Nehalem", "OPENBLAS_NUM_THREADS": "1"}], ids=["own", "other"]
)
def test_the_stored_baseline_replays_without_torch_on_any_blas_kernel(env):
    result = command("replay", STORED, "--json", before=NO_TORCH, env=env)
    assert result.status == 0 and result.json["counts"]["passed"] > 70


@pytest.mark.parametrize("name", ["baseline-v2", "baseline-v3"])
def test_the_stored_baselines_of_later_versions_replay(name):
    result = command("replay", STORED.with_name(name), "--json", before=NO_TORCH)
    assert result.status == 0 and result.json["counts"]["passed"] > 70
    assert "mnist-conv" not in [row["name"] for row in result.json["rows"]]
    assert "mnist-conv and its ops: not checked" in "".join(result.json["notes"])


@pytest.mark.thorough
def test_recording_twice_gives_the_same_small_file(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "notes.txt").write_text("mine")
    assert [command("record", tmp_path / name).status for name in "ab"] == [0, 0]
    first, second = ((tmp_path / name / FILE_NAME).read_bytes() for name in "ab")
    assert first == second and len(first) < 5_000_000
    assert (tmp_path / "b" / "notes.txt").read_text() == "mine"
    facts = command("replay", tmp_path / "a", "--json", before=NO_TORCH).json
    assert facts["passed"] and "mnist-conv" in [row["name"] for row in facts["rows"]]
    planted = (
        "import scratchnet.convolution as m; m.FLATTEN = m.Op(m.flatten, "
        "lambda *a: m.flatten_backward(*a) * (1 + 1e-6))"
    )
    assert "FAULT  mnist-conv" in command("replay", tmp_path / "a", before=planted).out


@pytest.mark.parametrize("where", ["ops.linear", "optimizers.cosine_decay"])
def test_replay_catches_a_small_regression(where):
    planted = {
        "ops.linear": "import scratchnet.ops as m; m.LINEAR = m.Op(m.linear, "
        "lambda *a: ((found := m.linear_backward(*a))[0] * (1 + 1e-9), *found[1:]))",
        "optimizers.cosine_decay": "import scratchnet.lesson as m; "
        "m.cosine_decay = lambda rate, *_: rate",
    }
    result = command("replay", STORED, before=f"{NO_TORCH}; {planted[where]}")
    assert result.status == 1 and "FAULT  mnist (float64): at step" in result.out


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "no baseline at"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut off"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100] + b"\1" * 100), "is damaged"),
        (lambda path: path.write_bytes(encode({}, "baseline", 9)), "format version 9"),
    ],
)
def test_an_unusable_baseline_fails_by_name(tmp_path, damage, cause):
    damage(shutil.copytree(STORED, tmp_path / "base") / FILE_NAME)
    result = command("replay", tmp_path / "base")
    assert result.status == 2 and cause in result.err and FILE_NAME in result.err


def test_users_tests_replay_unchanged_and_without_torch(project, pytester):
    pytester.makeconftest(NO_TORCH.replace("hypothesis=None, ", ""))
    project[0]("--scratchnet-replay=base").assert_outcomes(passed=3)


def test_a_fault_is_neither_replayed_nor_recorded(project, monkeypatch, in_process):
    run, path = in_process, project[1]
    before = path.read_bytes()
    monkeypatch.setenv("SLIP", "2")
    run("--scratchnet-replay=base").stdout.fnmatch_lines(["*Your code moved*", "*2.0 times*"])
    run("--scratchnet-record=base").stdout.fnmatch_lines(["Nothing was recorded*"])
    assert path.read_bytes() == before


def test_a_failure_says_when_torch_moved(project, pytester, monkeypatch):
    monkeypatch.setenv("SLIP", "2")
    pytester.makeconftest(
        "import torch; tanh = torch.Tensor.tanh\n"
        "torch.Tensor.tanh = lambda x: 2 * tanh(x) - tanh(x).detach()"
    )
    project[0]("--scratchnet-replay=base").stdout.fnmatch_lines(["*The torch side moved*"])


def test_stale_and_missing_entries_fail_by_name(project, pytester, monkeypatch):
    monkeypatch.setenv("RATE", "0.2")
    pytester.makepyfile(test_mine=USER_TESTS.replace("test_tanh", "test_new"))
    result = project[0]("--scratchnet-replay=base")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*no entry for ../test_mine.py::test_new*",
            "*test_sgd #1, from torch *, is stale*",
            "FAULT *",
        ]
    )


def test_a_check_that_is_expected_to_fail_replays(project, pytester, in_process):
    pytester.makepyfile(
        test_mine=USER_TESTS + "\ndef test_caught():\n    import pytest\n"
        "    pytest.raises(AssertionError, check_op, *elementwise(np.tanh, np.cos), like='tanh')"
    )
    for mode in ("record", "replay"):
        in_process(f"--scratchnet-{mode}=base").assert_outcomes(passed=4)
    assert "other tests' answers" in command("replay", "base").err


def test_recording_some_tests_keeps_the_others(project, in_process):
    run, path = in_process, project[1]
    before = path.read_bytes()
    run("--scratchnet-record=base", "-k", "tanh").assert_outcomes(passed=1)
    assert path.read_bytes() == before


def test_summary_report_and_recording_work_under_xdist(project, pytester):
    run, path = project
    outputs = "--scratchnet-report=r.html", "--scratchnet-json=r.json", "--junitxml=r.xml"
    result = run("-n2", "--scratchnet-record=other", *outputs)
    result.stdout.fnmatch_lines(["*= scratchnet =*", "tanh *pass *pass*", "PASS  3 passed"])
    assert (pytester.path / "other" / FILE_NAME).read_bytes() == path.read_bytes()
    facts = json.loads((pytester.path / "r.json").read_text())
    assert [row["name"] for row in facts["rows"]] == ["relu", "SGD", "tanh"]
    assert "test_tanh" in (pytester.path / "r.html").read_text()
    assert 'name="scratchnet.1.verdict" value="pass"' in (pytester.path / "r.xml").read_text()
