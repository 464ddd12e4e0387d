"""Carries a session into the processes that its program starts."""

import contextlib
import dataclasses
import functools
import json
import multiprocessing.spawn
import multiprocessing.util
import os
import platform
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from torchsan.core.patches import patched
from torchsan.core.peer_failures import EXIT_ON_FINDING
from torchsan.core.session import Session, current
from torchsan.core.spool import Spool
from torchsan.findings import SanitizerError
from torchsan.settings import Settings

PARENT = "_TORCHSAN_PARENT"
"""The environment variable that leads to the process which reports. `torchsan.pth` looks for it."""


@contextlib.contextmanager
def passed_to_children(session: Session) -> Iterator[None]:
    """Have every Python process that starts from now on report to `session`."""
    os.environ[PARENT] = json.dumps(
        {
            "settings": dataclasses.asdict(session.settings),
            "spool": str(session.spool.folder),
            "node": platform.node(),
            "pid": os.getpid(),
        }
    )
    try:
        yield
    finally:
        os.environ.pop(PARENT, None)


def inherited() -> tuple[Settings, Spool | None] | None:
    """The settings of a checked ancestor, and its spool if it is there to read it."""
    import psutil

    if not os.environ.get(PARENT):
        return None
    parent = json.loads(os.environ[PARENT])
    settings = Settings().updated(parent["settings"])
    if parent["node"] == platform.node() and psutil.pid_exists(parent["pid"]):
        return settings, Spool(Path(parent["spool"]))
    return settings.updated({"report": ()}), None


def follow(undo: ExitStack) -> None:
    _follow_forks()
    undo.enter_context(patched(multiprocessing.spawn, "get_preparation_data", _with_session))
    undo.enter_context(patched(BaseProcess, "_bootstrap", _bootstrap))
    undo.enter_context(patched(os, "_exit", _exit))


@functools.cache
def _follow_forks() -> None:
    # Python cannot take this hook back. With no open session it does nothing.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked, after_in_parent=_has_child)


def _has_child() -> None:
    """A worker that outlives its guard may make the spool's folder again."""
    session = current()
    if session and not (session.whole_program or session.is_child or session.spool.has_children):
        session.spool.has_children = True
        arguments = weakref.ref(session), session.spool
        # This runs after multiprocessing has joined its children.
        multiprocessing.util.Finalize(None, _tidy, arguments, exitpriority=-200)


def _tidy(reference: weakref.ref[Session], spool: Spool) -> None:
    if (session := reference()) is None or not session.is_open:
        spool.remove()


def _exit(leave: Callable[[int], NoReturn]) -> Callable[[int], NoReturn]:
    """In a guard or a fork, `os._exit` would lose the verdicts that wait for the end."""

    def checked_exit(status: int) -> NoReturn:
        while (session := current()) and session.is_in_own_thread and not session.whole_program:
            session.close(sys.exception())
            if not session.is_child:
                session.show()
        leave(status)

    return checked_exit


def _forked() -> None:
    if session := current():
        session.become_child()


class _SessionOpener:
    """Opens a session in the process that unpickles it, before that imports the program."""

    def __init__(self, session: Session) -> None:
        self._arguments = session.settings, session.equip, session.spool, session.has_opening

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_in_child, self._arguments


def _open_in_child(
    settings: Settings, equip: Callable[[Session], None], spool: Spool, has_opening: bool
) -> None:
    if current() is None:
        session = Session(settings, equip, parent_spool=spool)
        session.has_opening = has_opening
        session.open()


def _with_session(prepare: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def prepare_with_session(name: str) -> dict[str, Any]:
        session = current()
        _has_child()
        return {**prepare(name), "torchsan": _SessionOpener(session)} if session else prepare(name)

    return prepare_with_session


def _bootstrap(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """A multiprocessing child ends with `os._exit`, so its session has to close before that."""

    def checked_bootstrap(process: BaseProcess, *args: Any, **kwargs: Any) -> int:
        if session := current():
            process.run = functools.partial(_run, session, process.run)  # type: ignore[method-assign]
        return bootstrap(process, *args, **kwargs)

    return checked_bootstrap


def _run(session: Session, run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as ending:
        session.close(ending)
        if isinstance(ending, SanitizerError):
            raise SystemExit(EXIT_ON_FINDING) from None  # The parent shows the finding.
        raise
    session.close()
