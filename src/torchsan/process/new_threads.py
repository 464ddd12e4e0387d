"""Carries a session into the threads that its program starts, as dispatch modes are per thread."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from torchsan.core.ledger import sanitizer_errors
from torchsan.core.patches import patched
from torchsan.core.session import Session, current


def follow(undo: ExitStack) -> None:
    undo.enter_context(patched(threading.Thread, "start", _start))
    undo.enter_context(patched(ThreadPoolExecutor, "submit", _submit))


def _start(start: Callable[[threading.Thread], None]) -> Callable[..., None]:
    def checked_start(thread: threading.Thread) -> None:
        session = current()
        if session is not None and "run" not in vars(thread):
            run = thread.run

            def checked_run() -> None:
                del thread.run
                with session.in_this_thread():
                    try:
                        run()
                    except BaseException as error:
                        if not _shown(session, error):
                            raise

            thread.run = checked_run  # type: ignore[method-assign]
        start(thread)

    return checked_start


def _shown(session: Session, ending: BaseException) -> bool:
    """Show the finding that ended a thread, in place of a traceback."""
    errors = sanitizer_errors(ending)
    for error in errors:
        session.ledger.settle(error, stands=True)
    if not errors or session.is_child:
        return False
    session.show()
    return errors[0] is ending


def _submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads may be older than the session, and outlive it: follow each task."""

    def checked_submit(pool: Any, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session = current()
        if session is None:
            return submit(pool, task, *args, **kwargs)

        def checked_task() -> Any:
            with session.in_this_thread():
                return task(*args, **kwargs)

        return submit(pool, checked_task)

    return checked_submit
