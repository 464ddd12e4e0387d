"""A session that lasts as long as the process, and ends in the report and the exit status."""

import atexit
import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from torchsan.core import debugging, patches, places
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.peer_failures import EXIT_ON_FINDING, may_follow_from_peer
from torchsan.core.session import Session, unchecked
from torchsan.core.spool import Rank, Spool
from torchsan.findings import Finding, Report
from torchsan.process import endings, new_processes, termination
from torchsan.process.background import Background
from torchsan.process.child_processes import ChildProcesses
from torchsan.process.features import equip
from torchsan.process.shared_report import joined, rank_by_scheduler, with_ranks, write_share
from torchsan.render import formats, terminal
from torchsan.settings import Settings

OLDEST_TORCH = (2, 11)
EXIT_ON_WRONG_USAGE = 2

Printer = Callable[[], object]


def require_torch() -> None:
    """Raise ValueError, without importing it, if there is no torch that can be checked."""
    if importlib.util.find_spec("torch") is None:
        raise ValueError(
            f"PyTorch is not installed for {sys.executable}: install torchsan in the environment "
            "that you train in. `torchsan explain` works without it"
        )
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("torch")
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
            raise ValueError(f"torchsan needs torch 2.11 or newer, and this is {version}")


def with_checked_paths(settings: Settings) -> Settings:
    """Raises ValueError for a bad path. All become absolute, as the program may change its folder."""
    for report in settings.report:
        formats.check_writable(Path(report))
    folders = {name: getattr(settings, name) for name in ("repro", "rescue")}
    for name, folder in folders.items():
        if folder and Path(folder).exists() and not Path(folder).is_dir():
            raise ValueError(f"--{name} needs a folder, and {folder} is a file")
    return settings.updated(
        {
            "report": [str(Path(report).absolute()) for report in settings.report],
            **{name: folder and str(Path(folder).absolute()) for name, folder in folders.items()},
        }
    )


