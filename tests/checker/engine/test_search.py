"""How Hypothesis drives a check."""

import time
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from scratchnet import ops, prepare
from scratchnet_conformance import check_op, check_optimizer, check_training, elementwise
from scratchnet_conformance.core.profile import PROFILES
from scratchnet_conformance.engine import search
from scratchnet_conformance.explain.snippets import show
from scratchnet_conformance.suite.wiring import as_loop
from tests.checker.samples import sgd
from tests.conftest import failure, python
from tests.torch_as_candidate import of_row


def test_one_seed_gives_one_result():
    first, again, other = (check_op(*ops.LINEAR, like="linear", seed=s).tensors for s in (5, 5, 6))
    assert first == again != other


def rare_fault(x):
    """Wrong at one shape, which no explicit example has."""
    y, cache = ops.tanh(x)
    return y * (1 + (x.shape == (7, 2))), cache


def test_hypothesis_finds_and_shrinks_what_no_explicit_example_holds():
    report = failure(check_op, rare_fault, ops.tanh_backward, like="tanh")
    assert report.example["x"] == show(np.ones((7, 2)))


@pytest.mark.parametrize("name", ["xor", "conv2d", "SGD"])
def test_hypothesis_draws_under_the_quick_profile_too(name, monkeypatch):
    drawn, salted = [], search._salted
    monkeypatch.setattr(search, "_salted", lambda chosen: drawn.append(chosen) or salted(chosen))
    if name == "xor":
        check_training(as_loop(prepare(name)), like=name, profile="quick")
    elif name == "SGD":
        check_optimizer(sgd, like=name, profile="quick")
    else:
        check_op(*of_row(name), like=name, profile="quick")
    assert len(drawn) >= 2


PROGRAM = """
import hashlib, sys
import numpy as np
{imports}
from scratchnet_conformance import Mismatch, check_op, elementwise
seen = hashlib.md5()
def tanh(x):
    seen.update(x.tobytes())
    return np.tanh(x)
check_op(*elementwise(tanh, lambda y: 1 - y * y, of="output"), like="tanh")
print(seen.hexdigest())
"""


def test_local_modules_change_no_example_and_no_file_is_left(tmp_path):
    (tmp_path / "numbers_of_mine.py").write_text(f"N = {[*range(100, 900, 7), 123.25, 17.5]}")
    first, second = (
        python("-B", "-c", PROGRAM.format(imports=imports), cwd=tmp_path).out
        for imports in ("", "import numbers_of_mine")
    )
    assert first == second != ""
    assert [path.name for path in tmp_path.iterdir()] == ["numbers_of_mine.py"]


def test_the_deep_profile_keeps_a_failure_until_it_is_mended(monkeypatch):
    database, armed = InMemoryExampleDatabase(), [True]
    monkeypatch.setattr(search, "database", lambda: database)

    def forward(x):
        return rare_fault(x) if armed else ops.tanh(x)

    failure(check_op, forward, ops.tanh_backward, like="tanh")
    assert not any(database.data.values())
    failure(check_op, forward, ops.tanh_backward, like="tanh", profile="deep", seed=1)
    assert sum(map(len, database.data.values())) == 1
    # With nothing drawn but Hypothesis's simplest example, only the database can bring it back.
    monkeypatch.setitem(PROFILES, "deep", replace(PROFILES["deep"], op_examples=1))
    failure(check_op, forward, ops.tanh_backward, like="tanh", profile="deep", seed=2)
    armed.clear()
    check_op(forward, ops.tanh_backward, like="tanh", profile="deep", seed=3)
    assert not any(database.data.values())


@hypothesis.settings(hypothesis.settings.get_profile("default"), max_examples=3, database=None)
@hypothesis.given(st.sampled_from([0.1, 0.2, 0.3]))
def test_a_check_runs_inside_the_callers_given_test(slope):
    """Under Hypothesis's default deadline, which is shorter than this check."""

    def slowly(x):
        time.sleep(0.001)
        return np.where(x > 0, x, slope * x)

    pair = elementwise(slowly, lambda x: np.where(x > 0, 1, slope))
    assert check_op(*pair, like="leaky_relu", options={"negative_slope": slope}).examples > 100
