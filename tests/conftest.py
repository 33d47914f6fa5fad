import json
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import scratchnet
from scratchnet_conformance import Mismatch
from scratchnet_conformance.run import settings
from scratchnet_conformance.run.cli import main

pytest_plugins = ["pytester"]
ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked so")


def pytest_collection_modifyitems(config, items):
    for item in items if not config.getoption("thorough") else ():
        if item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.skip(reason="needs --thorough, as in `make test-all`"))


def each(items, every, always=()):
    """As parameters, of which all but one in `every` are thorough."""
    marks = ((), pytest.mark.thorough)
    return [
        pytest.param(item, marks=marks[bool(place % every) and item not in always])
        for place, item in enumerate(items)
    ]


@pytest.fixture(autouse=True)
def out_of_the_summary(monkeypatch):
    """The closing table is for the shipped suite, not for the faults that are planted here."""
    monkeypatch.setattr(settings.current, "listener", None)


@pytest.fixture(scope="session")
def mnist_folder():
    if not os.environ.get("SCRATCHNET_MNIST"):
        pytest.skip("set SCRATCHNET_MNIST to a folder with the full MNIST")
    return Path(os.environ["SCRATCHNET_MNIST"])


@pytest.fixture(scope="session")
def mnist(mnist_folder):
    return scratchnet.load_mnist(mnist_folder)


@pytest.fixture
def in_process(pytester, monkeypatch):
    """Runs pytest here, which spares the import of torch. Only the user's modules are dropped."""

    def restore(snapshot):
        for name, module in [*sys.modules.items()]:
            if str(pytester.path) in str(vars(module).get("__file__") if module else ""):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", restore)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a file may change within a second
    return lambda *words: pytester.runpytest_inprocess("--scratchnet-profile=quick", *words)


class Result:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["scratchnet", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    return run


def python(*words, cwd=None, env=None):
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
    )
    return Result(done.returncode, done.stdout, done.stderr)


def command(*words, before="", **keywords):
    """Runs a command in a process of its own, after the statements in `before`."""
    program = f"{before}\nfrom scratchnet_conformance.run.cli import main\nmain()"
    return python("-c", program, *words, **keywords)


def failure(check, *args, **keywords):
    with pytest.raises(Mismatch) as caught:
        check(*args, **keywords)
    return caught.value.report
