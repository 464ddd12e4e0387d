"""One checked run, from start to report. It needs no torch, and waits for the program to import it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol

from torchsan.core.ledger import MOST_FINDINGS, Ledger, explained_error, sanitizer_errors
from torchsan.core.peer_failures import EXIT_ON_FINDING
from torchsan.core.spool import Spool
from torchsan.findings import Finding, Report, SanitizerError
from torchsan.render import terminal
from torchsan.settings import Settings, for_trial

HISTORY_STEPS = 100


class Attached(Protocol):
    """What a session needs of its monitor."""

    sees_ops: bool

    def look(self) -> None: ...
    def look_away(self) -> None: ...
    def forked(self) -> None: ...
    def notice_ending(self, ending: BaseException | None) -> None: ...
    def finish(self, ending: BaseException | None) -> None: ...


class _ThisThread(threading.local):
    session: Session | None = None


this_thread = _ThisThread()


def current() -> Session | None:
    """The innermost open session of this thread."""
    session = this_thread.session
    return session if session is not None and session.is_open else None


class Session:
    def __init__(
        self,
        settings: Settings,
        equip: Callable[[Session], None],
        *,
        parent_spool: Spool | None = None,
        whole_program: bool = False,
        is_trial: bool = False,
    ) -> None:
        """`equip` is called as the session opens, and must be importable by a child process."""
        self.settings = settings
        self.equip = equip
        self.whole_program = whole_program
        self.has_opening = whole_program
        """At `watch`, the first ops of a program are checked as at `full`."""
        self.is_trial = is_trial
        """torchsan runs something again for itself: nothing is shown or handed on."""
        self.is_child = parent_spool is not None
        self.spool = Spool(parent_spool.folder if parent_spool else None)
        self.ledger = Ledger(self._changed)
        self.monitor: Attached | None = None
        self.undo = ExitStack()
        self.is_open = False
        self.step = 0
        self.checked: Counter[str] = Counter()
        self.unseen: dict[str, None] = {}
        self.history: deque[dict[str, Any]] = deque(maxlen=HISTORY_STEPS)
        self.series: dict[str, list[dict[str, Any]]] = {}
        self.outer: Session | None = None
        self.on_first_error: Callable[[Finding], Finding] | None = None
        """Adds to the first error that stands, in the root process, before it is shown."""
        self.on_abort: Callable[[], object] = self.show
        """Writes the report of a root process that `abort` ends."""
        self._thread_id = threading.get_ident()
        self._had_bug = False

    @property
    def is_in_own_thread(self) -> bool:
        return threading.get_ident() == self._thread_id

    def trial(self, step: int, **settings: Any) -> Session:
        """A session, yet to be opened, in which a part of this one runs again with every op seen."""
        session = Session(for_trial(self.settings, **settings), self.equip, is_trial=True)
        session.step = step
        return session

    def open(self) -> None:
        self.is_open = True
        self.outer = None if self.is_trial else current()
        self.undo.enter_context(self.in_this_thread())
        self.equip(self)

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Make this the thread's session, in place of any other."""
        outer = this_thread.session
        _make_current(self)
        try:
            yield
        finally:
            _make_current(outer)

    def attach(self, install: Callable[[Session], None]) -> None:
        """The program has imported torch, so `install` can make the monitor."""
        with self.contained("torchsan"):
            install(self)
            if self.monitor is not None and current() is self:
                self.monitor.look()
            if not self.is_in_own_thread:
                self.cannot_see("threads that were running when torch was imported")

    def close(
        self, ending: BaseException | None = None, *, raises: bool = False
    ) -> SanitizerError | None:
        """End the session, given the exception that ends the program, if any.

        With `raises`, gives the exception for an error that stands and has not reached the caller.
        """
        try:
            if self.monitor is not None:
                self.monitor.finish(ending)
        finally:
            self.is_open = False
            self.undo.close()
            self.monitor = None
        self.ledger.close(ending)
        if self.is_child:
            if self.step or self.unseen or self.whole_program:
                self._hand_in()
            return None
        with self.contained():
            for report in self.spool.reports():
                self._merge(report)
        self._amend_first_error()
        self.spool.remove()
        late = self._late_error(ending) if raises else None
        if self.outer is not None:
            self.outer._take_over(self, late or ending)
        return late

    def failures(self) -> list[Finding]:
        """The findings that fail the run: its errors or, with none and under `strict`, its warnings."""
        findings = self.ledger.findings
        errors = [finding for finding in findings if finding.severity == "error"]
        return errors or [f for f in findings if f.severity == "warning" and self.settings.strict]

    def abort(self) -> NoReturn:
        """From another thread: end a process that has an error and can never go on."""
        import multiprocessing

        try:
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            for child in multiprocessing.active_children():
                if child.daemon:  # As Python does at its exit.
                    child.terminate()
            if self.is_child:
                self._hand_in()
                self.spool.sign_off()
            else:
                self.on_abort()
                self.spool.remove()
                if self.outer is not None:
                    self.outer._take_over(self, None)
                    self.outer.abort()
        finally:
            os._exit(EXIT_ON_FINDING)

    def _late_error(self, ending: BaseException | None) -> SanitizerError | None:
        # A warning does not explain an exception of the program's.
        errors = [each for each in self.failures() if each.severity == "error" or ending is None]
        if not errors or not isinstance(ending, Exception | None):
            return None
        if isinstance(ending, SanitizerError | ExceptionGroup):
            return None
        # A library may have caught the error, and raised one of its own from it.
        if ending is not None and (causes := sanitizer_errors(ending)):
            return explained_error(causes[0].finding, ending)
        # An exception of the program's own that the finding explains keeps its class and text.
        return explained_error(errors[-1] if ending else errors[0], ending)

    def become_child(self) -> None:
        """In a forked process: go on checking, with no findings but the new ones."""
        self.is_child, self.whole_program, self.outer = True, False, None
        self.spool = Spool(self.spool.folder)
        self.ledger = Ledger(self._changed)
        self._thread_id = threading.get_ident()
        self.checked.clear()
        self.unseen.clear()
        self.step = 0
        if self.monitor is not None:
            self.monitor.forked()

    def report(self) -> Report:
        overflow = [f"findings past the first {MOST_FINDINGS}"] * self.ledger.overflowed
        return Report(
            findings=tuple(self.ledger.findings),
            level=self.settings.level,
            checked=dict(self.checked),
            unseen=(*self.unseen, *overflow),
            history=tuple(self.history),
            versions=_versions(),
            series={name: list(rows) for name, rows in self.series.items()},
        )

    def show(self, *, notes: bool = False) -> None:
        """Print the findings that have not been printed."""
        self._amend_first_error()
        for finding in () if self.is_trial else self.ledger.unshown(notes=notes):
            terminal.show_finding(finding)

    def _amend_first_error(self) -> None:
        if self.on_first_error is not None and not self.is_child:
            with self.contained():
                if self.ledger.amend_first_error(self.on_first_error):
                    self.on_first_error = None

    def cannot_see(self, what: str) -> None:
        self.unseen[what] = None

    @contextlib.contextmanager
    def contained(self, feature: str | None = None) -> Iterator[None]:
        """Keep a bug of torchsan's from the program. With `feature`, say that it is off."""
        try:
            yield
        except SanitizerError:
            raise
        except Exception as error:
            if feature:
                self.cannot_see(f"{feature} (off, as it does not fit this set-up: {error})")
            else:
                self.bug(error)

    def bug(self, error: Exception) -> None:
        self.cannot_see("some ops, because of a bug in torchsan")
        if not self._had_bug:
            self._had_bug = True
            last = traceback.extract_tb(error.__traceback__)[-1]
            terminal.show(
                f"torchsan: a check failed, and the program goes on without it. This is a bug in "
                f"torchsan, not in your program: {error!r} at {last.filename}:{last.lineno}"
            )

    def _changed(self) -> None:
        # At once, so that nothing is lost if the process is killed.
        if self.is_child:
            self._hand_in()

    def _hand_in(self) -> None:
        try:
            self.spool.hand_in(self.report())
        except OSError:
            self.show()  # The disk is full or the parent has ended: the terminal is all that is left.

    def _merge(self, report: Report) -> None:
        for finding in report.findings:
            self.ledger.merge(finding)
        self.checked.update(report.checked)
        self.unseen.update(dict.fromkeys(report.unseen))
        for name, rows in report.series.items():
            self.series.setdefault(name, list(map(dict, rows)))
        if not self.history:
            self.history.extend(map(dict, report.history))

    def _take_over(self, inner: Session, ending: BaseException | None) -> None:
        """An inner guard has ended. An error that leaves it may still be caught out here."""
        leaving = sanitizer_errors(ending)
        causes = {error.finding.cause for error in leaving}
        for finding in inner.ledger.findings:
            if finding.cause not in causes:
                self.ledger.record(finding, finding.count, shown=finding.severity != "note")
        for error in leaving:
            self.ledger.adopt(error)
        self.checked.update(inner.checked)
        self.unseen.update(inner.unseen)
        self.step += inner.step


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Leave this thread with no session, as for a debugger."""
    outer = this_thread.session
    _make_current(None)
    try:
        yield
    finally:
        _make_current(outer)


def _make_current(session: Session | None) -> None:
    previous, this_thread.session = this_thread.session, session
    if previous is not None and previous.monitor is not None:
        previous.monitor.look_away()
    if session is not None and session.is_open and session.monitor is not None:
        session.monitor.look()


def _versions() -> dict[str, str]:
    import platform

    versions = {
        "torchsan": sys.modules["torchsan"].__version__,
        "python": platform.python_version(),
    }
    if torch_version := getattr(sys.modules.get("torch"), "__version__", None):
        versions["torch"] = str(torch_version)
    return {**versions, "platform": f"{platform.system()} {platform.machine()}"}
