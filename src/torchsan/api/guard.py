"""`guard` and `ignore`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, cast

from torchsan import settings as settings_module
from torchsan.core import places
from torchsan.core.ignoring import EVERY_CODE, ignoring
from torchsan.core.session import Session
from torchsan.findings import Finding, Report
from torchsan.process.features import equip
from torchsan.render import terminal
from torchsan.settings import Level

F = TypeVar("F", bound=Callable[..., Any])


class guard:
    """Check the PyTorch code in a `with` block, or in a decorated function.

    An error is raised as a `SanitizerError`; `findings` lists everything that was found. The
    arguments are the options of `torchsan run`. One that is left out comes from
    `[tool.torchsan]`, or has its default.
    """

    def __init__(
        self,
        level: Level | None = None,
        fix: bool | None = None,
        *,
        ignore: str | Sequence[str] | None = None,
        keep_going: bool | None = None,
        shadow: bool | None = None,
        target: str | None = None,
        repro: str | Path | None = None,
        rescue: str | Path | None = None,
        full_from: int | None = None,
        strict: bool | None = None,
        probe: bool | None = None,
    ) -> None:
        if callable(level):
            raise TypeError("as a decorator, guard needs parentheses: `@torchsan.guard()`")
        self._settings = settings_module.load(Path.cwd()).updated(
            {
                "level": level,
                "fix": fix,
                "ignore": ignore,
                "keep_going": keep_going,
                "shadow": shadow,
                "target": target,
                "repro": repro and str(repro),
                "rescue": rescue and str(rescue),
                "full_from": full_from,
                "strict": strict,
                "probe": probe,
            }
        )
        self._session: Session | None = None

    @property
    def findings(self) -> list[Finding]:
        """In the order found. An error that the program caught is a note."""
        return self._session.ledger.findings if self._session else []

    def _failures(self) -> list[Finding]:
        return self._session.failures() if self._session else []

    def _report(self) -> Report:
        return cast(Session, self._session).report()

    def __enter__(self) -> guard:
        if self._session is not None and self._session.is_open:
            raise RuntimeError("this guard is already in use; make a new one for each block")
        self._session = Session(self._settings, equip)
        self._session.open()
        return self

    def __exit__(
        self, kind: object, ending: BaseException | None, traceback: TracebackType | None
    ) -> None:
        session = cast(Session, self._session)
        error = session.close(ending, raises=not self._settings.keep_going)
        if session.unseen and session.outer is None:
            terminal.show(terminal.closing_line(session.report()))
        if error is not None:
            raise error from ending
        if ending is not None:
            ending.__traceback__ = places.without_own_frames(traceback)

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"`{function.__name__}` returns before its body runs, so a guard around it would "
                "check nothing: put `with torchsan.guard():` around the code that drives it"
            )

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            fresh = object.__new__(guard)
            fresh._settings, fresh._session = self._settings, None
            with fresh:
                self._session = fresh._session
                return function(*args, **kwargs)

        return cast(F, guarded)


@contextlib.contextmanager
def ignore(*codes: str) -> Iterator[None]:
    """Drop the findings of these codes or families, or all, whose culprit runs in the block."""
    names = settings_module.known_codes(*codes) if codes else (EVERY_CODE,)
    with ignoring(*names):
        yield
