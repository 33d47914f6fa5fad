"""The examples in the docs run, and print what the docs show."""

import re
import shlex
import sys
import types

import numpy as np
import pytest

from scratchnet_conformance import Mismatch, check_op
from scratchnet_conformance.ops.rows import OPS
from scratchnet_conformance.run.live import CONVENTIONS
from tests.conftest import ROOT, command, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def having(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.name
    )


@having("python")
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    for block in blocks(page, "python"):
        if "# raises Mismatch" in block:
            with pytest.raises(Mismatch) as caught:
                exec(block, vars(script))
            text, shown = str(caught.value), page.read_text()
            if caught.value.report.bound == "probes":  # the last digits depend on the machine
                lines = [line for line in text.splitlines()[:-2] if "by probes" not in line]
                assert set(lines) <= set(shown.splitlines())
            else:
                assert text in shown
        else:
            exec(block, vars(script))


@having("console")
def test_commands(page, tmp_path):
    for session in "".join(blocks(page, "console")).split("$ scratchnet ")[1:]:
        words, *shown = session.splitlines()
        result = command(*shlex.split(words), cwd=tmp_path)
        assert result.status == 0, result.err
        assert set(shown) <= set(result.out.splitlines()), result.out


@pytest.mark.parametrize("name", ["lstm_cell", "transformer_block", "gpt", "lstm_language_model"])
def test_example_scripts(name):
    assert python(ROOT / "examples" / f"{name}.py").out.startswith("PASS")


def test_the_code_that_is_quoted_is_the_code_that_runs():
    files = [*ROOT.glob("scratchnet/**/*.py"), *ROOT.glob("reference/*/*.py")]
    source = re.sub(r"(?m)^ +", "", "".join(file.read_text() for file in files))
    quoted = "".join(blocks(ROOT / "docs" / "lessons.md", "py")).split("def ")[1:]
    assert len(quoted) == 6
    for function in quoted:
        assert re.sub(r"(?m)^ +", "", function).strip() in source


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(
            r"\]\((?!http)([^)#]+)[^)]*\)", re.sub(r"`[^`]*`", "", page.read_text())
        ):
            assert (page.parent / target).exists(), (page.name, target)


def test_every_op_and_convention_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*OPS, *CONVENTIONS) if not re.search(f"`{name}[`=]", text)] == []


def test_the_row_in_the_manual_is_all_that_an_op_takes(monkeypatch):
    exec("".join(blocks(ROOT / "docs" / "method.md", "python")), names := {})
    monkeypatch.setitem(OPS, "outer", names["outer"])

    def verdict(sign=1, order=1):
        def backward(g, cache):
            return sign * g @ cache[1][::order], sign * cache[0] @ g

        try:
            return check_op(lambda a, b: (sign * np.outer(a, b), (a, b)), backward, like="outer")
        except Mismatch as mismatch:
            return mismatch.report

    assert verdict().passed and verdict(sign=-1).accept == ["negated"]
    assert verdict(order=-1).cause.text == "b is reversed"


def test_the_pass_in_the_manual(capsys):
    page = ROOT / "docs" / "checking.md"
    exec(blocks(page, "python")[0], {})
    texts = capsys.readouterr().out, page.read_text()
    printed, shown = (re.sub(r"\d+ examples, .* visible", "", text) for text in texts)
    assert printed in shown
