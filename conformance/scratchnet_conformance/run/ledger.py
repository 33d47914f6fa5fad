"""The plugin's hooks for a run with a baseline. Under xdist its facts travel with the reports."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from ..baseline.owners import Test
from ..baseline.session import Baseline


class Ledger:
    def __init__(self, folder: Path, replaying: bool, is_worker: bool) -> None:
        self.baseline, self.is_worker = Baseline(folder, replaying), is_worker
        self.unused: list[str] = []
        self.notes: list[str] = []
        self.outcomes: set[str] = set()  # of the phases of the test that is running

    def _test(self, node: Any, module: str) -> Test:
        return Test.at(node.path, self.baseline.folder, module, node.nodeid.partition("::")[2])

    def _of_item(self, item: pytest.Item) -> Test:
        return self._test(item, getattr(getattr(item, "module", None), "__name__", item.path.stem))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: Any, items: list[pytest.Item]) -> None:
        out = [item for item in items if item.get_closest_marker("scratchnet_needs_torch")]
        out += self._newer([item for item in items if item not in out])
        if out:
            config.hook.pytest_deselected(items=out)
            items[:] = [item for item in items if item not in out]

    def _newer(self, items: list[pytest.Item]) -> Iterator[pytest.Item]:
        """The groups of tests that did not exist when the baseline was recorded."""
        groups: dict[str, list[pytest.Item]] = {}
        for item in items if self.baseline.replaying else ():
            if marker := item.get_closest_marker("scratchnet_newer"):
                groups.setdefault(marker.kwargs["name"], []).append(item)
        for name, group in groups.items():
            if not any(self.baseline.unused(self._of_item(item)) for item in group):
                self.notes.append(f"{name}: not checked, as the baseline is older. Record again.")
                yield from group

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[Any]:
        report: Any = yield
        if report.skipped and self.baseline.replaying:  # a whole file, as by importorskip
            report.scratchnet_unused = self.baseline.unused(
                self._test(collector, collector.path.stem)
            )
        return report  # type: ignore[no-any-return]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self.baseline.begin(self._of_item(item))
        self.outcomes = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Iterator[Any]:
        """A fixture that tests share has entries of its own, whichever of them comes first."""
        code = getattr(inspect.unwrap(fixturedef.func), "__code__", None)
        if fixturedef.scope == "function" or code is None:
            return (yield)
        name = f"fixture {fixturedef.func.__qualname__}[{request.param_index}]"
        own = Test.at(
            Path(code.co_filename), self.baseline.folder, fixturedef.func.__module__, name
        )
        with self.baseline.meanwhile(own):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Iterator[Any]:
        report: Any = yield
        report.scratchnet_notes = self.notes
        baseline, checked = self.baseline, self.baseline.checks_in_test
        expected_failure = hasattr(report, "wasxfail") and checked
        self.outcomes.add("passed" if expected_failure else report.outcome)
        if report.when == "teardown" and not baseline.replaying:
            report.scratchnet_added = baseline.hand_over() if baseline.added else ""
            report.scratchnet_finished = [*baseline.test] * (self.outcomes == {"passed"})
        elif report.when == "teardown" and "failed" not in self.outcomes:
            report.scratchnet_unused = baseline.unused(baseline.test)
        return report  # type: ignore[no-any-return]

    def pytest_collectreport(self, report: Any) -> None:
        keys = getattr(report, "scratchnet_unused", ())
        self.unused += [key for key in keys if key not in self.unused]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self.is_worker:
            return
        self.unused += getattr(report, "scratchnet_unused", ())
        self.notes = self.notes or getattr(report, "scratchnet_notes", [])
        if added := getattr(report, "scratchnet_added", ""):
            self.baseline.take_over(added)
        if finished := getattr(report, "scratchnet_finished", None):
            self.baseline.finished.append(Test(*finished))
