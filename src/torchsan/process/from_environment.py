"""A whole-program session in a process whose main program Python runs, not torchsan."""

import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchsan import settings as settings_module
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.patches import patched
from torchsan.core.session import Session, current
from torchsan.process import new_processes
from torchsan.process.whole_program import (
    EXIT_ON_WRONG_USAGE,
    WholeProgram,
    require_torch,
    with_checked_paths,
)
from torchsan.render import terminal
from torchsan.settings import LEVELS, Settings


def start() -> Callable[[], None] | None:
    """Open the session, unless there is one. Gives what to call as the process ends."""
    if current() is not None:
        return None
    try:
        require_torch()
        settings, parent_spool = new_processes.inherited() or (_own_settings(), None)
    except ValueError as error:
        terminal.show(f"torchsan: {error}")
        raise SystemExit(EXIT_ON_WRONG_USAGE) from None
    whole = WholeProgram(settings, parent_spool)
    session = whole.session
    if threading.current_thread() is not threading.main_thread():
        session.cannot_see("the main thread, as another one imported torch first")
    session.undo.enter_context(patched(sys, "exit", functools.partial(_exit, session)))
    sys.excepthook = functools.partial(_excepthook, whole, sys.excepthook)
    if multiprocessing.parent_process() is not None:  # A forked one runs no exit handlers.
        multiprocessing.util.Finalize(None, _finish, (whole,), exitpriority=-100)
    return functools.partial(_finish, whole)


def _own_settings() -> Settings:
    level = os.environ.get("TORCHSAN")
    if level not in LEVELS:
        raise ValueError(f"TORCHSAN must be full or watch, or unset for no checks, not {level!r}")
    return with_checked_paths(settings_module.load(Path.cwd()).updated({"level": level}))


def _excepthook(whole: WholeProgram, plain: Callable[..., object], *raised: object) -> None:
    ending = raised[1]
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if isinstance(ending, BaseException) and whole.ending is None and not is_interactive:
        whole.ended_with(ending, plain)
    else:
        plain(*raised)


def _exit(session: Session, plain: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Python shows no hook a `SystemExit`, and an error that leads to one was not handled."""

    def checked_exit(*status: object) -> NoReturn:
        for error in sanitizer_errors(sys.exception()):
            session.ledger.settle(error, stands=True)
        plain(*status)

    return checked_exit


def _finish(whole: WholeProgram) -> None:
    # The program may have set an excepthook of its own.
    whole.ending = whole.ending or getattr(sys, "last_value", None)
    if (status := whole.close()) is not None:
        vars(sys)["torchsan_exit_status"] = _ExitStatus(status)
    whole.ending = None  # Its traceback would keep the program's files from closing in good order.


class _ExitStatus:
    """Python has chosen its status by now, but has yet to flush and close the program's files.

    It clears `sys` after every other module, so an object kept there can have the last word.
    """

    def __init__(self, status: int) -> None:
        self._exit = functools.partial(os._exit, status)
        self._streams = sys.stdout, sys.stderr

    def __del__(self) -> None:
        try:
            for stream in self._streams:
                stream.flush()
        finally:
            self._exit()