class WholeProgram:
    """Opens the session at once. `close` is for after the program's threads and exit handlers."""

    def __init__(self, settings: Settings, parent_spool: Spool | None = None) -> None:
        self.session = Session(settings, equip, parent_spool=parent_spool, whole_program=True)
        self.ending: BaseException | None = None
        self.status: int | None = None
        """Of a program that did not end by an exception in this process. Negative for a signal."""
        self._pid = os.getpid()
        """The process that has yet to report, if it ends with `os._exit`."""
        self._has_debugged = False
        self._started = time.time()
        self._show_aftermath: Printer | None = None
        """Prints a traceback that is left out if another process turns out to have an error."""
        self._children = ChildProcesses(self.session)
        keep = self.session.undo.enter_context
        keep(patches.patched(os, "_exit", self._exit_at_once))
        if parent_spool is None:
            self.session.on_abort = self._aborted
            keep(new_processes.passed_to_children(self.session))
            sigterm = termination.Termination(self._terminated, self._stuck_at_sigterm)
            keep(sigterm.installed())
            keep(Background([self._children.poll, sigterm.poll]).running())
        self.session.open()
        last_look = functools.partial(atexit.register, self._finish_checks)
        keep(patches.when_imported("torch", last_look))

    def _finish_checks(self) -> None:
        """Runs before the exit handlers from torch's import, which take its operators apart."""
        if self.session.monitor is not None:
            self.session.monitor.finish(self.ending or getattr(sys, "last_value", None))

    def ended_with(self, ending: BaseException, excepthook: Callable[..., object]) -> None:
        """Show the exception that ended the program: as a finding, or with `excepthook`."""
        self.ending = ending
        if self.session.monitor is not None:
            self.session.monitor.notice_ending(ending)
        errors = sanitizer_errors(ending)
        for error in (ending, *errors):
            error.__traceback__ = places.without_own_frames(error.__traceback__)
        for error in errors:
            error.__notes__ = []  # The finding is printed on its own.
            self.session.ledger.settle(error, stands=True)
        if not self.session.is_child:
            self.session.show()
        if not isinstance(ending, SystemExit) and ending not in errors:
            show = functools.partial(excepthook, type(ending), ending, ending.__traceback__)
            if may_follow_from_peer(ending):
                self._show_aftermath = show
            else:
                show()
        if self.session.settings.pdb and errors:
            self._debug(errors[0].finding, errors[0].__traceback__)

    def _debug(self, finding: Finding, raised: TracebackType | None = None) -> None:
        """Open where the value was produced, if that was kept; else where the error was raised."""
        import pdb

        self._has_debugged = True
        if scene := debugging.scenes.get(finding.cause):
            raised = debugging.as_traceback(scene)
            terminal.show(f"torchsan: `_operands` holds the arguments of `{scene.op}` at this line")
        entry = last_of_user = raised
        while entry is not None:
            if not places.is_library(entry.tb_frame.f_code.co_filename):
                last_of_user = entry
            entry = entry.tb_next
        if last_of_user is not None:
            last_of_user.tb_next = None
            with unchecked():
                pdb.post_mortem(raised)

    def close(self, *, flush: bool = True) -> int | None:
        """Gives the exit status, unless the program's own holds."""
        session = self.session
        if not session.is_open:
            return None
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if flush:  # So that in a log the program's output comes first.
                sys.stdout.flush()
        aftermath, self._show_aftermath = self._show_aftermath, None
        return (self._close_child if session.is_child else self._close_root)(aftermath)

    def _close_child(self, show_aftermath: Printer | None) -> int | None:
        session = self.session
        session.close(self.ending)
        session.spool.sign_off()
        failed = session.report().failed
        if show_aftermath and not failed and not self._children.failed():
            show_aftermath()
        if (parent := new_processes.inherited()) and parent[1] is None:  # It has ended first.
            session.show(notes=True)
            session.spool.remove()
        return EXIT_ON_FINDING if failed else None

    def _close_root(self, show_aftermath: Printer | None) -> int | None:
        session = self.session
        ranks = self._children.finish(crashed=self._crashed()) or rank_by_scheduler()
        session.close(self.ending)
        report = session.report()
        if show_aftermath and not report.failed:
            show_aftermath()
        self._children.show(session.ledger.unshown(notes=True))
        errors = [finding for finding in report.findings if finding.severity == "error"]
        if session.settings.pdb and errors and not self._has_debugged and self.status is None:
            self._debug(errors[0])
        return self._publish(report, ranks)

    def _publish(self, report: Report, ranks: list[Rank]) -> int | None:
        warned = any(finding.severity == "warning" for finding in report.findings)
        failed = report.failed or (warned and self.session.settings.strict)
        status = EXIT_ON_FINDING if failed else None
        report = dataclasses.replace(report, ending=self._how_it_ended(report))
        for path in self.session.settings.report:
            try:
                write_share(report, Path(path), ranks, self._started)
            except OSError as error:
                terminal.show(f"torchsan: cannot write the report {path}: {error.strerror}")
                status = status or EXIT_ON_WRONG_USAGE
        terminal.show(terminal.closing_line(with_ranks(report, ranks)))
        return status

    def _crashed(self) -> bool:
        ending = self.ending
        return bool(ending.code) if isinstance(ending, SystemExit) else ending is not None

    def _how_it_ended(self, report: Report) -> str | None:
        # A launcher fails because its worker has stopped at a finding.
        if self.status is None:
            follows = report.failed and self.ending and may_follow_from_peer(self.ending)
            return None if follows else endings.of_exception(self.ending)
        return None if report.failed and self.status > 0 else endings.of_status(self.status)

    def _terminated(self) -> None:
        self.ending, self.status = self.ending or SystemExit(termination.STATUS), -signal.SIGTERM
        self.close()

    def _stuck_at_sigterm(self) -> None:
        self.status, self._pid = -signal.SIGTERM, 0
        self._report_now()

    def _aborted(self) -> None:
        self._pid = 0
        self._children.finish(crashed=True)
        self._children.show(self.session.ledger.unshown(notes=False))
        self._report_now()

    def _exit_at_once(self, leave: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
        """`os._exit` runs no exit handler."""

        def reported(status: int) -> NoReturn:
            session, verdict = self.session, None
            if os.getpid() == self._pid and session.is_open and isinstance(status, int):
                with session.contained():
                    verdict = self._close_at_once(status)
            leave(status if verdict is None else verdict)

        return reported

    def _close_at_once(self, status: int) -> int | None:
        self._pid = 0
        self.ending = self.ending or sys.exception() or SystemExit(status)
        for error in sanitizer_errors(self.ending):
            self.session.ledger.settle(error, stands=True)
        if self.session.is_in_own_thread:
            return self.close(flush=False)
        return None if self.session.is_child else self._report_now()

    def _report_now(self) -> int | None:
        """From another thread, which must touch no tensor: the findings so far."""
        session = self.session
        report = joined([session.report(), *session.spool.reports()])
        status = self._publish(report, list(session.spool.ranks()) or rank_by_scheduler())
        session.spool.remove()
        return status
