"""The pytest plugin. It loads in every run of the environment, so it imports nothing heavy."""

import json
import traceback
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from ..core.precision import PRECISIONS
from ..core.profile import PROFILES
from . import settings

PUBLIC = ("scratchnet_conformance.checks", "scratchnet_conformance.adapters")
MARKERS = {
    "scratchnet_milestone(name=...)": "the milestone that a test checks",
    "scratchnet_stage(name=...)": "ops, optimizers, networks, gradients, trajectory or data",
    "scratchnet_newer(name=...)": "left out of a replay if no test of that name has an entry",
    "scratchnet_needs_torch": "left out when a baseline is recorded or replayed",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("scratchnet", "checking NumPy code against torch")

    def option(name: str, text: str, **more: Any) -> None:
        group.addoption(f"--scratchnet-{name}", help=text, **more)

    option("device", "where torch runs: cpu (default), cuda or cuda:N", default="cpu")
    option("dtype", "for checks that name none; the suite runs only this", choices=[*PRECISIONS])
    option("profile", "how hard to look (default ci)", choices=[*PROFILES], default="ci")
    option("seed", "default 0, or a fresh one for the deep profile", type=int)
    option("data", "the full MNIST, for the shipped suite", metavar="PATH")
    option("report", "write an HTML page", metavar="FILE", type=Path)
    option("json", "write the same facts as JSON", metavar="FILE", type=Path)
    option("record", "store torch's answers", metavar="DIR", type=Path)
    option("replay", "check against stored answers, without torch", metavar="DIR", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    for marker, text in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {text}")
    config.pluginmanager.register(Collector(config), "scratchnet-collector")


def _marked(item: pytest.Item, name: str) -> str | None:
    marker = item.get_closest_marker(f"scratchnet_{name}")
    return marker.kwargs.get("name") if marker else None


def _is_given(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "obj", None), "is_hypothesis_test")


def _raised_in_a_check(excinfo: Any) -> bool:
    frames = traceback.walk_tb(excinfo.tb) if excinfo else ()
    return any(str(frame.f_globals.get("__name__")).startswith(PUBLIC) for frame, _ in frames)


class Collector:
    """Gathers each check's report. Under xdist they travel to the controller with their test."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, config.option
        self.is_worker = hasattr(config, "workerinput")
        self.pending: list[Any] = []  # the reports of the test that is running
        self.tests: list[dict[str, Any]] = []
        self.result: dict[str, Any] | None = None
        self.messages: list[str] = []
        self.ended = 0  # tests of any kind
        self.ledger: Any = None
        self.outer = settings.current
        self.settings = settings.current = self._settings()

    def _settings(self) -> settings.Settings:
        options, seed = self.options, self.options.scratchnet_seed
        if seed is None and (text := getattr(options, "hypothesis_seed", None)):
            seed = int(text) if text.isdigit() else zlib.crc32(text.encode())
        if self.is_worker:
            seed = self.config.workerinput["scratchnet_seed"]  # type: ignore[attr-defined]
        chosen = settings.Settings(
            options.scratchnet_profile,
            PROFILES[options.scratchnet_profile].seed(seed),
            options.scratchnet_device,
            options.scratchnet_dtype,
            listener=self.pending.append,
        )
        paths = [
            getattr(options, f"scratchnet_{k}") for k in ("report", "json", "record", "replay")
        ]
        if any(paths) or chosen.device != "cpu" or chosen.seed != 0:
            from scratchnet.plumbing.errors import InputError

            try:
                self._prepare(chosen, *(path and path.absolute() for path in paths))
            except InputError as error:
                raise pytest.UsageError(str(error)) from None
        return chosen

    def _prepare(self, chosen: settings.Settings, page: Path, facts: Path, *folders: Path) -> None:
        """Refuses bad options before any test runs."""
        from scratchnet.plumbing.errors import require
        from scratchnet.plumbing.files import require_distinct

        from .outputs import FACTS, PAGE

        record, replay = folders
        require((chosen.seed or 0) >= 0, f"the seed must be 0 or more, not {chosen.seed}")
        require(not (record and replay), "record a baseline or replay one, not both at once")
        for output, path in ((PAGE, page), (FACTS, facts)):
            if path:
                output.require_room(path)
        if record or replay:
            from .ledger import Ledger

            self.ledger = Ledger(record or replay, not record, self.is_worker)
            self.config.pluginmanager.register(self.ledger)
            chosen.baseline = self.ledger.baseline
        junit = getattr(self.options, "xmlpath", None)
        files = {
            "the report": page,
            "the JSON result": facts,
            "the JUnit XML": junit and Path(junit),
        }
        require_distinct(
            files | {"the baseline": chosen.baseline.path if chosen.baseline else None}
        )
        if chosen.device != "cpu" and not replay:
            from ..oracle.device import resolve

            resolve(chosen.device)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["scratchnet_seed"] = self.settings.seed

    def pytest_unconfigure(self) -> None:
        settings.current = self.outer

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        drawing = [item for item in items if _is_given(item)]
        quiet: Any = nullcontext
        if drawing and all(_marked(item, "stage") for item in drawing):
            from ..engine.internals import without_local_constants as quiet
        with quiet():
            yield

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Iterator[Any]:
        report: Any = yield
        reports = self.pending[:]
        self.pending.clear()
        if reports and _is_given(item):
            from ..engine.verdict import folded

            # The last is of the example that Hypothesis shrank.
            reports = folded(reports) + [r for r in reports[-1:] if report.failed and not r.passed]
        checks = [own.as_dict() for own in reports]
        for number, check in enumerate(checks, 1):
            for key in ("subject", "dtype", "verdict", "examples", "used", "resolution", "seed"):
                item.user_properties.append((f"scratchnet.{number}.{key}", check[key]))
            for key in ("covered", "limits", "notes"):
                item.user_properties += [(f"scratchnet.{number}.{key}", t) for t in check[key]]
        stage = _marked(item, "stage")
        refused = report.failed and _raised_in_a_check(call.excinfo)
        if checks or refused or (stage and (report.when == "call" or not report.passed)):
            test = {"id": item.nodeid, "outcome": report.outcome, "checks": checks}
            test |= {"milestone": _marked(item, "milestone"), "stage": stage}
            explained = any(check["verdict"] != "pass" for check in checks)
            test["error"] = call.excinfo.exconly() if call.excinfo and not explained else ""
            report.scratchnet_test = json.dumps(test)
        return report  # type: ignore[no-any-return]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self.is_worker:
            return
        if test := getattr(report, "scratchnet_test", None):
            self.tests.append(json.loads(test))
        self.ended += report.when == "teardown"

    def _stopped(self, session: pytest.Session, status: int) -> str:
        ran = self.ended >= session.testscollected
        if ran and status not in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            return ""
        return f"the run stopped early, after {self.ended} of {session.testscollected} tests"

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        page, facts = self.options.scratchnet_report, self.options.scratchnet_json
        if self.is_worker or not (self.tests or page or facts or self.ledger):
            return
        if self.options.collectonly or (
            exitstatus == pytest.ExitCode.USAGE_ERROR and not self.ended
        ):
            return  # nothing was tried, so the old files stay
        from scratchnet.plumbing.errors import InputError

        from .outputs import FACTS
        from .summary import summarise

        stopped, unused = self._stopped(session, exitstatus), self.ledger and self.ledger.unused
        self.result = summarise(self.tests, self.settings, stopped, unused or [])
        self.result["notes"] += self.ledger.notes if self.ledger else []
        if (unused or (stopped and self.ledger)) and exitstatus in (
            pytest.ExitCode.OK,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        folder, baseline = self.config.invocation_params.dir, self.settings.baseline
        try:
            if baseline and not baseline.replaying:
                whole = exitstatus == pytest.ExitCode.OK and not stopped
                self.messages.append(baseline.save() if whole else baseline.left_alone())
            if facts:
                FACTS.write(folder / facts, json.dumps(self.result, indent=1).encode())
            if page:
                from .views.page import write_page

                write_page(folder / page, self.result)
        except InputError as error:
            self.messages.append(f"error: {error}")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.result:
            from .views.terminal import as_text

            terminalreporter.section("scratchnet")
            for line in [*as_text(self.result).splitlines(), *self.messages]:
                terminalreporter.write_line(line)
