"""A session that lasts as long as the process, and ends in the report and the exit status."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import signal
import sys
from pathlib import Path
from types import FrameType

from torchsan._features import equip
from torchsan.engine import places
from torchsan.engine.children import EXIT_ON_FINDING
from torchsan.engine.ledger import sanitizer_errors
from torchsan.engine.session import Session
from torchsan.engine.spool import Spool
from torchsan.findings import Report
from torchsan.render import formats, terminal
from torchsan.settings import Settings

OLDEST_TORCH = (2, 11)
EXIT_ON_WRONG_USAGE = 2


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


def conclude(report: Report, settings: Settings) -> int | None:
    """Write the reports and the closing line. Gives the exit status, unless the program's own holds."""
    status = EXIT_ON_FINDING if report.failed else None
    for path in settings.report:
        try:
            formats.write_report(report, Path(path))
        except OSError as error:
            terminal.show(f"torchsan: cannot write the report {path}: {error.strerror}")
            status = status or EXIT_ON_WRONG_USAGE
    terminal.show(terminal.closing_line(report))
    return status


class WholeProgram:
    """Opens the session at once. `close` is for after the program's threads and exit handlers."""

    def __init__(self, settings: Settings, parent_spool: Spool | None = None) -> None:
        self.session = Session(settings, equip, parent_spool=parent_spool, whole_program=True)
        self.ending: BaseException | None = None
        if parent_spool is None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)
        self.session.open()

    def ended_with(self, ending: BaseException) -> None:
        """Show the exception that ended the program: as a finding, or as Python would."""
        self.ending = ending
        errors = sanitizer_errors(ending)
        for error in (ending, *errors):
            error.__traceback__ = places.without_own_frames(error.__traceback__)
        for error in errors:
            error.__notes__ = []  # The finding is printed on its own.
            self.session.ledger.settle(error, stands=True)
        if not self.session.is_child:
            self.session.show()
        if not isinstance(ending, SystemExit) and ending not in errors:
            sys.excepthook(type(ending), ending, ending.__traceback__)
        if self.session.settings.pdb and errors:
            self._debug(errors[0])

    def _debug(self, error: BaseException) -> None:
        import pdb

        if self.session.monitor is not None:
            self.session.monitor.see_ops(False)
        entry = last_of_user = error.__traceback__
        while entry is not None:
            if not places.is_library(entry.tb_frame.f_code.co_filename):
                last_of_user = entry
            entry = entry.tb_next
        if last_of_user is not None:
            last_of_user.tb_next = None
            pdb.post_mortem(error.__traceback__)

    def close(self) -> int | None:
        """Gives the exit status, unless the program's own holds."""
        session = self.session
        if not session.is_open:
            return None
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()  # So that in a log the program's output comes first.
        session.close(self.ending)
        if session.is_child:
            return EXIT_ON_FINDING if session.report().failed else None
        session.show(notes=True)
        return conclude(session.report(), session.settings)

    def _terminated(self, number: int, frame: FrameType | None) -> None:
        # A framework that has set a handler of its own may call this one too, and wants to live.
        if signal.getsignal(number) == self._terminated:
            signal.signal(number, signal.SIG_DFL)
            self.close()
            signal.raise_signal(number)
