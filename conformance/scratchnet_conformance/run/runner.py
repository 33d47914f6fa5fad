"""Runs the shipped suite through pytest, untouched by whatever lies in the working folder."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from scratchnet.plumbing.errors import InputError
from scratchnet.runs.training import Progress

SUITE = Path(__file__).parent.with_name("suite")


class _Watcher:
    def __init__(self, milestones: Sequence[str], progress: Progress) -> None:
        self.milestones, self.progress = milestones, progress
        self.done = self.total = 0
        self.collector: Any = None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        def wanted(item: pytest.Item) -> bool:
            marker = item.get_closest_marker("scratchnet_milestone")
            return not self.milestones or (
                marker is not None and marker.kwargs["name"] in self.milestones
            )

        items[:] = filter(wanted, items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.total = len(session.items)
        self.collector = session.config.pluginmanager.get_plugin("scratchnet-collector")

    def pytest_runtest_logfinish(self) -> None:
        self.done += 1
        self.progress(self.done, self.total)

    def pytest_exception_interact(self, call: Any) -> None:
        # A full GPU or a stale baseline would fail test after test in the same way.
        if call.excinfo.errisinstance(InputError) and "out of memory" in str(call.excinfo.value):
            pytest.exit(str(call.excinfo.value), pytest.ExitCode.USAGE_ERROR)


def run_suite(
    milestones: Sequence[str], progress: Progress, **options: Any
) -> tuple[dict[str, Any], list[str]]:
    """The result, and any messages. `options` are the plugin's, without their prefix."""
    arguments = [str(SUITE), "-c", str(SUITE / "suite.ini"), f"--confcutdir={SUITE}"]
    arguments += ["-p", "scratchnet_conformance.run.plugin", "-p", "no:cacheprovider"]
    arguments += [] if options.get("replay") else ["-p", "hypothesispytest"]
    arguments += [f"--scratchnet-{k}={v}" for k, v in options.items() if v is not None]
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    watcher, output = _Watcher(milestones, progress), io.StringIO()
    with (
        mock.patch.dict(os.environ, alone),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        status = pytest.main(arguments, plugins=[watcher])
    text = output.getvalue().strip()
    if status == pytest.ExitCode.INTERRUPTED and "KeyboardInterrupt" in text:
        raise KeyboardInterrupt
    if status == pytest.ExitCode.USAGE_ERROR:
        marks = ("ERROR: ", "error: ", "Exit: ")
        said = [line.partition(m)[2] for line in text.splitlines() for m in marks if m in line]
        raise InputError(said[-1].strip("! ") if said else text)
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise InputError(f"the suite could not run:\n{text}")
    return watcher.collector.result, watcher.collector.messages
