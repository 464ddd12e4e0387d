"""Runs tests under a guard. pytest always loads this, so it imports nothing more until it is on."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

import torchsan

if TYPE_CHECKING:
    from torchsan.api.guard import guard
    from torchsan.findings import Finding, Report

F = TypeVar("F", bound=Callable[..., object])

FIXTURE = "torchsan_run"
OPTIONS = {
    "--torchsan": ({}, "check each test with torchsan: an error finding fails its test"),
    "--torchsan=full": ({"level": "full"}, "the same, at level full"),
    "--torchsan=watch": ({"level": "watch"}, "the same, at level watch"),
}
"""Three flags, as an optional value would swallow the path in `pytest --torchsan tests`."""

_FITS = hasattr(pytest, "StashKey") and "wrapper" in inspect.signature(pytest.hookimpl).parameters
_UNFIT = "torchsan needs pytest 7 and pluggy 1.2, or later ones"
_key: Any = getattr(pytest, "StashKey", object)
_GUARD: pytest.StashKey[guard] = _key()
_ALARMS: pytest.StashKey[list[Finding]] = _key()
_REPORT: pytest.StashKey[Report] = _key()


def _hook(**options: Any) -> Callable[[F], F | None]:
    """With an older pytest or pluggy there is no such hook, so that unchecked tests still run."""
    return pytest.hookimpl(**options) if _FITS else lambda function: None


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchsan")
    for flag, (settings, words) in OPTIONS.items():
        group.addoption(flag, dest="torchsan", action="store_const", const=settings, help=words)
    group.addoption(
        "--torchsan-strict", action="store_true", help="the same, and a warning fails its test too"
    )
    group.addoption(
        "--torchsan-report",
        action="append",
        default=[],
        metavar="FILE",
        help="the same, and write the findings as .json, .md, .html or .sarif; may be repeated",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "torchsan(on=True, **options): check this test, with the options of `torchsan.guard`; "
        "`torchsan(False)` leaves it unchecked",
    )
    # Under xdist the workers send their findings to the first process.
    if (files := config.getoption("torchsan_report")) and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Reports([Path(file).absolute() for file in files]))


class _Reports:
    """Gathers the findings of all tests, and writes them at the end."""

    def __init__(self, paths: list[Path]) -> None:
        from torchsan.render import formats

        self._paths = paths
        self._stored: list[str] = []
        for path in paths:
            try:
                formats.check_writable(path)
            except ValueError as error:
                raise pytest.UsageError(f"torchsan: {error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if stored := getattr(report, "torchsan_report", None):
            self._stored.append(stored)

    def pytest_sessionfinish(self) -> None:
        from torchsan.findings import Report
        from torchsan.process.shared_report import joined
        from torchsan.render import formats

        report = joined([*map(Report.from_json, self._stored)] or [Report()])
        for path in self._paths:
            try:
                formats.write_report(report, path)
            except OSError as error:
                words = f"torchsan: cannot write the report {path}: {error.strerror}"
                pytest.exit(words, pytest.ExitCode.USAGE_ERROR)


def pytest_collection_finish(session: pytest.Session) -> None:
    if not _FITS and any(map(_guard_for, session.items)):
        raise pytest.UsageError(_UNFIT)


@pytest.fixture(name=FIXTURE)
def torchsan_run(request: pytest.FixtureRequest) -> guard:
    """Checks the test, and gives its guard, whose `findings` are those so far."""
    if _GUARD not in request.node.stash:
        pytest.fail(f"`{FIXTURE}` must be an argument of a test that is checked", pytrace=False)
    return request.node.stash[_GUARD]


def _guard_for(item: pytest.Item) -> guard | None:
    everywhere = item.config.getoption("torchsan")
    if item.config.getoption("torchsan_strict"):
        everywhere = {**(everywhere or {}), "strict": True}
    if item.config.getoption("torchsan_report"):
        everywhere = everywhere or {}
    marker = item.get_closest_marker("torchsan")
    if marker is None:
        is_on = everywhere is not None or FIXTURE in getattr(item, "fixturenames", ())
        return torchsan.guard(**everywhere or {}) if is_on else None
    options = {**(everywhere or {}), **marker.kwargs}
    on = marker.args[0] if marker.args else options.pop("on", True)
    if not isinstance(on, bool):
        raise TypeError(f"the torchsan marker takes True or False first, not {on!r}; try `level=`")
    return torchsan.guard(**options) if on else None


@_hook(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None]:
    """Fixtures run under the test's guard, so that a value's origin may lie in one."""
    __tracebackhide__ = True
    try:
        run = _guard_for(item)
    except (TypeError, ValueError) as error:
        yield
        raise pytest.fail.Exception(f"torchsan: {error}", pytrace=False) from None
    if run is not None:
        item.stash[_GUARD] = run.__enter__()
    try:
        yield
    except BaseException as ending:
        _leave(item, ending)
        raise


@_hook(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    try:
        yield
    except BaseException as ending:
        _leave(item, ending)
        raise
    _leave(item, None)


@_hook(tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    _leave(item, None)  # With `--setup-only` there was no call.


def _leave(item: pytest.Item, ending: BaseException | None) -> None:
    __tracebackhide__ = True
    if (run := item.stash.get(_GUARD, None)) is None:
        return
    del item.stash[_GUARD]
    try:
        run.__exit__(type(ending), ending, ending.__traceback__ if ending else None)
    finally:
        alarms = [finding for finding in run.findings if finding.severity != "note"]
        item.stash[_ALARMS] = alarms
        if item.config.getoption("torchsan_report"):
            item.stash[_REPORT] = run._report()
    if ending is None and (failures := run._failures()):
        pytest.fail(_text(failures[0]), pytrace=False)  # Under `keep_going`.


def _text(finding: Finding) -> str:
    from torchsan.render import terminal

    return terminal.finding_text(finding).plain


@_hook(specname="pytest_runtest_makereport")
def pytest_runtest_makereport_unittest(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """`unittest` catches a test's error before the guard sees it, and hands it over only now."""
    if _ALARMS not in item.stash or call.excinfo is None:
        return
    from torchsan.core import ledger, places

    for error in ledger.sanitizer_errors(call.excinfo.value):
        if error.finding.cause not in {finding.cause for finding in item.stash[_ALARMS]}:
            item.stash[_ALARMS].append(error.finding)
            shown = call.excinfo.value.with_traceback(places.without_own_frames(call.excinfo.tb))
            call.excinfo = pytest.ExceptionInfo.from_exception(shown)


@_hook(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    alarms = item.stash.get(_ALARMS, [])
    if whole := item.stash.get(_REPORT, None):
        del item.stash[_REPORT]
        vars(report)["torchsan_report"] = replace(
            whole, findings=tuple(alarms), history=()
        ).to_json()
    if alarms:
        del item.stash[_ALARMS]
        # Plain data, which xdist can send.
        vars(report)["torchsan"] = [(str(finding.cause), _text(finding)) for finding in alarms]
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    texts: dict[str, str] = {}
    tests: dict[str, list[str]] = defaultdict(list)
    for reports in terminalreporter.stats.values():
        for report in reports:
            for cause, text in getattr(report, "torchsan", ()):
                texts.setdefault(cause, text)
                tests[cause].append(report.nodeid)
    if texts:
        terminalreporter.section("torchsan")
    for cause, text in texts.items():
        first, *others = sorted(tests[cause])
        more = f" and {len(others)} more" if others else ""
        terminalreporter.write_line(f"{first}{more}\n{text}\n")
