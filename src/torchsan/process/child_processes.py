"""What the process that reports does about the others: shows their findings, and sees them out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchsan.core.session import Session
from torchsan.core.spool import Rank
from torchsan.findings import Finding
from torchsan.render import terminal

if TYPE_CHECKING:
    import psutil

LAST_RANK_SECONDS = 10
"""How long a rank may outlast the process that reports, and still be in the report."""
GRACE_SECONDS = 3
"""Between SIGTERM and SIGKILL."""
CLOCK_SLACK = 2
"""The system tells when a process started only to about a second."""


class ChildProcesses:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._shown: set[object] = set()
        self._is_finished = False

    def poll(self) -> None:
        if not self._is_finished:
            with contextlib.suppress(OSError):  # The run is ending, and the spool with it.
                self.show(self._settled())

    def _settled(self) -> Iterable[Finding]:
        """Until a process ends, it may catch an error that was raised in it."""
        session = self._session
        for report, is_final in session.spool.news():
            # With `--repro` an error waits for its reproducer, which is written at the end.
            errors_too = (is_final or session.settings.keep_going) and not session.settings.repro
            due = ("warning", "error") if errors_too else ("warning",)
            for finding in report.findings:
                if finding.severity in due and not session.ledger.known(finding.cause, "note"):
                    yield finding

    def show(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if (key := (finding.cause, finding.severity)) not in self._shown:
                self._shown.add(key)
                terminal.show_finding(finding)

    def failed(self) -> bool:
        """Whether any process has handed in an error."""
        return any(report.failed for report in self._session.spool.reports())

    def finish(self, *, crashed: bool) -> list[Rank]:
        """Gives the ranks that report here. After an error, none is left running."""
        self._is_finished = True
        ranks = self._session.spool.ranks()
        if running := _running(ranks):
            import psutil

            if self._session.report().failed or self.failed():
                stop(running)
            elif not crashed:
                psutil.wait_procs(running, LAST_RANK_SECONDS)
        return list(ranks)


def _running(ranks: dict[Rank, float]) -> list[psutil.Process]:
    running = []
    for rank, signed_in in ranks.items():
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(rank.pid)
            # A process that is younger than the signature only has the same number.
            if rank.pid != os.getpid() and process.create_time() < signed_in + CLOCK_SLACK:
                running.append(process)
    return running


def stop(processes: list[psutil.Process]) -> None:
    import psutil

    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)
        _, processes = psutil.wait_procs(processes, GRACE_SECONDS)
