"""`--repro`: a standalone, shrunk script for the first error that stands.

The checked program only leaves its operands in the session's spool (`recent`, `capture`). Once an
error stands, a process of its own (`builder`) turns them into a program (`drafts`, `spelling`) and
shrinks it (`shrink`, `trial`), so the user's RNG, threads and CUDA context are never touched. The
root process then runs the script and hands it over (`offer`, `folder`).
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchsan.core.monitor import Monitor
    from torchsan.core.session import Session


def attach(session: Session) -> None:
    """Have the session's first error come with a reproducer. Needs no torch in this process."""
    if session.settings.repro:
        from torchsan.repro.offer import offer

        destination = Path(session.settings.repro).absolute()
        session.on_first_error = functools.partial(offer, session.spool.folder, destination)


def install(monitor: Monitor) -> None:
    if monitor.settings.repro:
        from torchsan.repro.capture import Capturer

        Capturer(monitor).install()
