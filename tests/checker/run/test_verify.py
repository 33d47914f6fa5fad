"""verify, compare and the plugin, from the outside."""

import json
import re
import shutil

import pytest
import torch

from scratchnet import optimizers
from tests.conftest import ROOT, command, python

PLANTED = (
    "from scratchnet import ops; ops.ACTIVATIONS['sigmoid'] = "
    "ops.Op(ops.sigmoid, lambda g, c: ops.sigmoid_backward(g, c) * 1.001)"
)


def test_a_built_wheel_verifies_in_a_hostile_folder(tmp_path):
    ignored = shutil.ignore_patterns(".*", "tests", "docs", "*.egg-info", "build", "mutants")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    install = (
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    )
    assert python("-m", "pip", *install).status == 0
    (folder := tmp_path / "work" / "reference").mkdir(parents=True)
    (folder / "__init__.py").write_text("raise SystemExit('the wrong reference')")
    for place in (tmp_path, folder.parent):
        (place / "conftest.py").write_text("raise SystemExit('the wrong conftest')")
        (place / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    env = {"PYTHONPATH": str(tmp_path / "site"), "PYTEST_ADDOPTS": "--nor-this"}
    where = python("-c", "import scratchnet as s; print(s.__file__)", cwd=folder.parent, env=env)
    assert str(tmp_path / "site") in where.out
    words = ("verify", "xor", "mnist", "--profile", "quick", "--json")
    facts = python(tmp_path / "site/bin/scratchnet", *words, cwd=folder.parent, env=env).json
    assert facts["passed"] and "sample" in facts["data"]
    assert [(row["name"], row["trajectory"]) for row in facts["rows"]] == [
        ("xor", "pass"),
        ("mnist", "pass"),
    ]


def test_a_failure_is_located_and_can_be_run_again():
    result = command("verify", "and", "--profile", "quick", "--dtype", "float64", before=PLANTED)
    assert result.status == 1
    assert "FAULT  and (float64): at step 1, grad 0.weight is wrong" in result.out
    assert re.search(r"and +pass +fault +pass", result.out)
    again = re.search(r"Run it again: scratchnet (.*)", result.out)[1]
    assert command(*again.split(), before=PLANTED).out == result.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_an_error():
    result = command("verify", "--device", "cuda")
    assert result.status == 2 and "no CUDA GPU" in result.err and "Traceback" not in result.err


def test_bad_data_stops_verify(tmp_path):
    result = command("verify", "--data", tmp_path)
    assert result.status == 2 and "no IDX files" in result.err


def test_markers_select_by_milestone_and_stage():
    chosen = "scratchnet_milestone(name='xor') and scratchnet_stage(name='gradients')"
    listed = python("-m", "pytest", "conformance", "--co", "-q", "-m", chosen, cwd=ROOT).out
    assert re.findall(r"::(.*)", listed) == [
        f"test_outputs_and_gradients[{dtype}-xor]" for dtype in ("float64", "float32")
    ]


def test_the_plugin_is_light_and_silent_in_other_projects(pytester):
    pytester.makepyfile(
        "import sys\ndef test_light():\n    assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= scratchnet =*")


def test_no_check_has_a_tolerance_of_its_own():
    sources = [path.read_text() for path in (ROOT / "conformance").rglob("*.py")]
    assert sources and not re.search(r"\b[ar]tol\b|allclose|isclose|assert_close", "".join(sources))


@pytest.mark.parametrize(
    "words",
    ["xor --epochs 500", "ball --optimizer adam --epochs 50", "and --rule perceptron", "valley"],
)
def test_compare_finds_only_rounding(cli, words):
    facts = cli("compare", *words.split(), "--json").json
    assert facts["passed"] and facts["explanation"].startswith("The gap is rounding")
    assert facts["predictions_differing"] == 0


def test_compare_does_not_call_a_wrong_update_rounding(cli, monkeypatch):
    def step(self, gradients, plain=optimizers.SGD.step):
        plain(self, [1.001 * g for g in gradients])

    monkeypatch.setattr(optimizers.SGD, "step", step)
    facts = cli("compare", "and", "--json").json
    assert facts["verdict"] == "fault" and "not rounding" in facts["explanation"]


def test_compare_is_undecided_once_a_run_is_not_finite(cli):
    result = cli("compare", "ball", "--lr", "1e300", "--epochs", "5", "--json")
    assert (result.status, result.json["verdict"]) == (1, "undecided")


@pytest.mark.thorough
def test_both_sides_reach_the_mnist_goal(cli, mnist_folder):
    facts = cli("compare", "mnist", "--data", mnist_folder, "--json").json
    assert facts["passed"], facts["explanation"]
    assert min(facts[side]["accuracy"] for side in ("numpy", "torch")) >= 0.981


@pytest.mark.thorough
def test_hypothesis_options_work_on_the_shipped_suite(tmp_path):
    def run(seed):
        words = ("--pyargs", "scratchnet_conformance.suite", "-k", "test_op and float64-tanh")
        own = (
            f"--hypothesis-seed={seed}",
            "--hypothesis-show-statistics",
            "--scratchnet-json=r.json",
        )
        out = python("-B", "-m", "pytest", "-p", "no:cacheprovider", *words, *own, cwd=tmp_path).out
        facts = json.loads((tmp_path / "r.json").read_text())
        assert (
            "80 passing" in out and "kind of numbers: saturation" in out and facts["seed"] == seed
        )
        return [[check["tensors"] for check in test["checks"]] for test in facts["tests"]]

    first, again, other = map(run, (1, 1, 2))
    assert first == again and all(a != b for a, b in zip(first, other, strict=True))
    assert [len(checks) for checks in first] == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["r.json"]
