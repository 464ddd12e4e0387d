"""Runs a command, such as torchrun, and reports for every Python process that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import NoReturn

from torchsan.process import child_processes
from torchsan.process.whole_program import EXIT_ON_WRONG_USAGE, WholeProgram
from torchsan.render import terminal
from torchsan.settings import Settings

ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
FORWARDED = (*ENDING, "SIGUSR1", "SIGUSR2")
FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


def run(argv: list[str], settings: Settings) -> NoReturn:
    whole = WholeProgram(settings)
    try:
        status = _wait_for(argv)
    except OSError as error:
        terminal.show(f"torchsan: cannot run {argv[0]}: {error.strerror}")
        sys.exit(EXIT_ON_WRONG_USAGE)
    spool, whole.status = whole.session.spool, status
    if status == 0 and not spool.folder.exists():
        whole.session.cannot_see(
            f"`{argv[0]}` (no Python that it started on this machine has both torchsan installed "
            "and torch imported)"
        )
    if (verdict := whole.close()) is not None:
        sys.exit(verdict)
    sys.exit(128 - status if status < 0 else status)  # As a shell tells of a signal.


def _wait_for(argv: list[str]) -> int:
    import psutil

    descendants: set[psutil.Process] = set()
    command = subprocess.Popen(argv, close_fds=False)

    def forward(number: int, frame: object) -> None:
        name = signal.Signals(number).name
        if name in ENDING:
            descendants.update(psutil.Process().children(recursive=True))
        if not (name in FROM_KEYBOARD and _is_in_foreground()):
            command.send_signal(number)

    for number in signal.Signals:
        if number.name in FORWARDED and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward)
    status = command.wait()
    # A shell dies of a signal without passing it on.
    child_processes.stop(list(descendants))
    return status


def _is_in_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the command itself, and a second one would hurry it."""
    if not hasattr(os, "ctermid"):
        return True  # Windows sends it to every process of the console.
    with contextlib.suppress(OSError), open(os.ctermid()) as tty:
        return os.tcgetpgrp(tty.fileno()) == os.getpgrp()
    return False
